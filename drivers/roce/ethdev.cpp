#include "roce/ethdev.hpp"

#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_pci.h>

#include <algorithm>

#include "base/failures.hpp"
#include "base/log.hpp"
#include "roce/virtual_ports.hpp"

namespace rpdk::roce {
namespace {

constexpr std::uint16_t ring_depth = 1024;
constexpr unsigned pool_cache = 256;

std::string port_names() {
    std::vector<std::string> names;
    std::uint16_t id = 0;
    RTE_ETH_FOREACH_DEV(id) {
        std::array<char, RTE_ETH_NAME_MAX_LEN> name{};
        rte_eth_dev_get_name_by_port(id, name.data());
        names.emplace_back(name.data());
    }
    return comma_separated(names);
}

/// For DPDK's calls, which return a negative errno.
Result<> check(int status, std::string_view action, const std::string& port,
               std::string remedy = "DPDK's log says why") {
    if (status >= 0) { return {}; }
    // Many drivers return -1 for any failure, which is not EPERM.
    const std::string cause = fmt::format("cannot {} port {}", action, port);
    return status == -1 ? fail(std::errc::io_error, cause, std::move(remedy))
                        : system_failure(-status, cause, std::move(remedy));
}

}  // namespace

Result<std::unique_ptr<Ethdev>> Ethdev::claim(const std::string& name) {
    std::uint16_t id = 0;
    if (rte_eth_dev_get_port_by_name(name.c_str(), &id) != 0) {
        if (rte_pci_addr address{}; rte_pci_addr_parse(name.c_str(), &address) == 0) {
            return fail(std::errc::no_such_device, fmt::format("DPDK has no port at {}", name),
                        fmt::format("give -a {0}, and bind the NIC with: dpdk-devbind.py --bind=vfio-pci {0}", name));
        }
        const std::string free = port_names();
        return fail(std::errc::no_such_device, fmt::format("there is no DPDK port '{}'", name),
                    free.empty() ? "add one to the EAL arguments, with --vdev net_... or -a PCI_ADDRESS; "
                                   "if you did, DPDK's log says why it failed"
                                 : "the free ports are " + free);
    }
    rte_eth_dev_owner owner{.id = 0, .name = "rpdk"};
    RPDK_TRY(check(rte_eth_dev_owner_new(&owner.id), "claim", name));
    if (rte_eth_dev_owner_set(id, &owner) != 0) {
        return fail(std::errc::device_or_resource_busy, fmt::format("port {} already has an owner", name),
                    "give each device a port of its own; one device may have several ip= addresses");
    }
    return std::make_unique<Ethdev>(id, owner.id, name);
}

Ethdev::~Ethdev() {
    if (started_) {
        if (made_promiscuous_) { rte_eth_promiscuous_disable(id_); }
        let_peer_stop_polling(id_);
        rte_eth_dev_stop(id_);
    }
    rte_eth_dev_owner_unset(id_, owner_);
}

Result<> Ethdev::start(const Config& config) {
    RPDK_TRY(configure(config));
    RPDK_TRY(find_pool(config.workers));
    RPDK_TRY(set_up_queues());
    RPDK_TRY(check(rte_eth_dev_start(id_), "start", name_, start_remedy(id_)));
    started_ = true;
    missed_before_ = missed();
    open_multicast_filter();
    return {};
}

/// For neighbour discovery and multicast QPs. Unicast over IPv4 works without, so a refusal is no failure.
void Ethdev::open_multicast_filter() {
    int status = rte_eth_allmulticast_enable(id_);
    // Ports over a kernel interface have only this way to open its filter. Those with neither have no filter.
    if (status == -ENOTSUP && rte_eth_promiscuous_get(id_) == 0) {
        status = rte_eth_promiscuous_enable(id_);
        made_promiscuous_ = status == 0;
    }
    if (status != 0 && status != -ENOTSUP) {
        log_notice(fmt::format(
            "port {} refuses multicast, so IPv6 and multicast QPs may not work; a VF must be trusted", name_));
    }
}

Result<> Ethdev::configure(const Config& config) {
    rte_eth_dev_info info{};
    std::uint16_t own_mtu = 0;
    RPDK_TRY(check(rte_eth_dev_info_get(id_, &info), "query", name_));
    RPDK_TRY(check(rte_eth_dev_get_mtu(id_, &own_mtu), "query", name_));
    RPDK_TRY(check_range(fmt::format("queues, on port {},", name_), config.queues, 1,
                         std::min(info.max_rx_queues, info.max_tx_queues)));
    mtu_ = config.mtu.value_or(own_mtu);
    queues_ = config.queues;

    rte_eth_conf settings{};
    settings.rxmode.mtu = mtu_;
    if (is_virtual(info)) {
        RPDK_TRY(check_virtual_mtu(info, mtu_));
        // They report a limit of 1500 whatever they carry, and refuse to be told more.
        if (mtu_ + RTE_ETHER_HDR_LEN + RTE_ETHER_CRC_LEN > info.max_rx_pktlen) { settings.rxmode.mtu = own_mtu; }
    } else {
        RPDK_TRY(check_range(fmt::format("mtu, on port {},", name_), mtu_, info.min_mtu, info.max_mtu));
    }
    // With this the link's state is a cached word; without, reading it may be a slow command to the NIC.
    settings.intr_conf.lsc = (*info.dev_flags & RTE_ETH_DEV_INTR_LSC) != 0 ? 1 : 0;
    if (const std::uint64_t hashes = info.flow_type_rss_offloads & RTE_ETH_RSS_UDP; queues_ > 1 && hashes != 0) {
        settings.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
        settings.rx_adv_conf.rss_conf.rss_hf = hashes;
    }
    return check(rte_eth_dev_configure(id_, queues_, queues_, &settings), "configure", name_);
}

/// A stopped port may still hold buffers, so a pool is never freed: the next device on the port finds it by name.
Result<> Ethdev::find_pool(unsigned workers) {
    // NICs size their receive buffers in KiB.
    const std::uint32_t frame_kib =
        std::max<std::uint32_t>(2, (mtu_ + net::max_link_header + RTE_ETHER_CRC_LEN + 1023) / 1024);
    const unsigned count =
        queues_ * 2 * ring_depth + (std::min(workers, 4U) + 1) * handover_depth + workers * 2 * pool_cache;
    const std::string name = fmt::format("rpdk_{}_{}_{}", id_, frame_kib, count);
    pool_ = rte_mempool_lookup(name.c_str());
    if (pool_ == nullptr) {
        pool_ =
            rte_pktmbuf_pool_create(name.c_str(), count - 1, pool_cache, 0,
                                    static_cast<std::uint16_t>(RTE_PKTMBUF_HEADROOM + frame_kib * 1024), numa_node());
    }
    if (pool_ != nullptr) { return {}; }
    return system_failure(rte_errno,
                          fmt::format("cannot get {} MiB of buffers for port {}", count * frame_kib / 1024 + 1, name_),
                          "reserve more hugepages on its NUMA node (dpdk-hugepages.py), raise -m, or lower workers=");
}

Result<> Ethdev::set_up_queues() {
    std::uint16_t rx_depth = ring_depth;
    std::uint16_t tx_depth = ring_depth;
    RPDK_TRY(check(rte_eth_dev_adjust_nb_rx_tx_desc(id_, &rx_depth, &tx_depth), "size the rings of", name_));
    for (std::uint16_t queue = 0; queue < queues_; ++queue) {
        RPDK_TRY(check(rte_eth_rx_queue_setup(id_, queue, rx_depth, numa_node(), nullptr, pool_), "receive on", name_));
        RPDK_TRY(check(rte_eth_tx_queue_setup(id_, queue, tx_depth, numa_node(), nullptr), "transmit on", name_));
    }
    return {};
}

net::MacAddress Ethdev::mac() const noexcept {
    rte_ether_addr address{};
    rte_eth_macaddr_get(id_, &address);
    return std::bit_cast<net::MacAddress>(address);
}

int Ethdev::numa_node() const noexcept { return rte_eth_dev_socket_id(id_); }

Ethdev::LinkStatus Ethdev::link() const {
    const std::lock_guard lock{mutex_};
    rte_eth_link status{};
    if (rte_eth_link_get_nowait(id_, &status) != 0) { return {}; }
    return {status.link_status == RTE_ETH_LINK_UP,
            status.link_speed == RTE_ETH_SPEED_NUM_UNKNOWN ? 0 : status.link_speed};
}

std::uint64_t Ethdev::missed() const {
    const std::lock_guard lock{mutex_};
    rte_eth_stats statistics{};
    return rte_eth_stats_get(id_, &statistics) == 0 ? statistics.imissed + statistics.rx_nombuf - missed_before_ : 0;
}

}  // namespace rpdk::roce
