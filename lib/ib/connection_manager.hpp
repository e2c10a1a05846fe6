#pragma once

#include <deque>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include <rpdk/clock.hpp>
#include <rpdk/connection.hpp>
#include <rpdk/device_info.hpp>

#include "ib/cm_messages.hpp"
#include "ib/retry_timer.hpp"
#include "rdmadev/counters.hpp"

namespace rpdk::ib::cm {

inline constexpr PrivateDataLimits private_data_limits{sizeof(Request::data), sizeof(Reply::data),
                                                       sizeof(Rejection::data)};

static_assert(lookup_private_data.connect == sizeof(LookupRequest::data) &&
              lookup_private_data.accept == sizeof(LookupReply::data));

/// The longest wait that we ask for, or grant: 69 s.
inline constexpr std::uint32_t service_timeout = 24;
inline constexpr Duration longest_wait = timeout_of(service_timeout);

/// One connection or look-up, from its first message until late copies of its messages can no longer arrive.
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

    ServiceSpace space = ServiceSpace::connection;
    State state = State::closed;
    bool patient = false;  ///< It will grant a slow peer more time, which it does once.
    bool time_wait = false;
    Time grace_until{};  ///< Before this, a request that finds no listener is sent again.
    bool was_established = false;
    Error error{};  ///< Why it closed without that.
    std::uint16_t reject_reason = 0;
    Endpoint local{};
    Endpoint peer{};
    ConnectionTerms terms{};
    QpOffer ours{};
    QpOffer theirs{};
    std::vector<std::byte> private_data{};
    void* owner = nullptr;  ///< The observer's. While it is set, the session stays.

private:
    friend class ConnectionManager;

    Ids ids_{};
    std::uint64_t transaction_ = 0;
    bool passive_ = false;
    bool unheard_ = false;  ///< The last request found no listener.
    Mad last_sent_{};
    Duration interval_{};
    Time give_up_at_ = never;
    Time timer_at_ = never;
};

/// The connection protocol for RC (IBTA volume 1, 12.9) and the look-up of UD QPs (12.11), with IP addressing. It does
/// no I/O, touches no QP and is not thread-safe.
class ConnectionManager {
public:
    static constexpr std::size_t max_sessions = 1 << 18;

    /// Past this many closed sessions that have no owner, the oldest leave time-wait early.
    static constexpr std::size_t max_lingering = 1024;

    enum class Admission : std::uint8_t { admitted, no_listener, busy };

    class Observer {
    public:
        virtual void send(const Mad& mad) = 0;

        /// To admit a new request is to take it on as the session's owner.
        virtual Admission admit(Session& session) = 0;

        /// The peer or a timer has changed the state of a session that has an owner.
        virtual void changed(Session& session) = 0;

        /// A request is about to be sent again. A listener that has come meanwhile may lie on another path.
        virtual void relocate(Session& session) = 0;

    protected:
        ~Observer() = default;
    };

    struct Port {
        std::uint64_t guid = 0;  ///< In network byte order.
        ibv_mtu mtu = IBV_MTU_256;
        std::span<const ibv_gid_entry> gids;
        std::uint16_t lid = 0;
    };

    ConnectionManager(Observer& observer, Counters& counters, const Port& port) noexcept
        : observer_{observer}, counters_{counters}, port_{port} {}

    [[nodiscard]] ibv_mtu mtu() const noexcept { return port_.mtu; }

    /// `draft` gives the port space, the endpoints, the terms, our offer and the owner.
    Result<Session*> connect(const Session& draft, Bytes data, Duration timeout, Time now);

    /// For a request, after setting our offer.
    void accept(Session& session, Bytes data, Duration timeout, Time now);

    /// For a reply that came, once the QP is ready; or for one that we sent, once the peer's packets arrive.
    void confirm(Session& session);

    /// Rejects, abandons or disconnects, whichever the state calls for.
    void close(Session& session, Bytes data, Time now);

    /// Closes the session for an owner that is going away.
    void release(Session& session, Time now);

    /// `mad.path` leads back to the sender.
    void receive(const Mad& mad, Time now);

    /// A message could not be sent, for want of a next hop.
    void undeliverable(const Mad& mad, Time now);

    /// The port with this LID no longer exists, so nothing waits for its answers.
    void peer_gone(std::uint16_t lid, Time now);

    /// Returns when to call again.
    Time poll(Time now);

private:
    using State = Session::State;

    /// A request is known by its sender, its port space and the sender's id.
    using RequestKey = std::tuple<IpAddress, std::uint16_t, ServiceSpace, std::uint32_t>;

    static RequestKey request_key(const ibv_ah_attr& path, ServiceSpace space, std::uint32_t id) noexcept;

    Session* add(const Session& draft);
    Session* find(const Mad& mad, Ids ids);
    void erase(Session& session);

    Admission admit(const Session& draft, const Mad& request, std::uint32_t peer_id, Time now);
    template <class Message>
    void transmit(Session& session, const Message& message) {
        session.last_sent_ = encode(session.terms.path, session.transaction_, message);
        observer_.send(session.last_sent_);
    }
    template <class Message>
    void send(Session& session, Message message);
    template <class Message>
    void answer(const Mad& mad, Ids ids, Message message);
    void send_new_request(Session& session);
    static bool excuses_absence(Session& session, Time now) noexcept;
    void send_rejection(Session& session, Reason reason, Bytes data);
    void establish(Session& session);

    void take_request(const Mad& mad, Time now);
    void take_repeated_request(const Mad& mad, Session& session);
    void take_reply(const Mad& mad);
    void take_rejection(const Mad& mad, Time now);
    void take_receipt(const Mad& mad, Time now);
    void take_ready(const Mad& mad);
    void take_disconnect_request(const Mad& mad, Time now);
    void take_disconnect_reply(const Mad& mad, Time now);

    // In cm_timers.cpp.
    void keep_sending(Session& session, State state, Duration timeout, Time now);
    void finish(Session& session, Error error, Time now);
    void set_timer(Session& session, Time at);
    void expire(Session& session, Time now);

    // In cm_lookups.cpp.
    void send_lookup(Session& session, Bytes data);
    void send_lookup_reply(Session& session, LookupStatus status, Bytes data);
    void take_lookup(const Mad& mad, Time now);
    void take_lookup_reply(const Mad& mad, Time now);

    Observer& observer_;
    Counters& counters_;
    Port port_;
    std::unordered_map<std::uint32_t, Session> sessions_;
    std::map<RequestKey, Session*> requests_;
    std::set<std::pair<Time, std::uint32_t>> timers_;
    std::deque<std::uint32_t> lingering_;  ///< Oldest first. Some may have expired.
};

/// What a rejection means to the end that gets it.
[[nodiscard]] Error explain(Reason reason, const Endpoint& peer);

}  // namespace rpdk::ib::cm
