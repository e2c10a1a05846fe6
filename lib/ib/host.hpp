#pragma once

#include <infiniband/verbs.h>

#include <concepts>
#include <cstdint>

#include <rpdk/clock.hpp>

#include "rdmadev/counters.hpp"
#include "rdmadev/protection.hpp"
#include "rdmadev/work_queues.hpp"

namespace rpdk::ib {

/// A QP's attributes, as the transport uses them.
struct Settings {
    std::uint32_t qp = 0;
    std::uint32_t peer_qp = 0;
    std::uint32_t mtu = 256;  ///< Payload bytes; it need not be a power of two.
    std::uint32_t qkey = 0;
    std::uint16_t pkey = 0;
    std::uint8_t access = 0;  ///< What peers may do.
    std::uint8_t max_reads_out = 0;
    std::uint8_t max_reads_in = 0;
    std::uint8_t ack_timeout = 0;
    std::uint8_t retry_count = 0;
    std::uint8_t rnr_retry_count = 0;
    std::uint8_t rnr_delay = 0;
    bool draining = false;  ///< Finish the requests that have started, and start no more.

    /// An empty message is one packet.
    [[nodiscard]] std::uint32_t packets_in(std::uint32_t bytes) const noexcept {
        return bytes <= mtu ? 1 : (bytes - 1) / mtu + 1;
    }
};

enum class Aim : std::uint8_t { ready, wait, invalid };

enum class Direct : std::uint8_t { declined, wait, begun, done };

/// All that the transport asks of the world around one QP. It owns no queue, memory, wire or clock, so one copy
/// serves software drivers and device models alike. Nothing here may call back into the transport.
// clang-format off
template <class H>
concept Host = requires(H& host, const SendWqe& wqe, ibv_wc& completion, std::uint32_t number, void (*visit)(MutableBytes)) {
    { H::psn_bits } -> std::convertible_to<unsigned>;
    { H::min_probe } -> std::convertible_to<Duration>;
    { host.settings() } -> std::convertible_to<const Settings&>;
    { host.now() } -> std::same_as<Time>;
    host.count(Counter{});

    // The send queue, from its oldest request to the last one submitted. A completion retires the oldest.
    { host.sends()[number] } -> std::convertible_to<const SendWqe&>;
    { host.sends().head() } -> std::same_as<std::uint32_t>;
    { host.sends().submitted() } -> std::same_as<std::uint32_t>;
    host.complete_send(IBV_WC_SUCCESS);

    // The receive in use, which is taken if there is none; null if none is posted. It is held until it completes,
    // or is released unused for another QP of its SRQ.
    { host.receive_wqe() } -> std::same_as<const ReceiveWqe*>;
    host.release_receive();
    host.complete_receive(completion, /*solicited=*/true);

    // Checks a key, and visits each piece of the range in order; false, with no visit, if the key forbids it.
    { host.access(KeyUser::qp, /*key=*/number, /*address=*/0ULL, /*length=*/number, /*rights=*/0U, visit) }
        -> std::same_as<bool>;
    { host.execute_locally(wqe) } -> std::same_as<ibv_wc_status>;
    { host.invalidate_for_peer(/*key=*/number) } -> std::same_as<bool>;

    // Room for one packet from its BTH on, and the calls that fill and send it. A datagram is aimed first.
    { host.aim(wqe.destination) } -> std::same_as<Aim>;
    { host.start_packet(/*bytes=*/number) } -> std::same_as<std::byte*>;
    { host.fill(host.start_packet(number), /*payload=*/Bytes{}) } -> std::same_as<std::byte*>;
    host.send_packet(/*bytes=*/number);

    // A host that shares memory with its peer may carry out a WRITE, a READ or an atomic without packets. It does so
    // only if `is_oldest`, since it must not overtake them.
    { host.copy_directly(wqe, /*is_oldest=*/true) } -> std::same_as<Direct>;

    // The most packets that this QP may have in flight just now.
    { host.window_share() } -> std::same_as<std::uint32_t>;

    // Once the transport has returned, the host is to move the QP to SQE or ERR and flush it. An error completion
    // has been made, or else the event tells why.
    host.fail(IBV_QPS_ERR);
    host.report(IBV_EVENT_QP_FATAL);
};
// clang-format on

}  // namespace rpdk::ib
