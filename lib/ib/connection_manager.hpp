#pragma once

#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include <rpdk/clock.hpp>
#include <rpdk/connection.hpp>
#include <rpdk/device_info.hpp>

#include "ib/cm_messages.hpp"
#include "rdmadev/counters.hpp"

namespace rpdk::ib::cm {

inline constexpr PrivateDataLimits private_data_limits{sizeof(Request::data), sizeof(Reply::data),
                                                       sizeof(Rejection::data)};

/// What one end tells the other of its QP.
struct Offer {
    std::uint32_t qp = 0;
    std::uint32_t psn = 0;  ///< The first that it expects to receive.
    std::uint8_t responder_resources = 0;
    std::uint8_t initiator_depth = 0;
    std::uint8_t rnr_retry_count = 0;  ///< For the other end to use.
    bool srq = false;
};

/// What the connecting end chooses for both.
struct Terms {
    ibv_ah_attr path{};
    ibv_mtu mtu = IBV_MTU_256;
    std::uint8_t retry_count = 0;
    std::uint8_t ack_timeout = 0;
};

/// One connection, from its first message until late copies of its messages can no longer arrive.
struct Session {
    enum class State : std::uint8_t {
        request_sent,
        request_received,
        reply_sent,
        reply_received,
        established,
        disconnect_sent,
        closed,
    };

    State state = State::closed;
    bool was_established = false;
    Error error{};  ///< Why it closed without that.
    Endpoint local{};
    Endpoint peer{};
    Terms terms{};
    Offer ours{};
    Offer theirs{};
    std::vector<std::byte> private_data{};
    void* owner = nullptr;  ///< The observer's. While it is set, the session stays.

private:
    friend class ConnectionManager;

    Ids ids_{};
    std::uint64_t transaction_ = 0;
    bool passive_ = false;
    bool extended_ = false;  ///< The peer has been granted more time.
    Mad last_sent_{};
    Duration interval_{};
    Time give_up_at_ = never;
    Time timer_at_ = never;
};

/// The connection protocol for RC (IBTA volume 1, 12.9), with IP addressing. It does no I/O, touches no QP and is not
/// thread-safe.
class ConnectionManager {
public:
    static constexpr std::size_t max_sessions = 1 << 18;

    enum class Admission : std::uint8_t { admitted, no_listener, busy };

    class Observer {
    public:
        virtual void send(const Mad& mad) = 0;

        /// To admit a new request is to take it on as the session's owner.
        virtual Admission admit(Session& session) = 0;

        /// The peer or a timer has changed the state of a session that has an owner.
        virtual void changed(Session& session) = 0;

    protected:
        ~Observer() = default;
    };

    struct Port {
        std::uint64_t guid = 0;  ///< In network byte order.
        ibv_mtu mtu = IBV_MTU_256;
        std::span<const ibv_gid_entry> gids;
    };

    ConnectionManager(Observer& observer, Counters& counters, const Port& port) noexcept
        : observer_{observer}, counters_{counters}, port_{port} {}

    [[nodiscard]] ibv_mtu mtu() const noexcept { return port_.mtu; }

    /// `draft` gives the endpoints, the terms, our offer and the owner.
    Result<Session*> connect(const Session& draft, Bytes data, Duration timeout, Time now);

    /// For a request, after setting our offer.
    void accept(Session& session, Bytes data, Duration timeout, Time now);

    /// For a reply, once the QP is ready.
    void confirm(Session& session);

    /// Rejects, abandons or disconnects, whichever the state calls for.
    void close(Session& session, Bytes data, Time now);

    /// Closes the session for an owner that is going away.
    void release(Session& session, Time now);

    /// `mad.path` leads back to the sender.
    void receive(const Mad& mad, Time now);

    /// A message could not be sent, for want of a next hop.
    void undeliverable(const Mad& mad, Time now);

    /// Returns when to call again.
    Time poll(Time now);

private:
    using State = Session::State;

    /// A request is known by its sender and the sender's id.
    using RequestKey = std::tuple<IpAddress, std::uint16_t, std::uint32_t>;

    static RequestKey request_key(const ibv_ah_attr& path, std::uint32_t id) noexcept;

    Session* add(const Session& draft);
    Session* find(const Mad& mad, Ids ids);
    void erase(Session& session);
    void set_timer(Session& session, Time at);
    void expire(Session& session, Time now);

    template <class Message>
    void send(Session& session, Message message);
    template <class Message>
    void answer(const Mad& mad, Ids ids, Message message);
    void keep_sending(Session& session, State state, Duration timeout, Time now);
    void send_rejection(Session& session, Reason reason, Bytes data);
    void establish(Session& session);
    void finish(Session& session, Error error, Time now);

    void take_request(const Mad& mad, Time now);
    void take_repeated_request(const Mad& mad, Session& session);
    void take_reply(const Mad& mad);
    void take_rejection(const Mad& mad, Time now);
    void take_receipt(const Mad& mad, Time now);
    void take_ready(const Mad& mad);
    void take_disconnect_request(const Mad& mad, Time now);
    void take_disconnect_reply(const Mad& mad, Time now);

    Observer& observer_;
    Counters& counters_;
    Port port_;
    std::unordered_map<std::uint32_t, Session> sessions_;
    std::map<RequestKey, Session*> requests_;
    std::set<std::pair<Time, std::uint32_t>> timers_;
};

}  // namespace rpdk::ib::cm
