// Completion queues, the depth of work queues, and shared receive queues.

#include <array>

#include "fixture.hpp"

namespace rpdk::conformance {
namespace {

class Queues : public Fixture {
protected:
    /// Posts WRITEs with the ids from `first` up to `last`, which is left out. Each copies the byte at its id.
    void post_writes(std::uint64_t first, std::uint64_t last) {
        for (std::uint64_t id = first; id < last; ++id) {
            must(near.qp.enqueue({.id = id,
                                  .opcode = IBV_WR_RDMA_WRITE,
                                  .local = near.source.slice(id, 1),
                                  .remote = far.sink.remote(id)}));
        }
        near.qp.submit();
    }

    /// Leaves their completions waiting in the CQ.
    void finish_writes(std::uint64_t first, std::uint64_t last) {
        post_writes(first, last);
        await([&] { return far.sink.bytes()[last - 1] != blank; });
        settle();
    }

    void expect_writes(std::uint64_t first, std::uint64_t last) {
        for (std::uint64_t id = first; id < last; ++id) { EXPECT_EQ(near.expect(IBV_WC_SUCCESS).wr_id, id); }
    }

    void join_with_a_small_cq() {
        near.cq = must(near.worker.create_cq(16, &near));
        ASSERT_GE(near.cq.depth(), 16U);
        near.config.send_depth = 4 * near.cq.depth();
        join();
    }
};

using CompletionQueues = Queues;
using WorkQueues = Queues;

TEST_F(CompletionQueues, GiveNoMoreThanIsAskedFor) {
    join();
    finish_writes(0, 5);
    std::array<ibv_wc, 3> entries{};
    EXPECT_TRUE(near.cq.poll({}).empty());
    ASSERT_EQ(near.cq.poll(entries).size(), 3U);
    EXPECT_EQ(entries.back().wr_id, 2U);
    expect_writes(3, 5);
    EXPECT_TRUE(near.no_completion());
}

TEST_F(CompletionQueues, KeepSendsAndReceivesApart) {
    End receiver{rig().near};
    near.config.receive_cq = &receiver.cq;
    join();
    near.post_receive(9);
    EXPECT_EQ(far.perform(IBV_WR_SEND, 8), IBV_WC_SUCCESS);
    post_writes(0, 1);
    expect_writes(0, 1);
    EXPECT_EQ(receiver.expect(IBV_WC_SUCCESS).wr_id, 9U);
}

TEST_F(CompletionQueues, KeepTheCompletionsOfADestroyedQp) {
    join();
    finish_writes(0, 3);
    near.connection.reset();
    near.qp.reset();
    expect_writes(0, 3);
}

TEST_F(CompletionQueues, GiveOneEventForEachArming) {
    join();
    deliver(near, far);
    EXPECT_TRUE(no_event(event_completion, &far));
    for (int round = 0; round < 2; ++round) {
        must(far.cq.arm());
        EXPECT_TRUE(no_event(event_completion, &far));
        deliver(near, far);
        await_event(event_completion, &far);
        deliver(near, far);
        EXPECT_TRUE(no_event(event_completion, &far));
    }
}

TEST_F(CompletionQueues, ArmedForSolicitedWorkWaitForItOrForAnError) {
    join();
    must(far.cq.arm(true));
    deliver(near, far);
    deliver(far, near);
    EXPECT_TRUE(no_event(event_completion, &far));

    far.post_receive();
    must(near.qp.post({.flags = IBV_SEND_SOLICITED, .local = near.source.slice(0, 9000)}));
    await_event(event_completion, &far);
    far.expect(IBV_WC_SUCCESS);

    must(far.cq.arm(true));
    far.post_receive();
    far.move_to(IBV_QPS_ERR);
    await_event(event_completion, &far);
}

TEST_F(CompletionQueues, HoldTheirDepthAndOverflowAtOneMore) {
    join_with_a_small_cq();
    const std::uint32_t depth = near.cq.depth();
    finish_writes(0, depth);
    EXPECT_TRUE(no_event(IBV_EVENT_CQ_ERR, &near));
    expect_writes(0, depth);

    post_writes(0, depth + 1);
    await_event(IBV_EVENT_CQ_ERR, &near);
    EXPECT_EQ(await_event(IBV_EVENT_QP_FATAL, &near).number, near.qp.number());
    near.await_state(IBV_QPS_ERR);
}

TEST_F(CompletionQueues, KeepTheirEntriesThroughAResize) {
    NEEDS(Capability::cq_resize);
    join_with_a_small_cq();
    const std::uint32_t depth = near.cq.depth();
    post_writes(0, 5);
    expect_writes(0, 5);  // So that the entries to be kept wrap around the ring's end.
    finish_writes(0, depth);
    EXPECT_TRUE(refused(near.cq.resize(depth - 1)));

    must(near.cq.resize(3 * depth));
    EXPECT_GE(near.cq.depth(), 3 * depth);
    finish_writes(depth, 3 * depth);
    expect_writes(0, 3 * depth - 2);

    must(near.cq.resize(2));
    expect_writes(3 * depth - 2, 3 * depth);
    EXPECT_TRUE(no_event(IBV_EVENT_CQ_ERR, &near));
}

TEST_F(WorkQueues, AreAtLeastAsLargeAsAskedFor) {
    near.config.send_depth = 33;
    near.config.receive_depth = 65;
    near.config.max_send_sge = 3;
    near.config.max_receive_sge = 2;
    near.config.max_inline = info().max_inline / 3;
    near.open();
    const ibv_qp_cap sizes = must(near.qp.query()).cap;
    EXPECT_GE(sizes.max_send_wr, 33U);
    EXPECT_GE(sizes.max_recv_wr, 65U);
    EXPECT_GE(sizes.max_send_sge, 3U);
    EXPECT_GE(sizes.max_recv_sge, 2U);
    EXPECT_GE(sizes.max_inline_data, near.config.max_inline);
}

TEST_F(WorkQueues, NeedACompletionQueue) { EXPECT_TRUE(refused(near.pd.create_qp({}))); }

TEST_F(WorkQueues, HoldExactlyTheirDepth) {
    join();
    const ibv_qp_cap sizes = must(near.qp.query()).cap;
    for (std::uint32_t count = 0; count < sizes.max_recv_wr; ++count) { near.post_receive(); }
    EXPECT_EQ(near.qp.post_receive({}), PostStatus::queue_full);

    for (int round = 0; round < 3; ++round) {
        post_writes(0, sizes.max_send_wr);
        EXPECT_EQ(near.qp.post({}), PostStatus::queue_full);
        expect_writes(0, sizes.max_send_wr);
    }
}

TEST_F(WorkQueues, FreeUnsignalledWorkWithTheNextSignalledRequest) {
    near.config.signal_all = false;
    join();
    const std::uint32_t depth = must(near.qp.query()).cap.max_send_wr;
    for (int round = 0; round < 3; ++round) {
        post_writes(1, depth);
        must(near.qp.post({.id = depth, .opcode = IBV_WR_RDMA_WRITE, .flags = IBV_SEND_SIGNALED}));
        EXPECT_EQ(near.expect(IBV_WC_SUCCESS).wr_id, depth);
    }
    EXPECT_TRUE(near.no_completion());
    EXPECT_TRUE(far.sink.holds_only(near.source.bytes(1, depth - 1), 1));
}

TEST_F(WorkQueues, ReportTheFailureOfUnsignalledWork) {
    near.config.signal_all = false;
    join();
    post_writes(0, 2);
    must(near.qp.post({.id = 2, .local = near.source.slice(End::memory_size, 1)}));
    EXPECT_EQ(near.expect(IBV_WC_LOC_PROT_ERR).wr_id, 2U);
}

class SharedQueues : public Fixture {
protected:
    void SetUp() override {
        NEEDS(Capability::srq);
        srq = must(far.pd.create_srq(far.worker, {.depth = 16, .context = &srq}));
        far.config.srq = &srq;
        join();
    }

    /// Receive `id` takes the eight bytes at 8 × id.
    void offer(std::uint64_t first, std::uint64_t last) {
        for (std::uint64_t id = first; id < last; ++id) {
            must(srq.enqueue_receive({.id = id, .local = far.sink.slice(8 * id, 8)}));
        }
        srq.submit_receives();
    }

    /// Returns the completion of the receive that one message took.
    ibv_wc consume(End& sender) {
        EXPECT_EQ(sender.perform(IBV_WR_SEND, 8), IBV_WC_SUCCESS);
        const ibv_wc received = far.expect(IBV_WC_SUCCESS);
        EXPECT_TRUE(same(far.sink.bytes(8 * received.wr_id, 8), sender.sent(8)));
        return received;
    }

    /// Connects `client` to a second QP on far's queues.
    void connect_sibling(End& client, End& server) {
        server.qp = must(far.pd.create_qp({.send_cq = &far.cq, .srq = &srq}));
        connect(client, server);
    }

    SharedReceiveQueue srq;
};

TEST_F(SharedQueues, ServeSeveralQps) {
    End client{rig().near};
    End server{rig().far};
    connect_sibling(client, server);
    offer(0, 4);
    for (int round = 0; round < 2; ++round) {
        EXPECT_EQ(consume(near).qp_num, far.qp.number());
        EXPECT_EQ(consume(client).qp_num, server.qp.number());
    }
    EXPECT_EQ(far.qp.post_receive({}), PostStatus::has_shared_queue);
}

TEST_F(SharedQueues, KeepInterleavedMessagesApart) {
    End client{rig().near};
    End server{rig().far};
    connect_sibling(client, server);
    constexpr std::uint32_t size = 1 << 20;
    std::array sinks{Memory{far.pd, size}, Memory{far.pd, size}};
    std::array sources{Memory{near.pd, size}, Memory{client.pd, size}};
    for (const unsigned id : {0, 1}) {
        sources[id].store(pattern(size));
        must(srq.post_receive({.id = id, .local = sinks[id].whole()}));
    }
    must(near.qp.post({.local = sources[0].whole()}));
    must(client.qp.post({.local = sources[1].whole()}));
    for (int count = 0; count < 2; ++count) {
        const ibv_wc received = far.expect(IBV_WC_SUCCESS);
        EXPECT_TRUE(sinks.at(received.wr_id).holds_only(sources[received.qp_num == far.qp.number() ? 0 : 1].bytes()));
    }
}

TEST_F(SharedQueues, CheckKeysInTheirOwnDomain) {
    End server{rig().far};
    server.qp = must(server.pd.create_qp({.send_cq = &far.cq, .srq = &srq}));
    near.open();
    connect(near, server);
    offer(0, 1);
    EXPECT_EQ(consume(near).qp_num, server.qp.number());
}

TEST_F(SharedQueues, HoldExactlyTheirDepth) {
    const ibv_srq_attr sizes = must(srq.query());
    ASSERT_GE(sizes.max_wr, 16U);
    const std::vector<ibv_sge> entries(sizes.max_sge + 1);
    EXPECT_EQ(srq.post_receive({.local = std::span{entries}}), PostStatus::too_many_entries);
    offer(0, sizes.max_wr);
    EXPECT_EQ(srq.post_receive({}), PostStatus::queue_full);
    consume(near);
    offer(0, 1);
}

TEST_F(SharedQueues, KeepTheirReceivesThroughAResize) {
    NEEDS(Capability::srq_resize);
    const std::uint32_t depth = must(srq.query()).max_wr;
    offer(0, 5);
    for (int count = 0; count < 5; ++count) { consume(near); }
    offer(0, depth);
    EXPECT_TRUE(refused(srq.resize(depth - 1)));
    must(srq.resize(3 * depth));
    EXPECT_GE(must(srq.query()).max_wr, 3 * depth);
    offer(depth, 3 * depth);
    for (std::uint64_t id = 0; id < 3 * depth; ++id) { EXPECT_EQ(consume(near).wr_id, id); }
}

TEST_F(SharedQueues, ReportOnceThatTheyFellBelowTheirLimit) {
    NEEDS(Capability::srq_limit);
    offer(0, 5);
    must(srq.set_limit(4));
    EXPECT_EQ(must(srq.query()).srq_limit, 4U);
    consume(near);
    EXPECT_TRUE(no_event(IBV_EVENT_SRQ_LIMIT_REACHED, &srq));
    consume(near);
    await_event(IBV_EVENT_SRQ_LIMIT_REACHED, &srq);
    EXPECT_EQ(must(srq.query()).srq_limit, 0U);
    consume(near);

    must(srq.set_limit(2));
    must(srq.set_limit(0));
    consume(near);
    EXPECT_TRUE(no_event(IBV_EVENT_SRQ_LIMIT_REACHED, &srq));
}

TEST_F(SharedQueues, KeepTheirReceivesWhenAQpFails) {
    offer(0, 4);
    far.move_to(IBV_QPS_ERR);
    EXPECT_EQ(await_event(IBV_EVENT_QP_LAST_WQE_REACHED, &far).number, far.qp.number());
    EXPECT_TRUE(no_event(IBV_EVENT_QP_LAST_WQE_REACHED, &far));
    EXPECT_TRUE(far.no_completion());
    join();
    for (std::uint64_t id = 0; id < 4; ++id) { EXPECT_EQ(consume(near).wr_id, id); }
}

TEST_F(SharedQueues, ServeDatagrams) {
    NEEDS(Capability::ud);
    join(IBV_QPT_UD);
    must(srq.post_receive({.local = far.sink.whole()}));
    EXPECT_EQ(near.perform(IBV_WR_SEND, 100), IBV_WC_SUCCESS);
    EXPECT_EQ(far.expect(IBV_WC_SUCCESS).qp_num, far.qp.number());
    EXPECT_TRUE(same(far.sink.bytes(grh_bytes, 100), near.sent(100)));
}

}  // namespace
}  // namespace rpdk::conformance
