// The connection manager's timers: resending, giving up, and time-wait.

#include <algorithm>

#include "ib/connection_manager.hpp"

namespace rpdk::ib::cm {
namespace {

using namespace std::chrono_literals;

constexpr Duration first_resend = 10ms;
constexpr Duration slowest_resend = 250ms;

/// How long a closed session is remembered, so that a late copy of its request starts no new one.
constexpr Duration time_wait_length = 5s;

}  // namespace

void ConnectionManager::keep_sending(Session& session, State state, Duration timeout, Time now) {
    session.state = state;
    session.interval_ = first_resend;
    session.give_up_at_ = now + timeout;
    set_timer(session, now + std::min(first_resend, timeout));
}

void ConnectionManager::finish(Session& session, Error error, Time now) {
    session.state = State::closed;
    if (!session.was_established) { session.error = std::move(error); }
    session.time_wait = true;
    set_timer(session, now + time_wait_length);
    if (session.owner != nullptr) { return observer_.changed(session); }
    lingering_.push_back(session.ids_.local);
}

Time ConnectionManager::poll(Time now) {
    for (; lingering_.size() > max_lingering; lingering_.pop_front()) {
        const auto found = sessions_.find(lingering_.front());
        if (found != sessions_.end() && found->second.time_wait && found->second.owner == nullptr) {
            erase(found->second);
        }
    }
    while (!timers_.empty() && timers_.begin()->first <= now) { expire(sessions_.at(timers_.begin()->second), now); }
    return timers_.empty() ? never : timers_.begin()->first;
}

void ConnectionManager::expire(Session& session, Time now) {
    if (session.state == State::closed) {
        if (session.owner == nullptr) { return erase(session); }
        session.time_wait = false;
        set_timer(session, never);
        return observer_.changed(session);
    }
    if (now < session.give_up_at_) {
        counters_.add(Counter::retry_connection_message);
        if (std::exchange(session.unheard_, false) && session.state == State::request_sent) {
            observer_.relocate(session);
            send_new_request(session);
        } else {
            observer_.send(session.last_sent_);
        }
        session.interval_ = std::min(2 * session.interval_, slowest_resend);
        return set_timer(session, std::min(now + session.interval_, session.give_up_at_));
    }
    const bool our_silence = session.state == State::request_received;
    if (session.state != State::disconnect_sent) { send_rejection(session, Reason::timeout, {}); }
    finish(session,
           {std::errc::timed_out,
            our_silence ? "the request was left unanswered" : session.peer.str() + " did not answer in time",
            "both ends must keep polling, and the server must take and answer its requests"},
           now);
}

void ConnectionManager::set_timer(Session& session, Time at) {
    timers_.erase({session.timer_at_, session.ids_.local});
    session.timer_at_ = at;
    if (at != never) { timers_.emplace(at, session.ids_.local); }
}

}  // namespace rpdk::ib::cm
