#include "ib/connection_manager.hpp"

#include <algorithm>

#include "base/failures.hpp"
#include "base/random.hpp"
#include "ib/cm_offers.hpp"

namespace rpdk::ib::cm {
namespace {

using namespace std::chrono_literals;

constexpr Duration disconnect_timeout = 1500ms;

Ids ids_of(const Mad& mad) { return load<Ids>(&mad.bytes[sizeof(MadHeader)]); }

std::uint8_t about(Answered message) {
    return static_cast<std::uint8_t>(answered(static_cast<std::uint32_t>(message)));
}

Rejection rejection(Answered message, Reason reason) {
    return {.message = about(message), .reason = static_cast<std::uint16_t>(reason)};
}

Receipt receipt(Answered message) {
    return {.message = about(message), .timeout = static_cast<std::uint8_t>(Receipt::service_timeout(service_timeout))};
}

}  // namespace

Error explain(Reason reason, const Endpoint& peer) {
    switch (reason) {
        case Reason::invalid_service:
            return {std::errc::connection_refused, "nothing listens at " + peer.str(),
                    "start the server first, and check the port"};
        case Reason::consumer: return {std::errc::connection_refused, peer.str() + " rejected the connection"};
        case Reason::timeout:
            return {std::errc::connection_aborted, peer.str() + " gave up waiting",
                    "keep polling, and answer connections sooner"};
        default:
            return {std::errc::connection_refused,
                    fmt::format("{} rejected the connection for reason {}", peer.str(), static_cast<unsigned>(reason)),
                    "see the reasons in the InfiniBand specification, 12.6.7.2"};
    }
}

// ---- What the owner does.

Result<Session*> ConnectionManager::connect(const Session& draft, Bytes data, Duration timeout, Time now) {
    Session* const session = add(draft);
    if (session == nullptr) {
        return fail(std::errc::no_buffer_space, fmt::format("there are {} connections, the limit", max_sessions),
                    "close some, and wait five seconds");
    }
    if (session->space == ServiceSpace::datagram) {
        send_lookup(*session, data);
    } else {
        send(*session, write_request(*session, port_, data));
    }
    keep_sending(*session, State::request_sent, timeout, now);
    return session;
}

void ConnectionManager::accept(Session& session, Bytes data, Duration timeout, Time now) {
    if (session.space == ServiceSpace::datagram) {
        send_lookup_reply(session, LookupStatus::found, data);
        return establish(session);
    }
    session.patient = true;
    send(session, write_reply(session, port_, data));
    keep_sending(session, State::reply_sent, timeout, now);
}

void ConnectionManager::confirm(Session& session) {
    if (session.state == State::reply_received) { send(session, ReadyToUse{}); }
    establish(session);
}

void ConnectionManager::close(Session& session, Bytes data, Time now) {
    switch (session.state) {
        case State::reply_sent:  // The peer may already be sending.
            session.was_established = true;
            [[fallthrough]];
        case State::established:
            if (session.space == ServiceSpace::datagram) { return finish(session, {}, now); }
            ++session.transaction_;
            send(session, DisconnectRequest{.remote_qp = number(session.theirs.qp)});
            return keep_sending(session, State::disconnect_sent, disconnect_timeout, now);
        case State::request_sent:
        case State::request_received:
        case State::reply_received:
            send_rejection(session, session.state == State::request_sent ? Reason::timeout : Reason::consumer, data);
            return finish(session, {std::errc::connection_aborted, "this end refused or abandoned the connection"},
                          now);
        default: return;
    }
}

void ConnectionManager::release(Session& session, Time now) {
    session.owner = nullptr;
    if (session.state != State::closed) { return close(session, {}, now); }
    if (!session.time_wait) { return erase(session); }
    lingering_.push_back(session.ids_.local);
}

// ---- What the peer says.

void ConnectionManager::receive(const Mad& mad, Time now) {
    const MadHeader header = header_of(mad);
    if (header.class_version != class_version || header.method != MadHeader::send) {
        return counters_.add(Counter::rx_drop_mad);
    }
    switch (header.attribute) {
        case Request::attribute: return take_request(mad, now);
        case Receipt::attribute: return take_receipt(mad, now);
        case Rejection::attribute: return take_rejection(mad, now);
        case Reply::attribute: return take_reply(mad);
        case ReadyToUse::attribute: return take_ready(mad);
        case DisconnectRequest::attribute: return take_disconnect_request(mad, now);
        case DisconnectReply::attribute: return take_disconnect_reply(mad, now);
        case LookupRequest::attribute: return take_lookup(mad, now);
        case LookupReply::attribute: return take_lookup_reply(mad, now);
        default: return counters_.add(Counter::rx_drop_mad);
    }
}

void ConnectionManager::take_request(const Mad& mad, Time now) {
    const auto request = decode<Request>(mad);
    const RequestKey key = request_key(mad.path, ServiceSpace::connection, request.ids.local);
    if (const auto known = requests_.find(key); known != requests_.end()) {
        return take_repeated_request(mad, *known->second);
    }

    Session draft;
    Reason reason = read_request(request, mad.path, port_, draft);
    if (reason == Reason::none && admit(draft, mad, request.ids.local, now) == Admission::no_listener) {
        reason = Reason::invalid_service;
    }
    if (reason != Reason::none) { answer(mad, request.ids, rejection(Answered::request, reason)); }
}

void ConnectionManager::take_repeated_request(const Mad& mad, Session& session) {
    counters_.add(Counter::rx_duplicates);
    if (session.state == State::request_received) { return send(session, receipt(Answered::request)); }
    if (session.state == State::reply_sent || header_of(session.last_sent_).attribute == Rejection::attribute) {
        return observer_.send(session.last_sent_);
    }
    // We have accepted and disconnected again, and the peer may have missed both.
    if (session.state != State::established) {
        answer(mad, ids_of(mad), rejection(Answered::request, Reason::consumer));
    }
}

void ConnectionManager::take_reply(const Mad& mad) {
    const auto reply = decode<Reply>(mad);
    Session* const session = find(mad, reply.ids);
    if (session == nullptr || session->passive_ || (session->state == State::closed && !session->was_established)) {
        return answer(mad, reply.ids, rejection(Answered::reply, Reason::invalid_id));
    }
    if (session->state == State::request_sent) {
        session->ids_.remote = reply.ids.local;
        session->state = State::reply_received;
        read_reply(reply, *session);
        set_timer(*session, never);
        return observer_.changed(*session);
    }
    counters_.add(Counter::rx_duplicates);
    if (session->state == State::reply_received) { return send(*session, receipt(Answered::reply)); }
    answer(mad, reply.ids, ReadyToUse{});
}

void ConnectionManager::take_rejection(const Mad& mad, Time now) {
    const auto message = decode<Rejection>(mad);
    Session* const session = find(mad, message.ids);
    if (session == nullptr || session->state == State::closed) { return; }

    const auto reason = static_cast<Reason>(+message.reason);
    if (reason == Reason::invalid_service && excuses_absence(*session, now)) { return; }
    if (reason == Reason::invalid_mtu && session->state == State::request_sent) {
        if (header_of(mad).transaction != session->transaction_) { return counters_.add(Counter::rx_duplicates); }
        // The peer's link carries less than ours, so ask again for less.
        if (session->terms.mtu > IBV_MTU_256) {
            session->terms.mtu = static_cast<ibv_mtu>(session->terms.mtu - 1);
            return send_new_request(*session);
        }
    }
    if (!session->was_established) { session->private_data.assign(message.data.begin(), message.data.end()); }
    session->reject_reason = message.reason;
    finish(*session, explain(reason, session->peer), now);
}

void ConnectionManager::take_receipt(const Mad& mad, Time now) {
    const auto message = decode<Receipt>(mad);
    Session* const session = find(mad, message.ids);
    if (session == nullptr || (session->state != State::request_sent && session->state != State::reply_sent) ||
        !std::exchange(session->patient, false)) {
        return;
    }
    const Duration asked = timeout_of(std::min(Receipt::service_timeout.get(message.timeout), service_timeout));
    session->give_up_at_ = std::max(session->give_up_at_, now + asked);
}

void ConnectionManager::take_ready(const Mad& mad) {
    Session* const session = find(mad, ids_of(mad));
    if (session == nullptr || session->state != State::reply_sent) { return; }
    establish(*session);
    observer_.changed(*session);
}

void ConnectionManager::take_disconnect_request(const Mad& mad, Time now) {
    const auto request = decode<DisconnectRequest>(mad);
    Session* const session = find(mad, request.ids);
    if (session != nullptr && session->state != State::closed) {
        if (session->state == State::request_sent) { return; }  // We missed the reply; our next request is rejected.
        if (session->state == State::request_received || number.get(request.remote_qp) != session->ours.qp) {
            return counters_.add(Counter::rx_drop_mad);
        }
        session->was_established |= session->state == State::reply_sent;
        finish(*session, {std::errc::connection_reset, session->peer.str() + " disconnected at once"}, now);
    }
    // Also for a session that is forgotten: its peer has missed our first answer (12.9.8.5).
    answer(mad, request.ids, DisconnectReply{});
}

void ConnectionManager::take_disconnect_reply(const Mad& mad, Time now) {
    Session* const session = find(mad, ids_of(mad));
    if (session != nullptr && session->state == State::disconnect_sent) { finish(*session, {}, now); }
}

void ConnectionManager::undeliverable(const Mad& mad, Time now) {
    const auto found = sessions_.find(ids_of(mad).local);  // A look-up too starts with its id.
    if (found == sessions_.end() || found->second.state != State::request_sent) { return; }
    finish(found->second,
           {std::errc::host_unreachable, "no host answers on the way to " + found->second.peer.address.str(),
            "check that the peer is running and polling, its address and VLAN, and the link"},
           now);
}

void ConnectionManager::peer_gone(std::uint16_t lid, Time now) {
    for (auto& [id, session] : sessions_) {
        const bool answered_lookup = session.space == ServiceSpace::datagram && session.was_established;
        if (session.terms.path.dlid == lid && session.state != State::closed && !answered_lookup) {
            finish(session, {std::errc::connection_reset, "the process at " + session.peer.str() + " has gone"}, now);
        }
    }
}

// ---- Steps that the above share.

/// Only an admitted request keeps its session. The sender of one that finds us busy will try again.
ConnectionManager::Admission ConnectionManager::admit(const Session& draft, const Mad& request, std::uint32_t peer_id,
                                                      Time now) {
    Admission admission = Admission::busy;
    if (Session* const session = add(draft)) {
        session->state = State::request_received;
        session->passive_ = true;
        session->ids_.remote = peer_id;
        session->transaction_ = header_of(request).transaction;
        requests_.emplace(request_key(request.path, draft.space, peer_id), session);
        set_timer(*session, session->give_up_at_ = now + longest_wait);
        admission = observer_.admit(*session);
        if (admission != Admission::admitted) { erase(*session); }
    }
    if (admission == Admission::busy) { counters_.add(Counter::rx_drop_backlog); }
    return admission;
}

template <class Message>
void ConnectionManager::send(Session& session, Message message) {
    message.ids = session.ids_;
    transmit(session, message);
}

template <class Message>
void ConnectionManager::answer(const Mad& mad, Ids ids, Message message) {
    message.ids = {ids.remote, ids.local};
    observer_.send(encode(mad.path, header_of(mad).transaction, message));
}

/// With the private data of the last, and the terms as they are now.
void ConnectionManager::send_new_request(Session& session) {
    if (session.space == ServiceSpace::datagram) {
        return transmit(session, decode<LookupRequest>(session.last_sent_));
    }
    ++session.transaction_;
    send(session, write_request(session, port_, decode<Request>(session.last_sent_).data));
}

bool ConnectionManager::excuses_absence(Session& session, Time now) noexcept {
    return session.unheard_ = session.state == State::request_sent && now < session.grace_until;
}

void ConnectionManager::send_rejection(Session& session, Reason reason, Bytes data) {
    if (session.space == ServiceSpace::datagram) {
        // Whoever asks has no way to take the question back.
        if (session.passive_) { send_lookup_reply(session, LookupStatus::rejected, data); }
        return;
    }
    const Answered message = session.state == State::request_received ? Answered::request
                             : session.state == State::reply_received ? Answered::reply
                                                                      : Answered::other;
    Rejection refusal = rejection(message, reason);
    if (reason == Reason::timeout) {
        // The peer's id may be unknown, so it finds the session by our GUID and ours (12.6.7.2).
        refusal.length = static_cast<std::uint8_t>(Rejection::info_length(sizeof port_.guid));
        store(refusal.info.data(), port_.guid);
    }
    copy_bytes(refusal.data.data(), data);
    send(session, refusal);
}

void ConnectionManager::establish(Session& session) {
    session.state = State::established;
    session.was_established = true;
    set_timer(session, never);
}

// ---- The tables.

/// Where there is a LID it alone names the sender, whose messages may come with a GRH or without.
ConnectionManager::RequestKey ConnectionManager::request_key(const ibv_ah_attr& path, ServiceSpace space,
                                                             std::uint32_t id) noexcept {
    return {path.dlid == 0 ? IpAddress::from_gid(path.grh.dgid) : IpAddress{}, path.dlid, space, id};
}

Session* ConnectionManager::add(const Session& draft) {
    while (sessions_.size() < max_sessions) {
        const std::uint32_t id = secure_random();
        if (id == 0 || sessions_.contains(id)) { continue; }
        Session& session = sessions_.emplace(id, draft).first->second;
        session.ids_.local = id;
        session.transaction_ = std::uint64_t{id} << 32;
        return &session;
    }
    return nullptr;
}

/// A message counts only if it comes from the session's peer, with both ids right. Others are counted.
Session* ConnectionManager::find(const Mad& mad, Ids ids) {
    const RequestKey sender = request_key(mad.path, ServiceSpace::connection, ids.local);
    if (ids.remote == 0) {
        if (const auto found = requests_.find(sender); found != requests_.end()) { return found->second; }
    } else if (const auto found = sessions_.find(ids.remote); found != sessions_.end()) {
        Session& session = found->second;
        const std::uint32_t peer_id = session.state == State::request_sent ? ids.local : session.ids_.remote;
        if (sender == request_key(session.terms.path, session.space, peer_id)) { return &session; }
    }
    counters_.add(Counter::rx_drop_mad);
    return nullptr;
}

void ConnectionManager::erase(Session& session) {
    set_timer(session, never);
    if (session.passive_) { requests_.erase(request_key(session.terms.path, session.space, session.ids_.remote)); }
    sessions_.erase(+session.ids_.local);
}

}  // namespace rpdk::ib::cm
