// Listening, connecting, accepting, rejecting and disconnecting.

#include <array>
#include <filesystem>
#include <iterator>

#include "fixture.hpp"

namespace rpdk::conformance {
namespace {

using enum ConnectionState;

/// The transport may pad private data with zeros.
AssertionResult carries(const Connection& connection, std::span<const std::byte> data) {
    Bytes padded(data.begin(), data.end());
    padded.resize(std::max(data.size(), connection.private_data().size()));
    return same(connection.private_data(), padded);
}

class Connections : public Fixture {
protected:
    /// Starts to connect near with a new QP.
    void dial(const Endpoint& peer) {
        near.open();
        near.connection = must(near.device.connect(near.qp, peer, near.options));
    }

    void dial_and_take_request() {
        dial(listener.local());
        far.open();
        far.connection = await_request(listener);
    }

    std::errc await_failure() {
        near.await_state(failed);
        EXPECT_FALSE(near.connection.error().cause.empty());
        return near.connection.error().code;
    }

    void reconnect(int times) {
        for (int round = 0; round < times; ++round) {
            near.open();
            far.open();
            connect(near, far, listener);
            ASSERT_EQ(near.perform(IBV_WR_RDMA_WRITE, 8, far.sink.remote()), IBV_WC_SUCCESS) << round;
            must((round % 2 == 0 ? near : far).connection.disconnect());
            await([&] {
                const ConnectionState at_far = far.connection.update();
                return near.connection.update() == disconnected && at_far == disconnected;
            });
        }
    }

    Listener listener = must(far.device.listen({far.address}, {.context = &listener}));
};

TEST_F(Connections, GoThroughEachStateWithAnEventForEachPieceOfNews) {
    dial(listener.local());
    EXPECT_EQ(near.connection.update(), connecting);
    EXPECT_EQ(near.qp.state(), IBV_QPS_INIT);

    far.open();
    await_event(event_request, &listener);
    far.connection = listener.next_request().value();
    EXPECT_FALSE(listener.next_request());
    EXPECT_EQ(far.connection.update(), requested);
    must(far.connection.accept(far.qp, far.options));
    EXPECT_EQ(far.qp.state(), IBV_QPS_RTS);

    for (End* end : {&near, &far}) {
        await_event(event_connection, end);
        EXPECT_EQ(end->connection.update(), established);
        EXPECT_EQ(end->qp.state(), IBV_QPS_RTS);
    }
    must(near.connection.disconnect());
    for (End* end : {&far, &near}) {
        await_event(event_connection, end);
        EXPECT_EQ(end->connection.update(), disconnected);
    }
    EXPECT_TRUE(near.connection.wait_disconnected());
}

TEST_F(Connections, KnowBothEndpoints) {
    connect(near, far, listener);
    EXPECT_NE(listener.local().port, 0);
    EXPECT_EQ(near.connection.peer(), listener.local());
    EXPECT_EQ(far.connection.local(), listener.local());
    EXPECT_EQ(far.connection.peer(), near.connection.local());
    EXPECT_EQ(near.connection.local().address, near.address);
}

TEST_F(Connections, CarryPrivateDataBothWays) {
    for (const PrivateDataLimits sizes : {PrivateDataLimits{}, PrivateDataLimits{1, 3}, info().private_data}) {
        near.options.private_data = near.sent(sizes.connect);
        dial_and_take_request();
        EXPECT_TRUE(carries(far.connection, near.sent(sizes.connect)));
        must(far.connection.accept(far.qp, {.private_data = far.sent(sizes.accept)}));
        near.await_state(established);
        EXPECT_TRUE(carries(near.connection, far.sent(sizes.accept)));
    }
}

TEST_F(Connections, AgreeOnReadDepths) {
    near.options.initiator_depth = 255;
    near.options.responder_resources = 2;
    far.options.initiator_depth = 8;
    far.options.responder_resources = 4;
    connect(near, far, listener);
    EXPECT_EQ(must(near.qp.query()).max_rd_atomic, 4);
    EXPECT_EQ(must(far.qp.query()).max_rd_atomic, 2);
    EXPECT_GE(must(near.qp.query()).max_dest_rd_atomic, 2);
    EXPECT_GE(must(far.qp.query()).max_dest_rd_atomic, 4);
}

TEST_F(Connections, SetTimersAndRetryCounts) {
    NEEDS(IBV_TRANSPORT_IB);
    near.options = {.rnr_retry_count = 5, .retry_count = 4, .ack_timeout = 19, .traffic_class = 0x40};
    far.options.rnr_retry_count = 0;
    connect(near, far, listener);
    for (End* end : {&near, &far}) {
        const ibv_qp_attr attributes = must(end->qp.query());
        EXPECT_EQ(attributes.retry_cnt, 4);
        EXPECT_EQ(attributes.timeout, 19);
        EXPECT_EQ(attributes.ah_attr.grh.traffic_class, 0x40);
    }
    EXPECT_EQ(must(far.qp.query()).rnr_retry, 5);
    EXPECT_EQ(near.perform(IBV_WR_SEND, 8), IBV_WC_RNR_RETRY_EXC_ERR);
}

TEST_F(Connections, KeepReceivesPostedBeforehand) {
    far.open();
    must(far.qp.initialize());
    far.post_receive(3);
    connect(near, far, listener);
    EXPECT_EQ(near.perform(IBV_WR_SEND, 8), IBV_WC_SUCCESS);
    EXPECT_EQ(far.expect(IBV_WC_SUCCESS).wr_id, 3U);
}

TEST_F(Connections, NeverSkipEstablished) {
    dial_and_take_request();
    must(far.connection.accept(far.qp));
    near.await_state(established);
    must(near.connection.disconnect());
    settle();
    EXPECT_EQ(far.connection.update(), established);
    far.await_state(disconnected);
}

TEST_F(Connections, AreRejectedWithPrivateData) {
    dial_and_take_request();
    must(far.connection.reject(far.sent(info().private_data.reject)));
    EXPECT_EQ(await_failure(), std::errc::connection_refused);
    EXPECT_TRUE(carries(near.connection, far.sent(info().private_data.reject)));
    EXPECT_TRUE(refused(near.connection.wait_established(), std::errc::connection_refused));
    EXPECT_EQ(near.connection.reject_reason(), supported(IBV_TRANSPORT_IB) ? 28 : 0);
    EXPECT_FALSE(far.connection.accept(far.qp));
}

TEST_F(Connections, AreRefusedWhereNobodyListens) {
    const Endpoint closed = listener.local();
    listener.reset();
    dial(closed);
    EXPECT_EQ(await_failure(), std::errc::connection_refused);
}

TEST_F(Connections, AreRefusedWhenTheRequestOrItsListenerIsDestroyed) {
    dial_and_take_request();
    far.connection.reset();
    EXPECT_EQ(await_failure(), std::errc::connection_refused);

    dial(listener.local());
    await_event(event_request, &listener);
    settle();
    listener.reset();
    EXPECT_EQ(await_failure(), std::errc::connection_refused);
}

TEST_F(Connections, ToAVacantAddressFail) {
    near.options.timeout = 100ms;
    near.open();
    // A driver that knows every address on its network says so at once.
    Result<Connection> started = near.device.connect(near.qp, {rig().vacant, listener.local().port}, near.options);
    if (started) {
        near.connection = std::move(*started);
        const std::errc code = await_failure();
        EXPECT_TRUE(code == std::errc::host_unreachable || code == std::errc::timed_out);
    } else {
        EXPECT_EQ(started.error().code, std::errc::network_unreachable);
    }
    const std::string message = (started ? near.connection.error() : started.error()).message();
    EXPECT_NE(message.find(rig().vacant.str()), std::string::npos) << message;
}

TEST_F(Connections, ThatTheClientAbandonedAreNotEstablished) {
    dial_and_take_request();
    near.connection.reset();
    settle();
    if (far.connection.accept(far.qp)) { far.await_state(failed); }
    EXPECT_EQ(far.connection.update(), failed);
}

TEST_F(Connections, NeedAFreshReliableQp) {
    connect(near, far, listener);
    EXPECT_TRUE(refused(near.device.connect(near.qp, listener.local())));
    EXPECT_FALSE(far.connection.accept(far.qp));
    EXPECT_FALSE(far.connection.reject());
    deliver(near, far);
    if (supported(Capability::ud)) {
        near.open(IBV_QPT_UD);
        EXPECT_TRUE(refused(near.device.connect(near.qp, listener.local())));
    }
}

TEST_F(Connections, FlushBothEndsWhenEitherDisconnects) {
    for (End* closer : {&near, &far}) {
        join();
        near.post_receive();
        far.post_receive();
        must(closer->connection.disconnect());
        (closer == &near ? far : near).await_state(disconnected);
        closer->await_state(disconnected);
        for (End* end : {&near, &far}) {
            end->expect(IBV_WC_WR_FLUSH_ERR);
            EXPECT_EQ(end->qp.state(), IBV_QPS_ERR);
        }
    }
}

TEST_F(Connections, EndWhenBothDisconnectAtOnce) {
    join();
    must(near.connection.disconnect());
    must(far.connection.disconnect());
    near.await_state(disconnected);
    far.await_state(disconnected);
}

TEST_F(Connections, EndWhenDestroyedAndNotBefore) {
    connect(near, far, listener);
    listener.reset();
    EXPECT_TRUE(refused(far.connection.wait_disconnected(1ms), std::errc::timed_out));
    deliver(near, far);
    near.connection.reset();
    far.await_state(disconnected);
}

TEST_F(Connections, FailTheirWorkWhenThePeerIsDead) {
    NEEDS(IBV_TRANSPORT_IB, Capability::port_modify);
    near.options.ack_timeout = 10;
    join();
    near.post_receive();
    const Outage outage{far.device};
    EXPECT_EQ(near.perform(IBV_WR_RDMA_READ, 8, far.source.remote()), IBV_WC_RETRY_EXC_ERR);
    near.expect(IBV_WC_WR_FLUSH_ERR);
}

TEST_F(Connections, AreMadeAgainAtOnce) { reconnect(100); }

TEST_F(Connections, AreMadeAgainOnQpsThatWereReset) {
    for (int round = 0; round < 3; ++round) {
        connect(near, far, listener);
        deliver(near, far);
        for (End* end : {&near, &far}) {
            end->connection.reset();
            end->move_to(IBV_QPS_RESET);
        }
    }
}

class NamedQps : public Connections {
protected:
    static void make_ready(End& end) {
        for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
            const QpChange change = must(end.connection.qp_change(state));
            must(end.qp.modify(change.attributes, change.mask));
        }
    }

    /// Goes as far as the reply.
    void ask_and_accept() {
        near.open();
        far.open();
        near.connection = must(near.device.connect(QpName{near.qp.number()}, listener.local(), near.options));
        EXPECT_TRUE(refused(near.connection.qp_change(IBV_QPS_RTR)));
        EXPECT_TRUE(refused(near.connection.establish()));
        far.connection = await_request(listener);
        make_ready(far);
        must(far.connection.accept(QpName{.number = far.qp.number(), .srq = true}));
        near.await_state(replied);
    }
};

TEST_F(NamedQps, AreMovedByTheProgramAlone) {
    NEEDS(IBV_TRANSPORT_IB);
    near.options = {.responder_resources = 2, .initiator_depth = 3, .local = {.port = 4000}};
    ask_and_accept();
    EXPECT_EQ(far.connection.peer(), (Endpoint{near.address, 4000}));
    EXPECT_EQ(far.connection.peer_offer().qp, near.qp.number());
    EXPECT_TRUE(near.connection.peer_offer().srq);
    EXPECT_EQ(near.qp.state(), IBV_QPS_RESET);
    EXPECT_EQ(far.connection.update(), connecting);

    make_ready(near);
    must(near.connection.establish());
    EXPECT_EQ(near.connection.update(), established);
    far.await_state(established);
    EXPECT_EQ(must(near.qp.query()).max_rd_atomic, 3);
    EXPECT_EQ(must(far.qp.query()).max_rd_atomic, 2);
    deliver(near, far);
    deliver(far, near);

    must(far.connection.disconnect());
    near.await_state(disconnected);
    EXPECT_TRUE(near.connection.in_time_wait());
    EXPECT_EQ(near.qp.state(), IBV_QPS_RTS);
}

TEST_F(NamedQps, MayBeEstablishedByTheFirstPacket) {
    NEEDS(IBV_TRANSPORT_IB);
    ask_and_accept();
    make_ready(near);
    deliver(near, far);
    must(far.connection.establish());
    EXPECT_EQ(far.connection.update(), established);
    EXPECT_TRUE(refused(far.connection.establish(), std::errc::already_connected));
}

using LookUps = Connections;

TEST_F(LookUps, GiveAllThatADatagramNeedsOrAreRefused) {
    NEEDS(Capability::ud);
    const Endpoint service = listener.local();
    const auto ask = [&] {
        near.connection = must(near.device.look_up(service, {.private_data = near.sent(lookup_private_data.connect)}));
    };
    ask();
    EXPECT_EQ(await_failure(), std::errc::connection_refused) << "the port is one of connections";
    EXPECT_EQ(near.connection.reject_reason(), 1);

    Listener answering = must(far.device.listen_at(must(far.device.reserve(service, ServiceSpace::datagram))));
    ask();
    must(await_request(answering).reject(far.sent(lookup_private_data.reject)));
    EXPECT_EQ(await_failure(), std::errc::connection_refused);
    EXPECT_EQ(near.connection.reject_reason(), 2);
    EXPECT_TRUE(carries(near.connection, far.sent(lookup_private_data.reject)));

    wire(IBV_QPT_UD);
    ask();
    far.connection = await_request(answering);
    EXPECT_TRUE(carries(far.connection, near.sent(lookup_private_data.connect)));
    must(far.connection.accept(far.qp, {.private_data = far.sent(lookup_private_data.accept)}));
    near.await_state(established);
    EXPECT_TRUE(carries(near.connection, far.sent(lookup_private_data.accept)));
    near.handle = must(near.pd.create_address_handle(near.connection.terms().path));
    near.destination = near.handle.to(near.connection.peer_offer().qp, near.connection.peer_offer().qkey);
    deliver(near, far);
}

using Listeners = Connections;

TEST_F(Listeners, MayComeToAPortThatWasReserved) {
    Reservation reservation = must(far.device.reserve({far.address}));
    const Endpoint place = reservation.local();
    EXPECT_TRUE(refused(far.device.reserve(place), std::errc::address_in_use));
    EXPECT_EQ(must(near.device.locate(place)).local.address, near.address);
    EXPECT_TRUE(
        refused(near.device.locate(place, ServiceSpace::connection, {rig().vacant}), std::errc::address_not_available));
    dial(place);
    EXPECT_EQ(await_failure(), std::errc::connection_refused);

    listener = must(far.device.listen_at(reservation));
    EXPECT_TRUE(refused(far.device.listen_at(reservation), std::errc::address_in_use));
    reservation.reset();
    near.open();
    connect(near, far, listener);
    listener.reset();
    EXPECT_TRUE(far.device.reserve(place)) << "connections do not hold the port";
}

TEST_F(Listeners, MayComeLateToAClientThatGivesGrace) {
    const Endpoint place = listener.local();
    listener.reset();
    near.options = {.timeout = patience, .grace = 15ms};
    dial(place);
    EXPECT_EQ(await_failure(), std::errc::connection_refused);

    near.options.grace = patience;
    dial(place);
    settle();
    listener = must(far.device.listen(place));
    far.open();
    far.connection = await_request(listener);
    must(far.connection.accept(far.qp));
    near.await_state(established);
    deliver(near, far);
}

TEST_F(Listeners, HoldTheirPortUntilDestroyed) {
    const Endpoint taken = listener.local();
    EXPECT_TRUE(refused(far.device.listen(taken), std::errc::address_in_use));
    EXPECT_TRUE(refused(far.device.listen({.port = taken.port}), std::errc::address_in_use));
    EXPECT_NE(must(far.device.listen({far.address})).local().port, taken.port);
    listener.reset();
    EXPECT_EQ(must(far.device.listen(taken)).local(), taken);
}

TEST_F(Listeners, NeedAnAddressOfTheDevice) {
    EXPECT_TRUE(refused(far.device.listen({rig().vacant}), std::errc::address_not_available));
}

TEST_F(Listeners, WithNoAddressServeAll) {
    listener = must(far.device.listen({}));
    dial({far.address, listener.local().port});
    EXPECT_EQ(await_request(listener).local().address, far.address);
}

TEST_F(Listeners, ServeMoreClientsThanTheirBacklogInTheEnd) {
    listener = must(far.device.listen({far.address}, {.backlog = 2}));
    std::array clients{End{rig().near}, End{rig().near}, End{rig().near}};
    std::array servers{End{rig().far}, End{rig().far}, End{rig().far}};
    for (std::uint8_t index = 0; End & client : clients) {
        const std::array name{std::byte{index++}};
        client.open();
        client.connection = must(client.device.connect(client.qp, listener.local(), {.private_data = name}));
    }
    settle();
    for (End& server : servers) {
        server.open();
        server.connection = await_request(listener);
        End& client = clients.at(std::to_integer<std::size_t>(server.connection.private_data()[0]));
        must(server.connection.accept(server.qp));
        client.await_state(established);
        deliver(client, server);
    }
}

using HeavyConnections = Connections;

TEST_F(HeavyConnections, AreMadeTenThousandTimesAndLeakNoDescriptor) {
    const auto descriptors = [] { return std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {}); };
    reconnect(1);
    const auto before = descriptors();
    reconnect(10'000);
    EXPECT_EQ(descriptors(), before);
}

TEST_F(HeavyConnections, DisconnectFromADeadPeer) {
    NEEDS(Capability::port_modify);
    join();
    const Outage outage{far.device};
    must(near.qp.post(near.request(IBV_WR_RDMA_READ, 8, far.source.remote())));
    must(near.connection.disconnect());
    near.expect(IBV_WC_WR_FLUSH_ERR);
    settle(2s);
    EXPECT_EQ(near.connection.update(), disconnected);
}

}  // namespace
}  // namespace rpdk::conformance
