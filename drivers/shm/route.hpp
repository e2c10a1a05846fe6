#pragma once

#include <infiniband/verbs.h>

#include <memory>

#include "ib/packet.hpp"
#include "rdmadev/driver.hpp"
#include "shm/directory.hpp"

namespace rpdk::shm {

class Inlet;

/// Each open device has an entry under this.
inline constexpr std::string_view devices_topic = "devices";

/// A path, ready for the data path.
struct Route {
    std::uint16_t lid = 0;  ///< Zero for a multicast group.
    std::uint8_t service_level = 0;
    bool has_grh = false;  ///< Only datagrams carry one, since only their receivers can see it.
    ibv_grh grh{};
    const Directory* directory = nullptr;

    // Of a connected QP.
    std::uint32_t copied = 0;         ///< Bytes of the oldest request, by direct copy.
    std::uint32_t passed_up = 0;      ///< Requests in a row that could have been copied, but went as packets.
    std::weak_ptr<Inlet> borrower{};  ///< The peer, if it has been lent memory through this QP.

    [[nodiscard]] driver::Reachability reachability() const noexcept {
        return lid == 0 || directory->has(devices_topic, Station::of(lid, 0)) ? driver::Reachability::reachable
                                                                              : driver::Reachability::unreachable;
    }
};

/// How a packet came.
struct Arrival {
    std::uint16_t source_lid;
    std::uint8_t service_level;
    const ibv_grh* grh;

    [[nodiscard]] ib::Origin origin() const noexcept {
        return {grh != nullptr ? bytes_of(*grh) : Bytes{}, source_lid, service_level};
    }
    [[nodiscard]] bool came_by(const Route& route) const noexcept { return route.lid == source_lid; }
    [[nodiscard]] IpAddress destination() const noexcept {
        return grh != nullptr ? IpAddress::from_gid(grh->dgid) : IpAddress{};
    }
    [[nodiscard]] bool is_for_us() const noexcept { return !destination().is_multicast(); }
};

}  // namespace rpdk::shm
