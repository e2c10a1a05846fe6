#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include <rpdk/address.hpp>
#include <rpdk/clock.hpp>
#include <rpdk/error.hpp>
#include <rpdk/owner.hpp>
#include <rpdk/queues.hpp>

// Connections make progress while worker 0 is polled.

namespace rpdk {

namespace driver {
class Connection;
class Listener;
}  // namespace driver

struct ConnectionOptions {
    std::span<const std::byte> private_data{};  ///< DeviceInfo::private_data gives the limits.
    std::uint8_t responder_resources = 16;      ///< READs and atomics that the peer may have in flight,
    std::uint8_t initiator_depth = 16;          ///< and that we may. Both shrink to what the two ends can do.
    std::uint8_t rnr_retry_count = 7;           ///< How often the peer retries when we have no receive; 7 is forever.

    // The connecting end chooses these for both.
    std::uint8_t retry_count = 7;
    std::uint8_t ack_timeout = 17;  ///< 4.096 µs × 2^n. With these defaults a dead peer is noticed in 4.3 s.
    std::uint8_t traffic_class = 0;

    Duration timeout = std::chrono::seconds{5};  ///< How long a silent peer is asked to connect.
    void* context = nullptr;                     ///< Comes back in its events.
};

enum class ConnectionState : std::uint8_t {
    requested,  ///< From a Listener, waiting for accept() or reject().
    connecting,
    established,
    disconnecting,
    disconnected,
    failed,  ///< Never established: see Connection::error().
};

/// Ties an RC QP to a peer's. Once it has a QP, use it on that QP's thread. Destroying it rejects or disconnects.
class Connection : public internal::Owner<driver::Connection> {
public:
    /// Acts on what the peer has said, moving the QP to RTS or to the error state, and returns the new state. It does
    /// not poll the worker. It never skips `established`. An event_connection tells when there is news.
    ConnectionState update();

    /// Polls the QP's worker until the connection is established, or fails.
    Result<> wait_established();

    /// The QP, in RESET or INIT, goes to RTS. It may belong to any worker.
    Result<> accept(QueuePair& qp, const ConnectionOptions& options = {});
    Result<> reject(std::span<const std::byte> private_data = {});

    /// Flushes the QP and tells the peer. `disconnected` follows within 2 s, even if the peer is dead.
    Result<> disconnect();

    /// Polls the QP's worker until either end has disconnected, or `timeout` has passed.
    Result<> wait_disconnected(Duration timeout = std::chrono::seconds{5});

    /// From the peer's request, acceptance or rejection, as of the last update(). The transport may pad it with zeros.
    [[nodiscard]] std::span<const std::byte> private_data() const noexcept;

    /// Why the state is `failed`: connection_refused, host_unreachable, timed_out and the like.
    [[nodiscard]] const Error& error() const noexcept;

    [[nodiscard]] Endpoint local() const noexcept;
    [[nodiscard]] Endpoint peer() const noexcept;
};

struct ListenOptions {
    std::uint32_t backlog = 128;  ///< Requests past this many not yet taken are dropped, and their senders retry.
    void* context = nullptr;      ///< Comes back in its events.
};

/// May be used from any thread. Destroying it rejects the requests not yet taken.
class Listener : public internal::Owner<driver::Listener> {
public:
    /// The oldest waiting request. It does not poll a worker. An event_request tells when there are more.
    std::optional<Connection> next_request();

    [[nodiscard]] Endpoint local() const noexcept;
};

}  // namespace rpdk
