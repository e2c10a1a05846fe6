// librdmacm within one process.

#include <arpa/inet.h>

#include <cstring>
#include <optional>

#include "connections.hpp"

namespace rpdk::verbs_test {
namespace {

using testing::StartsWith;

// The reasons for a rejection, from the InfiniBand specification.
constexpr int invalid_service_id = 8;
constexpr int consumer_reject = 28;

class Cm : public testing::Test {
protected:
    Event request(std::string_view data = {}) {
        client.connect(terms(data));
        return passive.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    }

    void establish() {
        server.emplace(Owned{request().id}).accept();
        active.expect(RDMA_CM_EVENT_ESTABLISHED);
        passive.expect(RDMA_CM_EVENT_ESTABLISHED);
    }

    Channel active;
    Channel passive;
    Channel other;
    Owned<rdma_cm_id> listener = passive.listen();
    Socket client{active.route_to(port_of(listener))};
    std::optional<Socket> server;
};

TEST_F(Cm, CarriesTermsAndAddressesBothWays) {
    listener->context = this;
    rdma_conn_param asked = terms("hello");
    asked.responder_resources = 2;
    asked.initiator_depth = 3;
    client.connect(asked);
    const Event arrival = passive.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    server.emplace(Owned{arrival.id});
    EXPECT_EQ(arrival.listen_id, listener.get());
    EXPECT_EQ(arrival.id->context, this);
    EXPECT_THAT(arrival.data, StartsWith("hello"));
    EXPECT_EQ(arrival.param.conn.responder_resources, 3);
    EXPECT_EQ(arrival.param.conn.initiator_depth, 2);
    EXPECT_EQ(rdma_get_dst_port(arrival.id), rdma_get_src_port(client.id));
    EXPECT_EQ(port_of(arrival.id), port_of(listener));
    EXPECT_STREQ(inet_ntoa(arrival.id->route.addr.dst_sin.sin_addr), host());

    rdma_conn_param granted = terms("welcome");
    granted.responder_resources = 3;
    granted.initiator_depth = 2;
    server->accept(granted);
    EXPECT_THAT(active.expect(RDMA_CM_EVENT_ESTABLISHED).data, StartsWith("welcome"));
    EXPECT_EQ(passive.expect(RDMA_CM_EVENT_ESTABLISHED).id, server->id.get());
    EXPECT_EQ(client.query().max_rd_atomic, 3);
    deliver(client, *server);
    deliver(*server, client);
}

TEST_F(Cm, TellsEachEndOnceOfADisconnectionAndFlushes) {
    establish();
    client.post_receive();
    server->post_receive();
    ok(rdma_disconnect(client.id));
    passive.expect(RDMA_CM_EVENT_DISCONNECTED);
    ok(rdma_disconnect(server->id));
    active.expect(RDMA_CM_EVENT_DISCONNECTED);
    client.completion(IBV_WC_WR_FLUSH_ERR);
    server->completion(IBV_WC_WR_FLUSH_ERR);
    for (const Channel* const channel : {&active, &passive}) {
        while (!channel->silent()) { EXPECT_EQ(channel->next().event, RDMA_CM_EVENT_TIMEWAIT_EXIT); }
    }
}

TEST_F(Cm, TellsWhenAQpMayBeUsedAgain) {
    establish();
    ok(rdma_disconnect(client.id));
    active.expect(RDMA_CM_EVENT_DISCONNECTED);
    active.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

TEST_F(Cm, MakesAPeerWithFewRetriesWaitLongForAReceive) {
    constexpr int longest_delay = 0;
    rdma_conn_param few = terms();
    few.rnr_retry_count = 3;
    server.emplace(Owned{request().id}).accept(few);
    active.expect(RDMA_CM_EVENT_ESTABLISHED);
    EXPECT_EQ(client.query().rnr_retry, 3);
    EXPECT_EQ(server->query().min_rnr_timer, longest_delay);
    EXPECT_NE(client.query().min_rnr_timer, longest_delay);
}

TEST_F(Cm, DisconnectsAnIdThatIsDestroyed) {
    establish();
    server.reset();
    EXPECT_EQ(active.next().event, RDMA_CM_EVENT_DISCONNECTED);
}

TEST_F(Cm, RejectsWithData) {
    const Owned id{request().id};
    ok(rdma_reject(id, "busy", 4));
    const Event rejection = active.expect(RDMA_CM_EVENT_REJECTED);
    EXPECT_EQ(rejection.status, consumer_reject);
    EXPECT_THAT(rejection.data, StartsWith("busy"));
}

TEST_F(Cm, RejectsWhereNobodyListens) {
    listener.reset();
    client.connect();
    EXPECT_EQ(active.expect(RDMA_CM_EVENT_REJECTED).status, invalid_service_id);
}

TEST_F(Cm, RejectsTheRequestsThatAListenerLeavesUnread) {
    client.connect();
    ASSERT_TRUE(readable(passive->fd));
    listener.reset();
    active.expect(RDMA_CM_EVENT_REJECTED);
    EXPECT_TRUE(passive.silent());
}

TEST_F(Cm, RefusesCallsOutOfTurnAndTooMuchData) {
    const Owned fresh = active.create_id();
    rdma_conn_param parameters = terms();
    EXPECT_EQ(error_of(rdma_resolve_route(fresh, 1000)), EINVAL);
    EXPECT_EQ(error_of(rdma_connect(fresh, &parameters)), EINVAL);
    EXPECT_EQ(error_of(rdma_accept(client.id, &parameters)), EINVAL);
    EXPECT_EQ(error_of(rdma_disconnect(fresh)), EINVAL);
    EXPECT_EQ(error_of(rdma_bind_addr(listener, Address{})), EINVAL);

    const Socket talkative{active.route_to(port_of(listener))};
    const std::string data(57, 'x');
    parameters = terms(data);
    EXPECT_EQ(error_of(rdma_connect(talkative.id, &parameters)), EINVAL);
}

TEST_F(Cm, HoldsAPortInItsSpaceUntilTheIdIsDestroyed) {
    const std::uint16_t port = port_of(listener);
    EXPECT_EQ(error_of(rdma_bind_addr(other.create_id(), Address{port})), EADDRINUSE);
    EXPECT_EQ(error_of(rdma_bind_addr(other.create_id(), Address{port, "0.0.0.0"})), EADDRINUSE);
    EXPECT_EQ(rdma_bind_addr(other.create_id(RDMA_PS_UDP), Address{port}), 0);
    EXPECT_THAT(error_of(rdma_bind_addr(other.create_id(), Address{0, "203.0.113.9"})),
                testing::AnyOf(EADDRNOTAVAIL, ENODEV));
    listener.reset();
    listener = passive.listen(Address{port, "0.0.0.0"});
    establish();
}

TEST_F(Cm, MigratesAnIdWithItsUnreadEvents) {
    server.emplace(Owned{request().id}).accept();
    ASSERT_TRUE(readable(active->fd));
    ok(rdma_migrate_id(client.id, other));
    EXPECT_EQ(client.id->channel, other.get());
    EXPECT_EQ(other.expect(RDMA_CM_EVENT_ESTABLISHED).id, client.id.get());
    passive.expect(RDMA_CM_EVENT_ESTABLISHED);
    ok(rdma_disconnect(server->id));
    other.expect(RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_TRUE(active.silent());
}

TEST_F(Cm, AppliesOptionsToTheQp) {
    std::uint8_t timeout = 19;
    ok(rdma_set_option(client.id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, sizeof timeout));
    EXPECT_NE(rdma_set_option(client.id, RDMA_OPTION_ID, 99, &timeout, sizeof timeout), 0);
    establish();
    EXPECT_EQ(client.query().timeout, timeout);
}

TEST_F(Cm, ConnectsQpsThatTheProgramDrives) {
    const auto bring_up = [](const End& end, rdma_cm_id* id) {
        for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
            ibv_qp_attr attributes{.qp_state = state};
            int mask = 0;
            ok(rdma_init_qp_attr(id, &attributes, &mask));
            ok(ibv_modify_qp(end.qp, &attributes, mask));
        }
    };
    const Owned asker = active.route_to(port_of(listener));
    End near{asker->verbs};
    rdma_conn_param parameters = terms();
    parameters.qp_num = near.qp->qp_num;
    ok(rdma_connect(asker, &parameters));

    const Owned answerer{passive.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id};
    End far{answerer->verbs};
    bring_up(far, answerer);
    parameters.qp_num = far.qp->qp_num;
    ok(rdma_accept(answerer, &parameters));

    active.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
    EXPECT_TRUE(passive.silent());
    bring_up(near, asker);
    ok(rdma_establish(asker));
    passive.expect(RDMA_CM_EVENT_ESTABLISHED);
    deliver(near, far);
    far.perform(IBV_WR_RDMA_READ, far.slice(0, 8), near.remote());
}

TEST_F(Cm, FindsADatagramService) {
    listener = passive.listen(Address{}, RDMA_PS_UDP);
    Socket asker{active.route_to(port_of(listener), RDMA_PS_UDP)};
    asker.connect(terms("who"));
    const Event question = passive.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    EXPECT_THAT(question.data, StartsWith("who"));
    server.emplace(Owned{question.id}).post_receive();
    server->accept(terms("me"));

    Event answer = active.expect(RDMA_CM_EVENT_ESTABLISHED);
    EXPECT_THAT(answer.data, StartsWith("me"));
    rdma_ud_param& service = answer.param.ud;
    EXPECT_EQ(service.qkey, unsigned{RDMA_UDP_QKEY});
    asker.send_datagram("found", Owned{ibv_create_ah(asker.pd, &service.ah_attr)}, service.qp_num, service.qkey);
    EXPECT_EQ(server->text(server->completion().byte_len - grh_size, grh_size), "found");
}

TEST_F(Cm, MulticastsToMembersUntilTheyLeave) {
    Address group{0, "239.1.2.3"};
    rdma_ud_param way{};
    std::list<Socket> members;
    for (const auto role :
         {RDMA_MC_JOIN_FLAG_FULLMEMBER, RDMA_MC_JOIN_FLAG_FULLMEMBER, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER}) {
        Owned id = other.create_id(RDMA_PS_UDP);
        ok(rdma_bind_addr(id, Address{}));
        Socket& member = members.emplace_back(std::move(id));
        member.post_receive();
        member.post_receive();
        rdma_cm_join_mc_attr_ex wanted{RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, role, group};
        ok(rdma_join_multicast_ex(member.id, &wanted, &member));
        way = other.expect(RDMA_CM_EVENT_MULTICAST_JOIN).param.ud;
        EXPECT_EQ(way.private_data, &member);
    }
    Socket& leaver = members.front();
    Socket& stayer = *std::next(members.begin());
    Socket& sender = members.back();
    const Owned ah{ibv_create_ah(sender.pd, &way.ah_attr)};
    sender.send_datagram("both", ah, way.qp_num, way.qkey);
    EXPECT_EQ(leaver.completion().byte_len, grh_size + 4);
    EXPECT_EQ(stayer.completion().byte_len, grh_size + 4);

    ok(rdma_leave_multicast(leaver.id, group));
    EXPECT_EQ(error_of(rdma_leave_multicast(leaver.id, group)), EADDRNOTAVAIL);
    sender.send_datagram("one", ah, way.qp_num, way.qkey);
    EXPECT_EQ(stayer.text(stayer.completion().byte_len - grh_size, grh_size), "one");
    EXPECT_TRUE(leaver.no_completion());
    EXPECT_TRUE(sender.no_completion());
}

Owned<rdma_addrinfo> look_up(const char* node, std::uint16_t port, rdma_addrinfo hints) {
    rdma_addrinfo* found = nullptr;
    ok(rdma_getaddrinfo(node, std::to_string(port).c_str(), &hints, &found));
    return Owned{found};
}

TEST_F(Cm, ConnectsAQpThatIsInReset) {
    const Server remote;
    const Socket socket{other.route_to(remote.port())};
    socket.move_to(IBV_QPS_RESET);
    socket.connect();
    other.expect(RDMA_CM_EVENT_ESTABLISHED);
    EXPECT_EQ(socket.query().qp_state, IBV_QPS_RTS);
}

TEST(AddressInfo, GivesASourceToListenOnOrADestination) {
    const Owned source = look_up(nullptr, 7471, {.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_UDP});
    EXPECT_EQ(source->ai_qp_type, IBV_QPT_UD);
    EXPECT_EQ(source->ai_dst_len, 0U);
    EXPECT_EQ(ntohs(reinterpret_cast<sockaddr_in*>(source->ai_src_addr)->sin_port), 7471);

    const Owned destination = look_up(host(), 7471, {.ai_qp_type = IBV_QPT_RC});
    EXPECT_EQ(destination->ai_port_space, RDMA_PS_TCP);
    ASSERT_EQ(destination->ai_dst_len, sizeof(sockaddr_in));
    EXPECT_EQ(std::memcmp(destination->ai_dst_addr, Address{7471}, sizeof(sockaddr_in)), 0);

    const rdma_addrinfo numeric{.ai_flags = RAI_NUMERICHOST};
    rdma_addrinfo* none = nullptr;
    EXPECT_NE(rdma_getaddrinfo("not a number", "1", &numeric, &none), 0);
}

/// An endpoint with no channel, whose QP gets its domain and CQs from the library.
Owned<rdma_cm_id> create_endpoint(std::uint16_t port, int flags) {
    ibv_qp_init_attr attributes{.cap = {1, 1, 1, 1, 0}, .sq_sig_all = 1};
    rdma_cm_id* id = nullptr;
    const Owned address = look_up(host(), port, {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP});
    ok(rdma_create_ep(&id, address, nullptr, &attributes));
    return Owned{id};
}

TEST(SynchronousCm, BlocksInEachCallAndFailsWithAnErrno) {
    const Owned listener = create_endpoint(0, RAI_PASSIVE);
    ok(rdma_listen(listener, 1));
    const auto serve = [&] {
        for (const bool welcome : {false, true}) {
            rdma_cm_id* id = nullptr;
            ok(rdma_get_request(listener, &id));
            const Owned owner{id};
            EXPECT_EQ(id->event->event, RDMA_CM_EVENT_CONNECT_REQUEST);
            EXPECT_NE(id->qp, nullptr);
            ok(welcome ? rdma_accept(id, nullptr) : rdma_reject(id, nullptr, 0));
        }
    };
    const auto ask = [&] {
        EXPECT_EQ(error_of(rdma_connect(create_endpoint(port_of(listener), 0), nullptr)), ECONNREFUSED);
        const Owned id = create_endpoint(port_of(listener), 0);
        ok(rdma_connect(id, nullptr));
        EXPECT_EQ(id->event->event, RDMA_CM_EVENT_ESTABLISHED);
        EXPECT_TRUE(id->pd != nullptr && id->send_cq != nullptr && id->recv_cq_channel != nullptr);
        EXPECT_EQ(rdma_disconnect(id), 0);
    };
    in_threads(2, [&](unsigned self) { self == 0 ? serve() : ask(); });
}

}  // namespace
}  // namespace rpdk::verbs_test
