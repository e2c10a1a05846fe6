#pragma once

#include <memory>

#include "ib/roce.hpp"
#include "net/interface.hpp"
#include "net/neighbours.hpp"

namespace rpdk::roce {

/// A path, ready for the data path.
struct Route {
    enum class Scope : std::uint8_t { wire, self, both, nowhere };

    ib::RoceHeaders headers;
    Scope scope = Scope::wire;  ///< Multicast goes both ways.
    std::shared_ptr<const net::Neighbour> neighbour;
    IpAddress ours;
    IpAddress theirs;

    [[nodiscard]] net::Reachability reachability() const noexcept { return neighbour->state().reachability; }
};

/// How a packet came.
struct Arrival {
    const ib::RoceFrame& frame;
    std::uint8_t priority;
    const net::Interface& interface;

    [[nodiscard]] ib::Origin origin() const noexcept {
        return {.network_header = frame.header.bytes(), .service_level = priority, .congested = frame.congested()};
    }

    [[nodiscard]] bool came_by(const Route& route) const noexcept {
        return frame.framing == route.headers.framing() && frame.header.joins(route.theirs, route.ours);
    }

    [[nodiscard]] IpAddress destination() const noexcept { return frame.header.destination(); }
    [[nodiscard]] bool is_for_us() const noexcept { return interface.owns(destination()); }
};

}  // namespace rpdk::roce
