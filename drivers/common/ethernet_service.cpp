#include "common/ethernet_service.hpp"

#include <algorithm>

#include "base/failures.hpp"
#include "rdmadev/paths.hpp"

namespace rpdk {

EthernetService::EthernetService(net::Interface interface, std::uint8_t port, ibv_gid_type preferred, Alarm& alarm,
                                 net::Stack::Send send)
    : interface_{std::move(interface)},
      gids_{interface_.gid_table(port, preferred)},
      alarm_{alarm},
      stack_{interface_, std::move(send)} {}

Result<ibv_ah_attr> EthernetService::path_to(const IpAddress& destination) const {
    const net::Route route = RPDK_TRY(interface_.route_to(destination));
    const auto is_source = [&](const ibv_gid_entry& entry) { return IpAddress::from_gid(entry.gid) == route.source; };
    return global_path(*std::ranges::find_if(gids_, is_source), destination);
}

Result<EthernetService::NextHop> EthernetService::next_hop(const ibv_ah_attr& path) {
    const ibv_gid_entry& entry = gids_[path.grh.sgid_index];
    const IpAddress destination = IpAddress::from_gid(path.grh.dgid);
    NextHop hop{IpAddress::from_gid(entry.gid), static_cast<ibv_gid_type>(entry.gid_type), nullptr,
                interface_.owns(destination)};
    if (hop.version == IBV_GID_TYPE_ROCE_V2 && hop.source.is_v4() != destination.is_v4()) {
        return invalid(
            fmt::format("GID {} is {}, which cannot reach {}", entry.gid_index, hop.source.str(), destination.str()),
            "choose an sgid_index of the same IP version");
    }
    if (hop.is_self || destination.is_multicast()) {
        hop.neighbour =
            std::make_shared<net::Neighbour>(hop.is_self ? interface_.mac() : net::multicast_mac(destination));
        return hop;
    }

    const net::Route route = RPDK_TRY(interface_.route_to(destination));
    if (hop.version == IBV_GID_TYPE_ROCE_V1 && route.next_hop != destination) {
        return fail(std::errc::network_unreachable,
                    destination.str() + " is beyond a router, which RoCEv1 cannot cross", "use a RoCEv2 GID");
    }
    const std::lock_guard lock{mutex_};
    hop.neighbour = RPDK_TRY(stack_.neighbours().resolve(route.next_hop, Clock::now()));
    alarm_.ring();
    return hop;
}

void EthernetService::receive(const net::Frame& frame, Time now) {
    const std::lock_guard lock{mutex_};
    if (const net::Stack::Drop drop = stack_.receive(frame, now)) { counters_.add(*drop); }
}

void EthernetService::link_came_up(Time now) {
    const std::lock_guard lock{mutex_};
    stack_.announce(now);
}

void EthernetService::poll(Time now) {
    const std::lock_guard lock{mutex_};
    alarm_.ring_by(stack_.poll(now));
}

}  // namespace rpdk
