#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include <rpdk/address.hpp>
#include <rpdk/clock.hpp>
#include <rpdk/device_info.hpp>
#include <rpdk/error.hpp>
#include <rpdk/owner.hpp>
#include <rpdk/queues.hpp>

// Connections make progress while worker 0 is polled.

namespace rpdk {

namespace driver {
class Connection;
class Listener;
class Reservation;
}  // namespace driver

/// Connections of RC QPs and look-ups of UD QPs number their ports apart, as TCP and UDP do.
enum class ServiceSpace : std::uint8_t { connection, datagram };

/// For look-ups, in place of DeviceInfo::private_data.
inline constexpr PrivateDataLimits lookup_private_data{180, 136, 136};

/// The way to a peer.
struct Location {
    Endpoint local{};
    ibv_ah_attr path{};
};

/// Stands for a QP that the program takes through its states itself. It is only passed on to the peer.
struct QpName {
    std::uint32_t number = 0;
    std::uint32_t qkey = 0;  ///< For the answer to a look-up.
    bool srq = false;
};

/// The arguments of QueuePair::modify().
struct QpChange {
    ibv_qp_attr attributes{};
    unsigned mask = 0;

    /// Takes a connected QP to INIT, with all remote rights enabled.
    [[nodiscard]] static QpChange to_init(std::uint8_t port) noexcept;
};

/// What one end tells the other of its QP.
struct QpOffer {
    std::uint32_t qp = 0;
    std::uint32_t qkey = 0;
    std::uint32_t psn = 0;  ///< The first that it expects to receive.
    std::uint8_t responder_resources = 0;
    std::uint8_t initiator_depth = 0;
    std::uint8_t rnr_retry_count = 0;  ///< For the other end to use.
    bool srq = false;
};

/// What the connecting end chooses for both.
struct ConnectionTerms {
    ibv_ah_attr path{};  ///< From this end to the peer.
    ibv_mtu mtu = IBV_MTU_256;
    std::uint8_t retry_count = 0;
    std::uint8_t ack_timeout = 0;
};

struct ConnectionOptions {
    std::span<const std::byte> private_data{};  ///< DeviceInfo::private_data gives the limits.
    std::uint8_t responder_resources = 16;      ///< READs and atomics that the peer may have in flight,
    std::uint8_t initiator_depth = 16;          ///< and that we may. Both shrink to what the two ends can do.
    std::uint8_t rnr_retry_count = 7;           ///< How often the peer retries when we have no receive; 7 is forever.

    // The connecting end chooses these for both.
    std::uint8_t retry_count = 7;
    std::uint8_t ack_timeout = 17;  ///< 4.096 µs × 2^n. With these defaults a dead peer is noticed in 4.3 s.
    std::uint8_t traffic_class = 0;
    Endpoint local{};  ///< Where to connect from. The device chooses what is left unspecified.

    Duration timeout = std::chrono::seconds{5};  ///< How long a silent peer is asked to connect.
    Duration grace{};                            ///< The same while nothing listens, up to half the timeout.
    bool patient = false;     ///< A peer that has the request, and asks for time to answer it, gets 69 s.
    void* context = nullptr;  ///< Comes back in its events.
};

enum class ConnectionState : std::uint8_t {
    requested,  ///< From a Listener, waiting for accept() or reject().
    connecting,
    replied,  ///< Only with a QpName: the peer has accepted, and waits for establish().
    established,
    disconnecting,
    disconnected,
    failed,  ///< Never established: see Connection::error().
};

/// Ties an RC QP to a peer's, or looks up a UD QP. Once it has a QueuePair, use it on that QP's thread. Destroying it
/// rejects or disconnects. A look-up is established by its answer, and neither end learns when the other lets it go.
class Connection : public internal::Owner<driver::Connection> {
public:
    /// Acts on what the peer has said, moving the QP to RTS or to the error state, and returns the new state. It does
    /// not poll the worker. It never skips `established`. An event_connection tells when there is news.
    ConnectionState update();

    /// Polls the QP's worker until the connection is established, or fails.
    Result<> wait_established();

    /// An RC QP, in RESET or INIT, goes to RTS; a look-up takes a UD QP, and leaves it as it is. The QP may belong to
    /// any worker.
    Result<> accept(QueuePair& qp, const ConnectionOptions& options = {});

    /// First make the QP ready to receive, since the peer may send at once.
    Result<> accept(const QpName& qp, const ConnectionOptions& options = {});

    Result<> reject(std::span<const std::byte> private_data = {});

    /// How to take a named QP to INIT; or, once the peer has asked or replied, to RTR or RTS. Where the driver moves
    /// the QP by itself, as on iWARP, the mask is empty.
    Result<QpChange> qp_change(ibv_qp_state state);

    /// In `replied`, tells the peer that our QP is ready. After accept(), stops waiting for the peer to say the same:
    /// for when IBV_EVENT_COMM_EST has shown it. The next update() gives `established`.
    Result<> establish();

    /// Flushes a QueuePair and tells the peer. `disconnected` follows within 2 s, even if the peer is dead.
    Result<> disconnect();

    /// Polls the QP's worker until either end has disconnected, or `timeout` has passed.
    Result<> wait_disconnected(Duration timeout = std::chrono::seconds{5});

    /// From the peer's request, acceptance or rejection, as of the last update(). The transport may pad it with zeros.
    [[nodiscard]] std::span<const std::byte> private_data() const noexcept;

    /// Both as of the last update(). After a look-up they give the path, QP number and Q_Key to send to.
    [[nodiscard]] const QpOffer& peer_offer() const noexcept;
    [[nodiscard]] const ConnectionTerms& terms() const noexcept;

    /// Why the state is `failed`: connection_refused, host_unreachable, timed_out and the like.
    [[nodiscard]] const Error& error() const noexcept;

    /// The peer's reason (IBTA volume 1, 12.6.7.2) or its status for a look-up (12.11.2.1); zero unless it refused.
    [[nodiscard]] std::uint16_t reject_reason() const noexcept;

    /// Whether it has ended so lately that its packets may still be under way. An event_connection marks the end.
    [[nodiscard]] bool in_time_wait() const noexcept;

    /// For the events of a request that has not been accepted yet.
    void set_context(void* context) noexcept;

    [[nodiscard]] Endpoint local() const noexcept;
    [[nodiscard]] Endpoint peer() const noexcept;
};

/// Keeps an endpoint from everyone else, until it and the listener on it are gone. May be used from any thread.
class Reservation : public internal::Owner<driver::Reservation> {
public:
    [[nodiscard]] Endpoint local() const noexcept;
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
