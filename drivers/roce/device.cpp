#include "roce/device.hpp"

#include "rdmadev/registry.hpp"

namespace rpdk::roce {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t default_window = 256;
constexpr std::uint32_t max_workers = 256;

const DriverRegistration registration{"roce", Device::open, DriverRegistration::Needs::eal};

Result<ibv_gid_type> roce_version(const DeviceArguments& arguments) {
    const std::string version = RPDK_TRY(arguments.text("roce")).value_or("v2");
    if (version == "v1" || version == "v2") { return version == "v1" ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2; }
    return invalid(fmt::format("roce is '{}'", version), "give v1 or v2");
}

/// Switches spread flows over their links by this, so it is the same for all of a flow and differs between flows.
std::uint16_t udp_source_port(const ibv_ah_attr& path, const Flow& flow) {
    const std::uint32_t entropy = path.grh.flow_label != 0 ? path.grh.flow_label : flow.qp ^ flow.peer_qp;
    return static_cast<std::uint16_t>(0xc000 | (entropy ^ entropy >> 14));
}

/// The nearest of InfiniBand's widths and lane speeds, in the encoding of verbs.
void describe_speed(std::uint32_t megabits, ibv_port_attr& attributes) {
    struct Speed {
        std::uint32_t megabits;
        std::uint8_t width;
        std::uint8_t lane;
    };
    static constexpr std::array<Speed, 8> speeds{{{400'000, 2, 128},
                                                  {200'000, 2, 64},
                                                  {100'000, 2, 32},
                                                  {50'000, 1, 64},
                                                  {40'000, 2, 4},
                                                  {25'000, 1, 32},
                                                  {10'000, 1, 4},
                                                  {0, 1, 1}}};
    const Speed& speed = *std::ranges::find_if(speeds, [&](const Speed& each) { return each.megabits <= megabits; });
    attributes.active_width = speed.width;
    attributes.active_speed = speed.lane;
}

}  // namespace

driver::Created<driver::Device> Device::open(const DeviceArguments& arguments, unsigned lcores) {
    RPDK_TRY(arguments.allow_only({"port", "ip", "gateway", "vlan", "mtu", "roce", "workers", "queues", "window"}));
    const std::optional<std::string> port = RPDK_TRY(arguments.text("port"));
    if (!port) { return invalid("it has no port", "name a DPDK port, such as port=net_memif0 or port=0000:5e:00.0"); }
    const ibv_gid_type version = RPDK_TRY(roce_version(arguments));
    const std::uint32_t window = RPDK_TRY(arguments.number("window", 1, 65536)).value_or(default_window);
    const std::uint32_t workers =
        RPDK_TRY(arguments.number("workers", 1, max_workers)).value_or(std::min(lcores, max_workers));
    const auto queues = static_cast<std::uint16_t>(RPDK_TRY(arguments.number("queues", 1, max_workers)).value_or(1));
    if (queues > workers) {
        return invalid(fmt::format("it has {} queues, but workers for only {}", queues, workers),
                       "give the EAL more lcores, or the device workers=N");
    }
    const auto link_mtu = RPDK_TRY(arguments.number("mtu", mtu_bytes(IBV_MTU_256) + ib::roce_overhead, 16000));
    DeviceInfo info = ib_device_info(workers);
    info.name = RPDK_TRY(arguments.name());
    info.driver = "roce";

    std::unique_ptr<Ethdev> ethdev = RPDK_TRY(Ethdev::claim(*port));
    net::Interface interface = RPDK_TRY(net::Interface::configure(arguments, ethdev->mac()));
    RPDK_TRY(ethdev->start({link_mtu, queues, workers}));
    const std::optional<ibv_mtu> mtu = ib::roce_mtu_within(ethdev->mtu());
    if (!mtu) {
        return invalid(fmt::format("the port's MTU of {} is too small for RoCE", ethdev->mtu()), "give mtu=1500");
    }
    info.numa_node = ethdev->numa_node();
    info.attributes.node_guid = info.attributes.sys_image_guid = interface.guid();

    auto device = std::make_unique<Device>(std::move(info), *mtu, std::move(ethdev), std::move(interface), version);
    for (unsigned index = 0; index < workers; ++index) { device->add_worker(window, *device); }
    RPDK_TRY(device->start());
    return device;
}

Device::Device(DeviceInfo description, ibv_mtu active_mtu, std::unique_ptr<Ethdev> ethdev, net::Interface interface,
               ibv_gid_type version)
    : IbDevice{std::move(description), active_mtu},
      ethdev_{std::move(ethdev)},
      steering_{ethdev_->id(), ethdev_->queues()},
      ethernet_{std::move(interface), 1, version, alarm, [this](Bytes frame) { worker(0).link.send_control(frame); }} {
    port_state.set_link(ethdev_->link().up);
}

Device::~Device() { stop(); }

ibv_port_attr Device::query_port(std::uint8_t /*port*/) {
    const Ethdev::LinkStatus link = ethdev_->link();
    port_state.set_link(link.up);
    ibv_port_attr attributes = port_state.query();
    attributes.link_layer = IBV_LINK_LAYER_ETHERNET;
    attributes.flags = IBV_QPF_GRH_REQUIRED;
    attributes.port_cap_flags |= IBV_PORT_IP_BASED_GIDS;
    attributes.max_mtu = IBV_MTU_4096;
    attributes.active_mtu = mtu();
    describe_speed(link.megabits, attributes);
    return attributes;
}

std::uint64_t Device::counter(Counter counter) const {
    if (counter == Counter::rx_drop_port_full) { return ethdev_->missed(); }
    return IbDevice::counter(counter) + ethernet_.counters()[counter];
}

Result<Route> Device::route(const ibv_ah_attr& path, const Flow& flow) {
    EthernetService::NextHop hop = RPDK_TRY(ethernet_.next_hop(path));
    const IpAddress destination = IpAddress::from_gid(path.grh.dgid);
    const ib::Framing framing = hop.version == IBV_GID_TYPE_ROCE_V1 ? ib::Framing::grh
                                : destination.is_v4()               ? ib::Framing::ipv4
                                                                    : ib::Framing::ipv6;
    net::IpFields ip{.source = hop.source,
                     .destination = destination,
                     .hop_limit = path.grh.hop_limit != 0 ? path.grh.hop_limit : default_hop_limit,
                     .traffic_class = path.grh.traffic_class,
                     .flow_label = path.grh.flow_label};
    if (framing != ib::Framing::grh) {
        // Only RC has a window to slow down with, so only it invites the mark.
        ip.traffic_class =
            (ip.traffic_class & ~net::ecn_mask) | (flow.service == ib::Service::rc ? net::ecn_capable : 0);
    }
    const net::LinkFields link{.source = interface().mac(), .vlan = interface().vlan(), .priority = path.sl};
    return Route{.headers = {framing, link, ip, udp_source_port(path, flow)},
                 .scope = hop.is_self                  ? Route::Scope::self
                          : destination.is_multicast() ? Route::Scope::both
                                                       : Route::Scope::wire,
                 .neighbour = std::move(hop.neighbour),
                 .ours = hop.source,
                 .theirs = destination};
}

void Device::run_services(Time now) noexcept {
    serving_ = true;
    watch_link(now);
    std::array<rte_mbuf*, 32> frames;
    for (rte_mbuf* const frame : control.take(frames)) {
        ethernet_.receive(*net::Frame::parse(Link::bytes_in(frame)), now);
        rte_pktmbuf_free(frame);
    }
    if (!control.empty()) { alarm.ring(); }
    ethernet_.poll(now);
    worker(0).link.flush();
    management()->poll(now);
    serving_ = false;
}

void Device::watch_link(Time now) {
    if (now >= next_link_check_) {
        const bool up = ethdev_->link().up;
        port_state.set_link(up);
        if (up && !announced_) { ethernet_.link_came_up(now); }
        announced_ = up;
        next_link_check_ = now + (up ? 100ms : 5ms);
    }
    alarm.ring_by(next_link_check_);
}

}  // namespace rpdk::roce
