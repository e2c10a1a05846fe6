#include "ib/connection_manager.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <random>

#include "captures.hpp"
#include "ib/cm_offers.hpp"
#include "ib/roce.hpp"
#include "support/must.hpp"

namespace rpdk::ib::cm {
namespace {

using namespace std::chrono_literals;
using State = Session::State;

/// A manager whose messages wait in a list, and which owns every session that it is offered.
struct Side final : ConnectionManager::Observer {
    explicit Side(std::uint8_t host, ibv_mtu mtu = IBV_MTU_4096)
        : address{IpAddress::v4({192, 0, 2, host})},
          gid{address.gid(), 0, 1, IBV_GID_TYPE_ROCE_V2, 0},
          manager{*this, counters, {host, mtu, {&gid, 1}}} {}
    virtual ~Side() = default;

    void send(const Mad& mad) override { sent.push_back(mad); }
    ConnectionManager::Admission admit(Session& session) override {
        session.owner = this;
        requests.push_back(&session);
        return ConnectionManager::Admission::admitted;
    }
    void changed(Session& /*session*/) override {}
    void relocate(Session& /*session*/) override {}

    std::uint16_t lid = 0;  ///< If it has one, its messages arrive without a GRH.
    IpAddress address;
    ibv_gid_entry gid;
    Counters counters;
    ConnectionManager manager;
    std::deque<Mad> sent;
    std::vector<Session*> requests;
};

class Connections : public testing::Test {
protected:
    Session& connect(Duration timeout = 5s) {
        Session draft;
        draft.space = space;
        draft.patient = patient;
        draft.local = {client.address, 50000};
        draft.peer = {server.address, 7471};
        draft.terms = {global_path(client.gid, server.address), IBV_MTU_4096, 7, 14};
        draft.terms.path.dlid = server.lid;
        draft.ours = {.qp = 11, .psn = 111};
        draft.owner = &client;
        return *must(client.manager.connect(draft, {}, timeout, now));
    }

    void carry(Side& from, Side& to) {
        for (Mad mad : std::exchange(from.sent, {})) {
            mad.path = from.lid == 0 ? global_path(to.gid, from.address) : ibv_ah_attr{};
            mad.path.dlid = from.lid;
            for (int copy = 0; copy < copies(); ++copy) { to.manager.receive(mad, now); }
        }
    }

    /// A millisecond, in which both programs answer what they are asked.
    void step(Session& active) {
        now += 1ms;
        carry(client, server);
        carry(server, client);
        if (!server.requests.empty() && server.requests.back()->state == State::request_received) {
            server.requests.back()->ours = {.qp = 22, .qkey = 33, .psn = 222};
            server.manager.accept(*server.requests.back(), {}, 5s, now);
        }
        if (active.state == State::reply_received) { client.manager.confirm(active); }
        client.manager.poll(now);
        server.manager.poll(now);
    }

    /// Returns how long it took for both ends.
    Duration reach(Session& active, State state) {
        const Time start = now;
        while (active.state != state || server.requests.empty() || server.requests.back()->state != state) {
            if (now - start > 10s) { Caller{}.give_up("the state was never reached"); }
            step(active);
        }
        return now - start;
    }

    ServiceSpace space = ServiceSpace::connection;
    bool patient = false;
    Time now{1s};
    Side client{1};
    Side server{2, IBV_MTU_1024};
    std::function<int()> copies = [] { return 1; };
};

TEST_F(Connections, OpenAndCloseOnceEachWhenMessagesAreLostOrDoubled) {
    std::mt19937 random{1};
    copies = [&] { return random() % 5 == 0 ? 0 : 1 + static_cast<int>(random() % 4 == 0); };
    for (std::size_t round = 1; round <= 200; ++round) {
        Session& active = connect();
        step(active);
        while (server.requests.size() < round) { step(active); }
        reach(active, State::established);
        EXPECT_EQ(active.theirs.qp, 22U);
        EXPECT_EQ(server.requests.back()->theirs.psn, 111U);
        Side& closer = round % 2 == 0 ? client : server;
        closer.manager.close(round % 2 == 0 ? active : *server.requests.back(), {}, now);
        reach(active, State::closed);
        ASSERT_EQ(server.requests.size(), round);
    }
    EXPECT_GT(client.counters[Counter::retry_connection_message], 0U);
}

TEST_F(Connections, SettleOnTheSmallerMtu) {
    Session& active = connect();
    reach(active, State::established);
    EXPECT_EQ(active.terms.mtu, IBV_MTU_1024);
    EXPECT_EQ(server.requests.back()->terms.mtu, IBV_MTU_1024);
}

TEST_F(Connections, ASilentPeerTimesOutWhenItShould) {
    copies = [] { return 0; };
    const Time start = now;
    Session& active = connect(700ms);
    while (active.state != State::closed) { step(active); }
    EXPECT_EQ(now - start, 700ms);
    EXPECT_EQ(active.error.code, std::errc::timed_out);
}

TEST_F(Connections, AReplyWaitsLongerForAPeerThatSaysItIsSlow) {
    Session& active = connect();
    while (server.requests.empty()) { step(active); }
    for (const Time until = now + 20s; now < until; now += 100ms) {
        carry(server, client);
        carry(client, server);
        server.manager.poll(now);
    }
    EXPECT_EQ(server.requests.back()->state, State::reply_sent);
    EXPECT_LT(reach(active, State::established), 1s);
}

TEST_F(Connections, AClientThatMissedBothReplyAndDisconnectIsToldSoon) {
    Session& active = connect();
    while (server.requests.empty()) { step(active); }
    server.manager.close(*server.requests.back(), {}, now);
    server.sent.clear();
    const Time start = now;
    while (active.state != State::closed) { step(active); }
    EXPECT_LT(now - start, 100ms);
    EXPECT_EQ(active.error.code, std::errc::connection_refused);
}

TEST_F(Connections, BothEndsMayDisconnectAtOnce) {
    Session& active = connect();
    reach(active, State::established);
    client.manager.close(active, {}, now);
    server.manager.close(*server.requests.back(), {}, now);
    EXPECT_LE(reach(active, State::closed), 2ms);
}

TEST_F(Connections, ADisconnectWithTheWrongSenderIdOrQpIsIgnored) {
    Session& active = connect();
    reach(active, State::established);
    client.manager.close(active, {}, now);
    const auto genuine = decode<DisconnectRequest>(client.sent.back());
    const auto offer = [&](const IpAddress& sender, const DisconnectRequest& request) {
        server.manager.receive(encode(global_path(server.gid, sender), 1, request), now);
        return server.requests.back()->state;
    };
    EXPECT_EQ(offer(IpAddress::v4({192, 0, 2, 9}), genuine), State::established);
    EXPECT_EQ(offer(client.address, {{genuine.ids.local + 1, genuine.ids.remote}, genuine.remote_qp}),
              State::established);
    EXPECT_EQ(offer(client.address, {genuine.ids, number(23)}), State::established);
    EXPECT_EQ(server.counters[Counter::rx_drop_mad], 3U);
    EXPECT_EQ(offer(client.address, genuine), State::closed);
}

TEST_F(Connections, ALateRequestStartsNothingAndTheSessionIsThenForgotten) {
    Session& active = connect();
    Mad request;
    while (server.requests.empty()) {
        request = client.sent.back();
        step(active);
    }
    reach(active, State::established);
    client.manager.close(active, {}, now);
    reach(active, State::closed);
    server.manager.release(*server.requests.back(), now);

    request.path = global_path(server.gid, client.address);
    server.manager.receive(request, now);
    EXPECT_EQ(server.requests.size(), 1U);
    EXPECT_EQ(server.manager.poll(now + 10s), never);
}

TEST_F(Connections, OnlyAPatientRequestWaitsForASlowServer) {
    Session& hasty = connect(1s);
    patient = true;
    Session& waiting = connect(1s);
    for (const Time until = now + 20s; now < until; now += 100ms) {
        carry(client, server);
        carry(server, client);
        client.manager.poll(now);
    }
    EXPECT_EQ(hasty.error.code, std::errc::timed_out);
    EXPECT_EQ(waiting.state, State::request_sent);
}

TEST_F(Connections, KnowAPeerByItsLidAloneAndEndWhenItHasGone) {
    client.lid = 5;
    server.lid = 6;
    Session& joined = connect();
    EXPECT_EQ(decode<Request>(client.sent.back()).primary.remote_lid, 6);
    reach(joined, State::established);
    Session& asking = connect();

    client.manager.peer_gone(7, now);
    EXPECT_EQ(joined.state, State::established);
    client.manager.peer_gone(6, now);
    EXPECT_TRUE(joined.state == State::closed && joined.was_established);
    EXPECT_TRUE(asking.state == State::closed && asking.error.code == std::errc::connection_reset);
}

TEST_F(Connections, LeaveTimeWaitEarlyWhenTooManyAreInIt) {
    Request request = write_request(connect(), {1, IBV_MTU_4096, {&client.gid, 1}}, {});
    request.mtu_and_rnr = Request::mtu(IBV_MTU_256);
    std::vector<Mad> requests;
    for (std::size_t round = 0; round <= ConnectionManager::max_lingering; ++round) {
        request.ids.local = request.ids.local + 1;
        requests.push_back(encode(global_path(server.gid, client.address), 1, request));
        server.manager.receive(requests.back(), now);
        server.manager.release(*server.requests.back(), now);
    }
    server.manager.poll(now);
    server.manager.receive(requests[1], now);
    EXPECT_EQ(server.requests.size(), requests.size());
    server.manager.receive(requests[0], now);
    EXPECT_EQ(server.requests.size(), requests.size() + 1);
}

TEST_F(Connections, LookUpOnceEachWhenMessagesAreLostOrDoubled) {
    std::mt19937 random{2};
    copies = [&] { return static_cast<int>(random() % 3); };
    space = ServiceSpace::datagram;
    for (std::size_t round = 1; round <= 100; ++round) {
        Session& active = connect();
        while (server.requests.size() < round) { step(active); }
        server.manager.close(*server.requests.back(), {}, now);  // The answer must outlast the program's interest.
        while (active.state == State::request_sent) { step(active); }
        ASSERT_EQ(active.state, State::established);
        EXPECT_TRUE(active.theirs.qp == 22 && active.theirs.qkey == 33);
        ASSERT_EQ(server.requests.size(), round);
    }
    EXPECT_GT(server.counters[Counter::rx_duplicates], 0U);
}

Packet packet_in(const std::vector<std::byte>& bytes) {
    return Packet::parse(RoceFrame::parse(net::Frame::parse(bytes).value()).value().transport).value();
}

Mad mad_in(const std::vector<std::byte>& bytes) {
    return {.bytes = load<decltype(Mad::bytes)>(packet_in(bytes).payload().data())};
}

TEST(LinuxMessages, MeanWhatWiresharkAndTheTrafficAfterThemSay) {
    const auto frames = read_capture("rxe-cm-rping.pcap");
    Session passive;
    ASSERT_EQ(read_request(decode<Request>(mad_in(frames[0])), {}, {1, IBV_MTU_4096, {}}, passive), Reason::none);
    EXPECT_EQ(passive.local.str(), "192.0.2.1:7174");
    EXPECT_EQ(passive.peer.str(), "192.0.2.2:57230");
    EXPECT_EQ(passive.theirs.qp, 0x17U);
    EXPECT_EQ(passive.theirs.responder_resources, 1);
    EXPECT_EQ(passive.terms.mtu, IBV_MTU_1024);
    EXPECT_EQ(passive.terms.ack_timeout, 0x13);
    EXPECT_EQ(passive.terms.path.grh.flow_label, (57230U * 31 + 7174) & 0xfffff);  // Linux hashes the two ports.

    Session active;
    read_reply(decode<Reply>(mad_in(frames[1])), active);
    EXPECT_EQ(active.theirs.rnr_retry_count, 7);

    // Each end starts to send at the PSN that the other announced.
    EXPECT_EQ(packet_in(frames[3]).sequence() & 0xffffff, active.theirs.psn);
    EXPECT_EQ(packet_in(frames[5]).sequence() & 0xffffff, passive.theirs.psn);
}

TEST(LinuxMessages, OurRequestDiffersFromLinuxsOnlyInItsTimeouts) {
    auto theirs = decode<Request>(mad_in(read_capture("rxe-cm-rping.pcap").front()));
    const Side client{2};
    Session passive;
    const ibv_ah_attr path = global_path(client.gid, IpAddress::v4({192, 0, 2, 1}));
    ASSERT_EQ(read_request(theirs, path, {1, IBV_MTU_4096, {}}, passive), Reason::none);

    Session active;
    active.local = passive.peer;
    active.peer = passive.local;
    active.terms = passive.terms;
    active.ours = passive.theirs;
    Request ours =
        write_request(active, {std::bit_cast<std::uint64_t>(theirs.guid), IBV_MTU_4096, {&client.gid, 1}}, {});
    ours.ids = theirs.ids;
    for (Request* request : {&ours, &theirs}) {
        request->timeout_and_service = request->timeout_and_service & ~Request::response_timeout(31);
        request->psn_and_retries = request->psn_and_retries & ~Request::response_timeout(31);
    }
    using Octets = std::array<std::uint8_t, sizeof ours>;
    EXPECT_EQ(std::bit_cast<Octets>(ours), std::bit_cast<Octets>(theirs));
}

}  // namespace
}  // namespace rpdk::ib::cm
