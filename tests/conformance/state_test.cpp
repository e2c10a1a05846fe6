// The QP state machine, driven by hand, and the timers and retry counts that are set on the way.

#include <algorithm>
#include <array>
#include <optional>

#include "fixture.hpp"

namespace rpdk::conformance {
namespace {

constexpr std::array every_state{IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS,
                                 IBV_QPS_SQD,   IBV_QPS_SQE,  IBV_QPS_ERR};

// Path migration is optional, and no capability reports it, so its two attributes are left out.
constexpr unsigned every_attribute = ((IBV_QP_DEST_QPN << 1) - 1) & ~(IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE);

struct Transition {
    unsigned required = 0;
    unsigned optional = 0;
};

/// The specification's table of QP state transition properties.
std::optional<Transition> transition(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
    const auto is = [&](ibv_qp_state a, ibv_qp_state b) { return from == a && to == b; };
    const auto reliable = [&](unsigned mask) { return type == IBV_QPT_RC ? mask : 0; };
    const unsigned required = required_attributes(type, to);
    const unsigned admission = type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    const unsigned running = IBV_QP_CUR_STATE | admission | reliable(IBV_QP_MIN_RNR_TIMER);
    const unsigned drained = IBV_QP_PKEY_INDEX | admission | (type == IBV_QPT_UD ? 0 : IBV_QP_AV) |
                             reliable(IBV_QP_PORT | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                      IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);

    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) { return Transition{}; }
    if (is(IBV_QPS_RESET, IBV_QPS_INIT)) { return Transition{required, 0}; }
    if (is(IBV_QPS_INIT, IBV_QPS_INIT)) { return Transition{0, required}; }
    if (is(IBV_QPS_INIT, IBV_QPS_RTR)) { return Transition{required, IBV_QP_PKEY_INDEX | admission}; }
    if (is(IBV_QPS_RTR, IBV_QPS_RTS)) { return Transition{required, running}; }
    if (from >= IBV_QPS_RTS && from != IBV_QPS_ERR && to == IBV_QPS_RTS) { return Transition{0, running}; }
    if (is(IBV_QPS_RTS, IBV_QPS_SQD)) { return Transition{0, IBV_QP_EN_SQD_ASYNC_NOTIFY}; }
    if (is(IBV_QPS_SQD, IBV_QPS_SQD)) { return Transition{0, drained}; }
    return {};
}

class States : public FixtureFor<ibv_qp_type> {
protected:
    void SetUp() override { NEEDS(IBV_TRANSPORT_IB, type); }

    [[nodiscard]] bool reachable(ibv_qp_state state) const {
        if (state == IBV_QPS_SQE) { return type != IBV_QPT_RC; }
        return state != IBV_QPS_SQD || supported(Capability::send_queue_drain);
    }

    /// Gives `end` a new QP in that state.
    void reach(End& end, ibv_qp_state state) {
        End& peer = &end == &near ? far : near;
        if (!peer.qp) { peer.open(type); }
        end.open(type);
        end.aim_at(peer);
        end.bring_up(state);
        if (state == IBV_QPS_SQE) {
            fail_a_send(end);
        } else if (state > IBV_QPS_RTS) {
            end.move_to(state);
        }
    }

    static void fail_a_send(End& end) {
        SendRequest send = end.request(IBV_WR_SEND, 8);
        send.local = end.source.slice(End::memory_size, 8);
        EXPECT_EQ(end.perform(send), IBV_WC_LOC_PROT_ERR);
    }

    void check_transition(ibv_qp_state from, ibv_qp_state to) {
        reach(near, from);
        const auto modify = [&](unsigned mask) {
            near.attributes.qp_state = to;
            near.attributes.cur_qp_state = from;
            return near.qp.modify(near.attributes, IBV_QP_STATE | mask);
        };
        const auto rule = transition(type, from, to);
        if (!rule) {
            EXPECT_TRUE(refused(modify(0)));
            EXPECT_TRUE(refused(modify(required_attributes(type, to))));
            EXPECT_EQ(near.qp.state(), from);
            return;
        }
        for (unsigned bit = IBV_QP_STATE << 1; bit < every_attribute; bit <<= 1) {
            if ((bit & every_attribute & ~rule->optional) == 0) { continue; }
            // Leaves out one that is required, or adds one that is forbidden.
            ASSERT_TRUE(refused(modify(rule->required ^ bit))) << "attribute " << bit;
            ASSERT_EQ(near.qp.state(), from);
        }
        for (const unsigned mask : {rule->required, rule->required | rule->optional}) {
            reach(near, from);
            must(modify(mask));
            EXPECT_EQ(near.qp.state(), to);
            EXPECT_EQ(must(near.qp.query()).qp_state, to);
        }
    }

    const ibv_qp_type type = GetParam();
};

TEST_P(States, ChangeExactlyAsTheTableAllows) {
    for (const ibv_qp_state from : every_state) {
        for (const ibv_qp_state to : every_state) {
            if (!reachable(from) || (to == IBV_QPS_SQD && !reachable(to))) { continue; }
            SCOPED_TRACE(testing::Message{} << "from ibv_qp_state " << from << " to " << to);
            check_transition(from, to);
        }
    }
}

TEST_P(States, BeforeRtsRefuseSendsAndBeforeInitReceives) {
    for (const ibv_qp_state state : {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR}) {
        reach(near, state);
        EXPECT_EQ(near.qp.type(), type);
        EXPECT_EQ(near.qp.post(near.request(IBV_WR_SEND, 8)), PostStatus::wrong_state);
        EXPECT_EQ(near.qp.post_receive({}), state == IBV_QPS_RESET ? PostStatus::wrong_state : PostStatus::ok);
    }
}

TEST_P(States, InitTakesNoMessages) {
    reach(far, IBV_QPS_INIT);
    far.post_receive();
    reach(near, IBV_QPS_RTS);
    must(near.qp.post(near.request(IBV_WR_SEND, 8)));
    EXPECT_TRUE(far.no_completion());
    EXPECT_TRUE(far.sink.untouched());
}

TEST_P(States, RtrTakesMessagesAndAnnouncesTheFirstOfAConnection) {
    far.open(type);
    reach(near, IBV_QPS_RTS);
    far.aim_at(near);
    far.bring_up(IBV_QPS_RTR);
    deliver(near, far);
    if (type != IBV_QPT_UD) { EXPECT_EQ(await_event(IBV_EVENT_COMM_EST, &far).number, far.qp.number()); }
    deliver(near, far);
    EXPECT_TRUE(no_event(IBV_EVENT_COMM_EST, &far));
}

TEST_P(States, ErrorFlushesInOrderAlsoWhatIsPostedLater) {
    wire(type);
    for (std::uint64_t id = 0; id < near.config.receive_depth; ++id) { near.post_receive(id); }
    near.move_to(IBV_QPS_ERR);
    for (std::uint64_t id = 0; id < near.config.receive_depth; ++id) {
        const ibv_wc flushed = near.expect(IBV_WC_WR_FLUSH_ERR);
        EXPECT_EQ(flushed.wr_id, id);
        EXPECT_EQ(flushed.qp_num, near.qp.number());
    }
    near.post_receive(1000);
    EXPECT_EQ(near.expect(IBV_WC_WR_FLUSH_ERR).wr_id, 1000U);
    EXPECT_EQ(near.perform(IBV_WR_SEND, 8), IBV_WC_WR_FLUSH_ERR);
    EXPECT_TRUE(near.no_completion());
    EXPECT_TRUE(no_event(IBV_EVENT_QP_FATAL, &near)) << "the program asked for it";
}

TEST_P(States, ResetDiscardsWorkAndAllowsReuse) {
    wire(type);
    deliver(near, far);
    near.post_receive(1);
    far.move_to(IBV_QPS_ERR);
    for (End* end : {&near, &far}) {
        end->move_to(IBV_QPS_RESET);
        end->attributes.sq_psn = end->attributes.rq_psn = 77;
        end->bring_up();
    }
    near.post_receive(2);
    EXPECT_EQ(far.perform(IBV_WR_SEND, 8), IBV_WC_SUCCESS);
    EXPECT_EQ(near.expect(IBV_WC_SUCCESS).wr_id, 2U);
    deliver(near, far);
}

TEST_P(States, SqdHoldsSendsButTakesMessages) {
    NEEDS(Capability::send_queue_drain);
    wire(type);
    near.move_to(IBV_QPS_SQD);
    far.post_receive();
    must(near.qp.post(near.request(IBV_WR_SEND, 8)));
    EXPECT_TRUE(far.no_completion());
    EXPECT_TRUE(no_event(IBV_EVENT_SQ_DRAINED, &near)) << "it was not asked for";
    deliver(far, near);
    near.move_to(IBV_QPS_RTS);
    near.expect(IBV_WC_SUCCESS);
    far.expect(IBV_WC_SUCCESS);
}

INSTANTIATE_TEST_SUITE_P(, States, testing::Values(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD), by_label);

using UnreliableStates = States;

TEST_P(UnreliableStates, SqeFlushesSendsButTakesMessagesAndRecovers) {
    wire(type);
    fail_a_send(near);
    near.await_state(IBV_QPS_SQE);
    EXPECT_EQ(near.perform(IBV_WR_SEND, 8), IBV_WC_WR_FLUSH_ERR);
    deliver(far, near);
    near.move_to(IBV_QPS_RTS);
    deliver(near, far);
}

TEST_P(UnreliableStates, RtsDropsAMessageThatFindsNoReceive) {
    wire(type);
    EXPECT_EQ(near.perform(IBV_WR_SEND, 200), IBV_WC_SUCCESS);
    EXPECT_TRUE(far.no_completion());
    deliver(near, far);
}

INSTANTIATE_TEST_SUITE_P(, UnreliableStates, testing::Values(IBV_QPT_UC, IBV_QPT_UD), by_label);

class ReliableStates : public Fixture {
    void SetUp() override { NEEDS(IBV_TRANSPORT_IB); }

protected:
    /// Leaves a SEND in flight, which far keeps refusing for want of a receive.
    void stall() {
        must(near.qp.post(near.request(IBV_WR_SEND, 8)));
        ASSERT_TRUE(near.no_completion());
    }

    /// Returns how long the first of two SENDs took to fail.
    Duration time_to_fail(ibv_wc_status status) {
        const Time start = Clock::now();
        must(near.qp.enqueue({.id = 1}));
        must(near.qp.post({.id = 2}));
        EXPECT_EQ(near.expect(status).wr_id, 1U);
        const Duration taken = Clock::now() - start;
        EXPECT_EQ(near.expect(IBV_WC_WR_FLUSH_ERR).wr_id, 2U);
        near.await_state(IBV_QPS_ERR);
        return taken;
    }
};

TEST_F(ReliableStates, AQueryGivesBackWhatWasSet) {
    far.attributes.sq_psn = 0xabcdef;
    near.attributes.path_mtu = IBV_MTU_512;
    near.attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ;
    near.attributes.max_rd_atomic = 2;
    near.attributes.max_dest_rd_atomic = 4;
    near.attributes.retry_cnt = 3;
    near.attributes.rnr_retry = 6;
    wire(IBV_QPT_RC);
    const auto fields = [](const ibv_qp_attr& a) {
        return std::tuple{a.qp_state,        a.path_mtu,  a.rq_psn,        a.sq_psn,        a.dest_qp_num,
                          a.qp_access_flags, a.port_num,  a.min_rnr_timer, a.max_rd_atomic, a.max_dest_rd_atomic,
                          a.timeout,         a.retry_cnt, a.rnr_retry};
    };
    const ibv_qp_attr queried = must(near.qp.query());
    EXPECT_EQ(fields(queried), fields(near.attributes));
    EXPECT_EQ(IpAddress::from_gid(queried.ah_attr.grh.dgid), far.address);
}

TEST_F(ReliableStates, ARefusedChangeChangesNothing) {
    wire(IBV_QPT_RC);
    near.attributes.qp_access_flags = 0;
    near.attributes.min_rnr_timer = 32;
    EXPECT_TRUE(refused(near.qp.modify(near.attributes, IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER)));
    EXPECT_EQ(far.perform(IBV_WR_RDMA_READ, 8, near.source.remote()), IBV_WC_SUCCESS);
    must(near.qp.modify(near.attributes, IBV_QP_ACCESS_FLAGS));
    EXPECT_NE(far.perform(IBV_WR_RDMA_READ, 8, near.source.remote()), IBV_WC_SUCCESS);
}

TEST_F(ReliableStates, RtrRefusesAPathThatThePortCannotTake) {
    far.open();
    near.open();
    near.aim_at(far);
    must(near.qp.initialize());
    const ibv_port_attr port = must(near.device.query_port());
    std::array attempts{near.attributes, near.attributes, near.attributes, near.attributes};
    attempts[0].path_mtu = {};
    attempts[1].path_mtu = static_cast<ibv_mtu>(port.max_mtu + 1);
    attempts[2].ah_attr.port_num = info().attributes.phys_port_cnt + 1;
    attempts[3].ah_attr.grh.sgid_index = std::min(port.gid_tbl_len, 255);
    for (ibv_qp_attr& attempt : attempts) {
        attempt.qp_state = IBV_QPS_RTR;
        EXPECT_TRUE(refused(near.qp.modify(attempt, IBV_QP_STATE | required_attributes(IBV_QPT_RC, IBV_QPS_RTR))));
    }
    near.move_to(IBV_QPS_RTR);
}

TEST_F(ReliableStates, ErrorFlushesSendsInFlightSignalledOrNot) {
    near.config.signal_all = false;
    wire(IBV_QPT_RC);
    stall();
    for (std::uint64_t id = 1; id < 10; ++id) { must(near.qp.post({.id = id})); }
    near.move_to(IBV_QPS_ERR);
    for (std::uint64_t id = 0; id < 10; ++id) { EXPECT_EQ(near.expect(IBV_WC_WR_FLUSH_ERR).wr_id, id); }
}

TEST_F(ReliableStates, SqdIsDrainedWhenTheWorkInFlightIsDone) {
    NEEDS(Capability::send_queue_drain);
    wire(IBV_QPT_RC);
    stall();
    near.attributes.qp_state = IBV_QPS_SQD;
    near.attributes.en_sqd_async_notify = 1;
    must(near.qp.modify(near.attributes, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    EXPECT_TRUE(no_event(IBV_EVENT_SQ_DRAINED, &near));
    EXPECT_TRUE(must(near.qp.query()).sq_draining);

    far.post_receive();
    near.expect(IBV_WC_SUCCESS);
    EXPECT_EQ(await_event(IBV_EVENT_SQ_DRAINED, &near).number, near.qp.number());
    EXPECT_FALSE(must(near.qp.query()).sq_draining);
}

TEST_F(ReliableStates, SevenRnrRetriesAreEndlessAndDeliverOnce) {
    near.attributes.retry_cnt = 0;
    wire(IBV_QPT_RC);
    stall();
    far.post_receive(1);
    far.post_receive(2);
    near.expect(IBV_WC_SUCCESS);
    EXPECT_EQ(far.expect(IBV_WC_SUCCESS).wr_id, 1U);
    EXPECT_TRUE(far.no_completion());
}

TEST_F(ReliableStates, RnrRetriesRunOutNoSoonerThanTheRespondersTimerSays) {
    near.attributes.rnr_retry = 3;
    far.attributes.min_rnr_timer = 18;
    wire(IBV_QPT_RC);
    EXPECT_GE(time_to_fail(IBV_WC_RNR_RETRY_EXC_ERR), 3 * 5120us);
    EXPECT_EQ(far.qp.state(), IBV_QPS_RTS);
}

TEST_F(ReliableStates, RetriesRunOutNoSoonerThanTheTimeoutSays) {
    near.attributes.retry_cnt = 3;
    near.attributes.timeout = 10;
    wire(IBV_QPT_RC);
    far.qp.reset();
    EXPECT_GE(time_to_fail(IBV_WC_RETRY_EXC_ERR), 4 * (4096ns * 1024));
}

TEST_F(ReliableStates, ATimeoutOfZeroNeverExpires) {
    near.attributes.retry_cnt = 0;
    near.attributes.timeout = 0;
    wire(IBV_QPT_RC);
    far.qp.reset();
    stall();
}

TEST_F(ReliableStates, ARequestIsSentAgainUntilThePeerIsReady) {
    near.attributes.timeout = 15;
    wire(IBV_QPT_RC);
    far.move_to(IBV_QPS_RESET);
    stall();
    far.bring_up();
    far.post_receive();
    near.expect(IBV_WC_SUCCESS);
    far.expect(IBV_WC_SUCCESS);
    EXPECT_TRUE(far.sink.holds_only(near.sent(8)));
}

TEST_F(ReliableStates, AReadNeedsDepthAtBothEnds) {
    far.attributes.max_rd_atomic = far.attributes.max_dest_rd_atomic = 0;
    wire(IBV_QPT_RC);
    EXPECT_EQ(far.qp.post(far.request(IBV_WR_RDMA_READ, 8, near.source.remote())), PostStatus::no_read_depth);
    EXPECT_EQ(near.perform(IBV_WR_RDMA_READ, 8, far.source.remote()), IBV_WC_REM_INV_REQ_ERR);
}

}  // namespace
}  // namespace rpdk::conformance
