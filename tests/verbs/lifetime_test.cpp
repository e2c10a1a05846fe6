// Ending things, in the right order and in the wrong one.

#include "connections.hpp"

namespace rpdk::verbs_test {
namespace {

using InUse = Joined;

TEST_F(InUse, AnObjectIsNotDestroyedAndGoesOnWorking) {
    EXPECT_EQ(ibv_destroy_cq(far.cq), EBUSY);
    EXPECT_EQ(ibv_destroy_comp_channel(far.channel), EBUSY);
    EXPECT_EQ(ibv_dealloc_pd(far.pd), EBUSY);
    deliver(near, far);
}

TEST_F(InUse, ADomainIsHeldByEachKindOfObject) {
    const Owned pd{ibv_alloc_pd(context)};
    const auto held_by = [&](const auto& /*object*/) { return ibv_dealloc_pd(pd) == EBUSY; };
    ibv_ah_attr path = path_to(context);
    ibv_qp_init_attr_ex attributes = near.qp_attributes();
    attributes.pd = pd;
    ASSERT_TRUE(held_by(Owned{ibv_reg_mr(pd, near.memory.data(), 1, 0)}));
    ASSERT_TRUE(held_by(Owned{ibv_alloc_mw(pd, IBV_MW_TYPE_1)}));
    ASSERT_TRUE(held_by(Owned{ibv_create_ah(pd, &path)}));
    ASSERT_TRUE(held_by(Owned{ibv_create_qp_ex(context, &attributes)}));
    ASSERT_TRUE(held_by(create_srq(pd, 1)));
}

TEST_F(InUse, ReregistrationMovesTheHoldToTheNewDomain) {
    Owned old_pd{ibv_alloc_pd(context)};
    const Owned new_pd{ibv_alloc_pd(context)};
    const Owned mr{ibv_reg_mr(old_pd, near.memory.data(), 1, 0)};
    ok(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, new_pd, nullptr, 0, 0));
    old_pd.reset();
    ASSERT_EQ(ibv_dealloc_pd(new_pd), EBUSY);
}

using Flushing = Joined;

TEST_F(Flushing, ReturnsExactlyTheReceivesAlsoThosePostedLater) {
    for (std::uint64_t id = 0; id < End::depth; ++id) { far.post_receive(id); }
    far.move_to(IBV_QPS_ERR);
    for (std::uint64_t id = 0; id < End::depth; ++id) { ASSERT_EQ(far.completion(IBV_WC_WR_FLUSH_ERR).wr_id, id); }
    EXPECT_TRUE(far.no_completion());
    far.post_receive(1000);
    EXPECT_EQ(far.completion(IBV_WC_WR_FLUSH_ERR).wr_id, 1000U);
    far.post(IBV_WR_SEND, far.store("late"), {}, 1001);
    EXPECT_EQ(far.completion(IBV_WC_WR_FLUSH_ERR).wr_id, 1001U);
}

TEST_F(Flushing, WithAnSrqGivesOneLastEventAndLeavesItsReceives) {
    const Owned srq = create_srq(far.pd, End::depth);
    const auto rejoin = [&] {
        ibv_qp_init_attr_ex attributes = far.qp_attributes();
        attributes.srq = srq;
        far.open(attributes);
        near.move_to(IBV_QPS_RESET);
        join(near, far);
    };
    rejoin();
    for (std::uint64_t id = 0; id < End::depth; ++id) { far.post_receive(id); }
    far.move_to(IBV_QPS_ERR);
    ASSERT_TRUE(readable(context->async_fd));
    ibv_async_event event{};
    ok(ibv_get_async_event(context, &event));
    EXPECT_EQ(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
    EXPECT_EQ(event.element.qp, far.qp);
    ibv_ack_async_event(&event);
    EXPECT_FALSE(readable(context->async_fd, a_while));
    EXPECT_TRUE(far.no_completion());
    ASSERT_EQ(ibv_destroy_srq(srq), EBUSY);

    rejoin();
    for (std::uint64_t id = 0; id < End::depth; ++id) {
        near.perform(IBV_WR_SEND, near.store("kept"));
        EXPECT_EQ(far.completion().wr_id, id);
    }
    far.own_qp.reset();
}

using Sloppy = Joined;

TEST_F(Sloppy, ProgramsAcknowledgeCompletionsInsteadOfEvents) {
    ok(ibv_req_notify_cq(far.cq, 0));
    deliver(near, far);
    ibv_cq* cq = nullptr;
    void* cq_context = nullptr;
    ok(ibv_get_cq_event(far.channel, &cq, &cq_context));
    ibv_ack_cq_events(cq, 5);
    far.own_qp.reset();
    EXPECT_EQ(ibv_destroy_cq(far.cq.release()), 0);
}

TEST_F(Sloppy, ProgramsAskForTooManyRetries) {
    const Server server;
    const Channel channel;
    const Socket socket{channel.route_to(server.port())};
    rdma_conn_param parameters = terms();
    parameters.retry_count = parameters.rnr_retry_count = 10;
    socket.connect(parameters);
    channel.expect(RDMA_CM_EVENT_ESTABLISHED);
    EXPECT_EQ(socket.query().retry_cnt, 7);
}

TEST_F(Sloppy, ProgramsAskForNoReceiveQueueAndSetOptionalAccessBits) {
    ibv_qp_init_attr_ex attributes = near.qp_attributes();
    attributes.cap.max_recv_wr = attributes.cap.max_recv_sge = 0;
    near.open(attributes);
    far.move_to(IBV_QPS_RESET);
    far.mr = Owned{ibv_reg_mr(far.pd, far.memory.data(), far.memory.size(), full_access | IBV_ACCESS_RELAXED_ORDERING)};
    join(near, far);
    deliver(near, far);
}

TEST_F(Sloppy, ProgramsCloseAContextThatStillHasObjects) {
    const auto role = [] {
        static auto* const abandoned = new Pair;
        abandoned->far.post_receive();
        abandoned->context.reset();
        Pair pair;
        deliver(pair.near, pair.far);
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST_F(Sloppy, ProgramsExitWithWorkInFlight) {
    const auto role = [] {
        static auto* const abandoned = new Pair;
        abandoned->near.post(IBV_WR_SEND, abandoned->near.store("never received"));
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST(Contexts, DoNotShareQueuesOrChannels) {
    const Owned one{open_device()};
    const Owned another{open_device()};
    const Queues ours{one};
    const Queues theirs{another};
    ibv_qp_init_attr_ex attributes = ours.qp_attributes();
    attributes.recv_cq = theirs.cq;
    EXPECT_EQ(error_of(ibv_create_qp_ex(one, &attributes)), EINVAL);
    EXPECT_EQ(error_of(ibv_create_cq(one, 1, nullptr, theirs.channel, 0)), EINVAL);
}

TEST(Contexts, AreIndependentAndLeaveNothingBehind) {
    const auto role = [] {
        const auto use_two = [] {
            Pair pair;
            {
                const Owned second{open_device()};
                End a{pair.context};
                End b{second};
                join(a, b);
                deliver(a, b);
            }
            deliver(pair.near, pair.far);
        };
        use_two();
        const Census census = Census::take();
        const std::size_t threads = entries_of("/proc/self/task").size();
        for (int round = 0; round < 3; ++round) { use_two(); }
        EXPECT_EQ(Census::take(), census);
        await([&] { return entries_of("/proc/self/task").size() <= threads; });
    };
    EXPECT_TRUE(Child{role}.passes());
}

}  // namespace
}  // namespace rpdk::verbs_test
