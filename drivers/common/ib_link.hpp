#pragma once

#include <concepts>
#include <cstdint>

#include <rpdk/clock.hpp>

#include "ib/host.hpp"
#include "ib/packet.hpp"
#include "rdmadev/driver.hpp"

namespace rpdk {

/// What a route is wanted for. Both numbers are zero for an address handle.
struct Flow {
    ib::Service service = ib::Service::ud;
    std::uint32_t qp = 0;
    std::uint32_t peer_qp = 0;
};

/// The parts of an IbLink that most leave as they are.
struct LinkDefaults {
    static constexpr unsigned psn_bits = 24;

    /// How soon a QP tries again when aim() has made it wait; zero is at the next turn.
    static constexpr Duration recheck = std::chrono::microseconds{20};

    /// The shortest silence that is taken for a loss.
    static constexpr Duration min_probe = std::chrono::microseconds{100};

    /// Copies payload into the packet that has been started, and returns its end.
    static std::byte* fill(std::byte* to, Bytes from) noexcept { return copy_bytes(to, from); }

    /// Where the memory that the transport has just copied ends. In a long message, the next packet's begins there.
    static void touched_until(const std::byte* /*end*/) noexcept {}

    /// As Worker::doze() and Worker::descriptor(), for the link's own needs.
    [[nodiscard]] static Time doze(Time /*now*/) noexcept { return never; }
    [[nodiscard]] static int descriptor() noexcept { return -1; }

    /// Brings a multicast group's packets to this worker, for as long as the result is kept.
    static Result<std::shared_ptr<const void>> join(const IpAddress& /*group*/) { return nullptr; }

    /// As in ib::Host, for the QP that the link was last aimed for.
    static ib::Direct copy_directly(auto& /*qp*/, auto& /*route*/, const SendWqe& /*wqe*/,
                                    bool /*is_oldest*/) noexcept {
        return ib::Direct::declined;
    }

    /// Before a QP changes or stops: ends the direct access that its peer has by this route.
    static void recall(auto& /*route*/) noexcept {}
};

/// One worker's way to the wire: all that a driver supplies to get the InfiniBand transport. It is a template
/// parameter, so nothing between a request and its frame is an indirect call.
///
/// Its receive() passes each packet, once it is known to be intact, to IbWorker::deliver() with an Arrival:
/// a type that has origin(), came_by(route), is_for_us() and destination().
// clang-format off
template <class L>
concept IbLink = std::derived_from<L, LinkDefaults> && requires(L& link, const typename L::Route& route, Time now) {
    { link.now() } -> std::same_as<Time>;
    { route.reachability() } -> std::same_as<driver::Reachability>;

    // How many packets may be sent before the next flush.
    { link.room() } -> std::same_as<unsigned>;

    // Where the packets that follow go. Returns how many that way has room for: none if they must wait, as for an
    // address to resolve.
    { link.aim(route, /*destination_qp=*/0U) } -> std::same_as<unsigned>;
    { link.start_packet(/*bytes=*/0U) } -> std::same_as<std::byte*>;
    link.send_packet(/*bytes=*/0U);
    link.flush();


    // Returns whether more may be waiting.
    { link.receive() } -> std::same_as<bool>;

    // The device's slow work, which may wait on other workers.
    link.after_turn(now);
};
// clang-format on

}  // namespace rpdk
