#include "roce/virtual_ports.hpp"

#include <net/if.h>
#include <rte_bus.h>
#include <rte_devargs.h>
#include <rte_ethdev.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <thread>

#include "base/failures.hpp"
#include "net/headers.hpp"
#include "rdmadev/device_arguments.hpp"

namespace rpdk::roce {
namespace {

using namespace std::chrono_literals;

bool has_driver(const rte_eth_dev_info& info, std::string_view name) { return info.driver_name == name; }

/// The last value that the port's own arguments give a key.
std::string port_argument(const rte_eth_dev_info& info, std::string_view key, const std::string& fallback) {
    const rte_devargs* const devargs = rte_dev_devargs(info.device);
    const auto arguments =
        DeviceArguments::parse(fmt::format(",{}", devargs != nullptr && devargs->args != nullptr ? devargs->args : ""));
    return arguments && !arguments->all(key).empty() ? arguments->all(key).back() : fallback;
}

bool is_memif_client(const rte_eth_dev_info& info) {
    return has_driver(info, "net_memif") && port_argument(info, "role", "client") != "server";
}

Result<> check_buffer(const rte_eth_dev_info& info, std::string_view key, std::size_t needed, std::string remedy) {
    const std::string size = port_argument(info, key, "2048");
    if (std::strtoul(size.c_str(), nullptr, 10) >= needed) { return {}; }
    return invalid(fmt::format("the port's {} of {} is too small for this mtu", key, size), std::move(remedy));
}

Result<> check_kernel_mtu(unsigned interface, std::uint32_t mtu) {
    ifreq request{};
    const int probe = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const bool known =
        if_indextoname(interface, request.ifr_name) != nullptr && ioctl(probe, SIOCGIFMTU, &request) == 0;
    close(probe);
    if (!known || static_cast<std::uint32_t>(request.ifr_mtu) >= mtu) { return {}; }
    return invalid(fmt::format("the mtu is {}, but that of {} is {}", mtu, request.ifr_name, request.ifr_mtu),
                   fmt::format("lower mtu=, or run: ip link set {} mtu {}", request.ifr_name, mtu));
}

}  // namespace

bool is_virtual(const rte_eth_dev_info& info) {
    const rte_bus* const bus = info.device != nullptr ? rte_dev_bus(info.device) : nullptr;
    return bus == nullptr || rte_bus_name(bus) == std::string_view{"vdev"};
}

Result<> check_virtual_mtu(const rte_eth_dev_info& info, std::uint32_t mtu) {
    const std::size_t frame = mtu + net::max_link_header;
    const std::size_t roomy = (frame + 128 + 255) / 256 * 256;
    // It is the client that makes a memif's buffers.
    if (is_memif_client(info)) {
        return check_buffer(info, "bsize", frame, fmt::format("give the port bsize={}", roomy));
    }
    if (has_driver(info, "net_af_packet")) {
        constexpr std::size_t slot_header = 66;
        RPDK_TRY(check_buffer(info, "framesz", frame + slot_header,
                              fmt::format("give the port framesz={},blocksz={},framecnt=512", roomy, 16 * roomy)));
    } else if (has_driver(info, "net_af_xdp") || has_driver(info, "net_tap")) {
        RPDK_TRY(check_limit(fmt::format("mtu, on {},", info.driver_name), mtu,
                             std::min<std::size_t>(info.max_mtu, 2048 - 22)));
    }
    return has_driver(info, "net_af_packet") || has_driver(info, "net_af_xdp") ? check_kernel_mtu(info.if_index, mtu)
                                                                               : Result<>{};
}

std::string start_remedy(std::uint16_t port) {
    rte_eth_dev_info info{};
    return rte_eth_dev_info_get(port, &info) == 0 && is_memif_client(info)
               ? "a memif client needs its server to be running first, with the same socket="
               : "DPDK's log says why";
}

void let_peer_stop_polling(std::uint16_t port) {
    const auto connected = [port] {
        rte_eth_link link{};
        return rte_eth_link_get_nowait(port, &link) == 0 && link.link_status == RTE_ETH_LINK_UP;
    };
    rte_eth_dev_info info{};
    if (rte_eth_dev_info_get(port, &info) != 0 || !has_driver(info, "net_memif")) { return; }
    for (auto left = is_memif_client(info) ? 50ms : 300ms; left > 0ms && connected(); left -= 1ms) {
        std::this_thread::sleep_for(1ms);
    }
    // The link goes down at the start of the driver's own teardown, which ours must not overlap.
    if (!connected()) { std::this_thread::sleep_for(10ms); }
}

}  // namespace rpdk::roce
