#pragma once

#include <concepts>
#include <cstdint>

#include <rpdk/clock.hpp>

#include "ib/packet.hpp"
#include "rdmadev/driver.hpp"

namespace rpdk {

/// What a route is wanted for. Both numbers are zero for an address handle.
struct Flow {
    ib::Service service = ib::Service::ud;
    std::uint32_t qp = 0;
    std::uint32_t peer_qp = 0;
};

/// One worker's way to the wire: all that a driver supplies to get the InfiniBand transport. It is a template
/// parameter, so nothing between a request and its frame is an indirect call.
///
/// Its receive() passes each packet, once it is known to be intact, to IbWorker::deliver() with an Arrival:
/// a type that has origin(), came_by(route), is_for_us() and destination().
// clang-format off
template <class L>
concept IbLink = requires(L& link, const typename L::Route& route, Time now, std::byte* packet) {
    { L::psn_bits } -> std::convertible_to<unsigned>;
    { link.now() } -> std::same_as<Time>;
    { route.reachability() } -> std::same_as<driver::Reachability>;

    // How many packets may be sent before the next flush.
    { link.room() } -> std::same_as<unsigned>;

    // The route of the packets that follow; false if they must wait, as for an address to resolve.
    { link.aim(route) } -> std::same_as<bool>;
    { link.start_packet() } -> std::same_as<std::byte*>;
    link.send_packet(/*bytes=*/0U);
    link.touched_until(packet);
    link.flush(now);


    // Returns whether more may be waiting.
    { link.receive() } -> std::same_as<bool>;

    // The device's slow work, which may wait on other workers.
    link.after_turn(now);
};
// clang-format on

}  // namespace rpdk
