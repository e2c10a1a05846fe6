// The connection manager's look-ups of UD QPs. Only the asking end resends, and nothing follows the answer.

#include "ib/cm_offers.hpp"
#include "ib/connection_manager.hpp"

namespace rpdk::ib::cm {

void ConnectionManager::send_lookup(Session& session, Bytes data) {
    LookupRequest request = write_lookup(session, data);
    request.id = session.ids_.local;
    transmit(session, request);
}

void ConnectionManager::send_lookup_reply(Session& session, LookupStatus status, Bytes data) {
    LookupReply reply = write_lookup_reply(session, status, data);
    reply.id = session.ids_.remote;
    transmit(session, reply);
}

void ConnectionManager::take_lookup(const Mad& mad, Time now) {
    const auto request = decode<LookupRequest>(mad);
    if (const auto known = requests_.find(request_key(mad.path, ServiceSpace::datagram, request.id));
        known != requests_.end()) {
        counters_.add(Counter::rx_duplicates);
        if (known->second->state != State::request_received) { observer_.send(known->second->last_sent_); }
        return;
    }
    Session draft;
    draft.terms.mtu = port_.mtu;
    if (!read_lookup(request, mad.path, draft) || admit(draft, mad, request.id, now) == Admission::no_listener) {
        const LookupReply reply{.id = request.id, .status = LookupStatus::no_service, .service_id = request.service_id};
        observer_.send(encode(mad.path, header_of(mad).transaction, reply));
    }
}

void ConnectionManager::take_lookup_reply(const Mad& mad, Time now) {
    const auto reply = decode<LookupReply>(mad);
    const auto found = sessions_.find(reply.id);
    if (found == sessions_.end() || request_key(mad.path, ServiceSpace::datagram, 0) !=
                                        request_key(found->second.terms.path, found->second.space, 0)) {
        return counters_.add(Counter::rx_drop_mad);
    }
    Session& session = found->second;
    if (session.state != State::request_sent) { return counters_.add(Counter::rx_duplicates); }

    if (reply.status == LookupStatus::no_service && excuses_absence(session, now)) { return; }
    read_lookup_reply(reply, session);
    if (reply.status != LookupStatus::found) {
        const Reason reason = reply.status == LookupStatus::no_service ? Reason::invalid_service : Reason::consumer;
        return finish(session, explain(reason, session.peer), now);
    }
    establish(session);
    observer_.changed(session);
}

}  // namespace rpdk::ib::cm
