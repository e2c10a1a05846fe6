// Both ways to post, and both ways to poll.

#include "fixture.hpp"

namespace rpdk::verbs_test {
namespace {

constexpr std::uint64_t sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
constexpr std::uint64_t every_operation = sends | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
                                          IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
                                          IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_LOCAL_INV |
                                          IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_SEND_WITH_INV;

class Builders : public Joined {
protected:
    Builders() { reopen(IBV_QPT_RC, every_operation); }

    void reopen(ibv_qp_type type, std::uint64_t operations) {
        for (End* const end : {&near, &far}) {
            ibv_qp_init_attr_ex attributes = end->qp_attributes(type);
            attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            attributes.send_ops_flags = operations;
            end->open(attributes);
        }
        join(near, far);
        qp = ibv_qp_to_qp_ex(near.qp);
    }

    void start(std::uint64_t id = 0) {
        ibv_wr_start(qp);
        qp->wr_id = id;
        qp->wr_flags = IBV_SEND_SIGNALED;
    }

    void set_data(ibv_sge data) { ibv_wr_set_sge(qp, data.lkey, data.addr, data.length); }

    void add_write(const std::string& text, std::size_t offset = 0) {
        ibv_wr_rdma_write(qp, target.key, target.address + offset);
        ibv_wr_set_inline_data(qp, const_cast<char*>(text.data()), text.size());
    }

    ibv_wc_opcode finish(Caller caller = {}) {
        ok(ibv_wr_complete(qp), caller);
        return near.completion(IBV_WC_SUCCESS, caller).opcode;
    }

    /// The next request is the first to complete, and the first to write.
    void expect_nothing_was_posted() {
        start(99);
        add_write("!", 4);
        ok(ibv_wr_complete(qp));
        EXPECT_EQ(near.completion().wr_id, 99U);
        EXPECT_EQ(far.text(5), std::string(4, '\0') + "!");
    }

    /// A window of `near` that `far` has written through.
    Owned<ibv_mw> bound_window(Remote& through) {
        Owned window{ibv_alloc_mw(near.pd, IBV_MW_TYPE_2)};
        through = {near.remote().address, ibv_inc_rkey(window->rkey)};
        const ibv_mw_bind_info range{near.mr, through.address, 64, IBV_ACCESS_REMOTE_WRITE};
        start();
        ibv_wr_bind_mw(qp, window, through.key, &range);
        EXPECT_EQ(finish(), IBV_WC_BIND_MW);
        far.perform(IBV_WR_RDMA_WRITE, far.store("window"), through);
        EXPECT_EQ(near.text(6), "window");
        return window;
    }

    void expect_shut(Remote through) {
        far.post(IBV_WR_RDMA_WRITE, far.store("closed"), through);
        far.completion(IBV_WC_REM_ACCESS_ERR);
    }

    ibv_qp_ex* qp = nullptr;
    const Remote target = far.remote();
};

TEST_F(Builders, ExistOnlyWhereAskedFor) { EXPECT_EQ(ibv_qp_to_qp_ex(End{context}.qp), nullptr); }

TEST_F(Builders, SendWithAndWithoutAnImmediate) {
    far.post_receive();
    start();
    ibv_wr_send(qp);
    set_data(near.store("plain"));
    EXPECT_EQ(finish(), IBV_WC_SEND);
    const ibv_wc plain = far.completion();
    EXPECT_EQ(far.text(plain.byte_len), "plain");
    EXPECT_EQ(plain.wc_flags & IBV_WC_WITH_IMM, 0U);

    far.post_receive();
    start();
    ibv_wr_send_imm(qp, htobe32(0x01020304));
    ibv_wr_set_sge_list(qp, 0, nullptr);
    EXPECT_EQ(finish(), IBV_WC_SEND);
    const ibv_wc marked = far.completion();
    EXPECT_EQ(marked.byte_len, 0U);
    EXPECT_NE(marked.wc_flags & IBV_WC_WITH_IMM, 0U);
    EXPECT_EQ(be32toh(marked.imm_data), 0x01020304U);
}

TEST_F(Builders, WriteAndReadThroughLists) {
    near.store("abcdef");
    const std::array gather{near.slice(4, 2), near.slice(0, 3)};
    far.post_receive();
    start();
    ibv_wr_rdma_write_imm(qp, target.key, target.address, htobe32(7));
    ibv_wr_set_sge_list(qp, gather.size(), gather.data());
    EXPECT_EQ(finish(), IBV_WC_RDMA_WRITE);
    const ibv_wc notice = far.completion();
    EXPECT_EQ(notice.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
    EXPECT_EQ(be32toh(notice.imm_data), 7U);
    EXPECT_EQ(far.text(5), "efabc");

    far.store("12345");
    start();
    ibv_wr_rdma_read(qp, target.key, target.address);
    ibv_wr_set_sge_list(qp, gather.size(), gather.data());
    EXPECT_EQ(finish(), IBV_WC_RDMA_READ);
    EXPECT_EQ(near.text(6), "345d12");
}

TEST_F(Builders, AddAndSwap) {
    const auto word = [](const End& end) { return *reinterpret_cast<const std::uint64_t*>(end.memory.data()); };
    start();
    ibv_wr_atomic_fetch_add(qp, target.key, target.address, 40);
    set_data(near.slice(0, 8));
    EXPECT_EQ(finish(), IBV_WC_FETCH_ADD);
    start();
    ibv_wr_atomic_cmp_swp(qp, target.key, target.address, 40, 42);
    set_data(near.slice(0, 8));
    EXPECT_EQ(finish(), IBV_WC_COMP_SWAP);
    EXPECT_EQ(word(near), 40U);
    EXPECT_EQ(word(far), 42U);
}

TEST_F(Builders, BindAndInvalidateAWindow) {
    Remote through;
    const Owned window = bound_window(through);
    start();
    ibv_wr_local_inv(qp, through.key);
    EXPECT_EQ(finish(), IBV_WC_LOCAL_INV);
    expect_shut(through);
}

TEST_F(Builders, InvalidateThePeersWindow) {
    Remote through;
    const Owned window = bound_window(through);
    near.post_receive();
    qp = ibv_qp_to_qp_ex(far.qp);
    start();
    ibv_wr_send_inv(qp, through.key);
    set_data(far.store("done"));
    ok(ibv_wr_complete(qp));
    far.completion();
    const ibv_wc notice = near.completion();
    EXPECT_NE(notice.wc_flags & IBV_WC_WITH_INV, 0U);
    EXPECT_EQ(notice.invalidated_rkey, through.key);
    expect_shut(through);
}

TEST_F(Builders, AddressADatagramBeforeOrAfterItsData) {
    reopen(IBV_QPT_UD, sends);
    ibv_ah_attr path = path_to(context);
    const Owned ah{ibv_create_ah(near.pd, &path)};
    for (const bool before : {true, false}) {
        const std::string text = before ? "before" : "after";
        far.post_receive();
        start();
        ibv_wr_send(qp);
        if (before) { ibv_wr_set_ud_addr(qp, ah, far.qp->qp_num, End::qkey); }
        set_data(near.store(text));
        if (!before) { ibv_wr_set_ud_addr(qp, ah, far.qp->qp_num, End::qkey); }
        EXPECT_EQ(finish(), IBV_WC_SEND);
        EXPECT_EQ(far.text(far.completion().byte_len - grh_size, grh_size), text);
    }
}

TEST_F(Builders, CopyInlineDataAndListsAtOnce) {
    std::string first = "in";
    std::string second = "line";
    const std::array<ibv_data_buf, 2> pieces{{{first.data(), first.size()}, {second.data(), second.size()}}};
    ibv_sge listed = near.store(" list");
    start();
    qp->wr_flags = 0;
    ibv_wr_rdma_write(qp, target.key, target.address);
    ibv_wr_set_inline_data_list(qp, pieces.size(), pieces.data());
    second[0] = 'w';
    add_write(second, 6);
    second[0] = '?';
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, target.key, target.address + 10);
    ibv_wr_set_sge_list(qp, 1, &listed);
    listed = {};
    EXPECT_EQ(finish(), IBV_WC_RDMA_WRITE);
    EXPECT_EQ(far.text(15), "inlinewine list");
    EXPECT_TRUE(near.no_completion());
}

TEST_F(Builders, TakeAWholeQueueInOneBatchAndMixWithPostSend) {
    start();
    for (qp->wr_id = 0; qp->wr_id < End::depth; ++qp->wr_id) { add_write(std::string(End::max_inline, 'x')); }
    ok(ibv_wr_complete(qp));
    for (std::uint64_t id = 0; id < End::depth; ++id) { ASSERT_EQ(near.completion().wr_id, id); }
    deliver(near, far);
}

TEST_F(Builders, PostNothingIfAbortedOrEmpty) {
    start();
    add_write("lost");
    ibv_wr_abort(qp);
    start();
    EXPECT_EQ(ibv_wr_complete(qp), 0);
    expect_nothing_was_posted();
}

TEST_F(Builders, PostNothingOfABatchThatOverflows) {
    const std::uint32_t room = near.query().cap.max_send_wr;
    start();
    for (std::uint32_t count = 0; count <= room; ++count) { add_write("lost"); }
    EXPECT_EQ(ibv_wr_complete(qp), ENOMEM);
    expect_nothing_was_posted();
}

TEST_F(Builders, PostNothingOfABatchWithABadRequest) {
    const ibv_qp_cap limits = near.query().cap;
    start();
    add_write("lost");
    add_write(std::string(limits.max_inline_data + 1, 'x'));
    add_write("lost");
    EXPECT_NE(ibv_wr_complete(qp), 0);

    const std::vector<ibv_sge> too_many(limits.max_send_sge + 1, near.store("lost"));
    start();
    add_write("lost");
    ibv_wr_rdma_write(qp, target.key, target.address);
    ibv_wr_set_sge_list(qp, too_many.size(), too_many.data());
    EXPECT_NE(ibv_wr_complete(qp), 0);
    expect_nothing_was_posted();
}

using Posting = Joined;

TEST_F(Posting, InlineNeedsNoKeyAndFreesTheBufferAtOnce) {
    std::string text(End::max_inline, 'i');
    const auto address = reinterpret_cast<std::uintptr_t>(text.data());
    std::array<ibv_sge, 2> pieces{{{address, 1, 0}, {address + 1, End::max_inline - 1, 0}}};
    ibv_send_wr request = End::request(IBV_WR_SEND, pieces[0]);
    request.num_sge = pieces.size();
    request.send_flags |= IBV_SEND_INLINE;
    ok(near.post(request));
    text.assign(text.size(), '?');
    far.post_receive();  // Only now, so the message may have to be sent again.
    EXPECT_EQ(far.text(far.completion().byte_len), std::string(End::max_inline, 'i'));
}

TEST_F(Posting, TooMuchInlineIsRefusedWithTheFieldAndItsLimit) {
    const auto refusal = [&](std::uint32_t bytes) {
        ibv_qp_init_attr_ex attributes = near.qp_attributes();
        attributes.cap.max_inline_data = bytes;
        testing::internal::CaptureStderr();
        ibv_qp* const qp = ibv_create_qp_ex(context, &attributes);
        const int error = qp == nullptr ? errno : ibv_destroy_qp(qp);
        return std::pair{error, testing::internal::GetCapturedStderr()};
    };
    const auto [error, explanation] = refusal(1'000'000);
    std::uint32_t limit = 256;
    ASSERT_EQ(refusal(limit).first, 0);
    while (limit < 65536 && refusal(limit + 1).first == 0) { ++limit; }
    EXPECT_EQ(error, EINVAL);
    EXPECT_THAT(explanation, testing::ContainsRegex("RPDK: .*inline.* " + std::to_string(limit)));
}

TEST_F(Posting, AListOfSendsStopsAtTheFirstBadOne) {
    ibv_sge data = near.store("x");
    std::array<ibv_send_wr, 3> list{};
    for (std::size_t index = 0; index < list.size(); ++index) {
        list[index] = End::request(IBV_WR_RDMA_WRITE, data, far.remote(index), index);
        list[index].next = index + 1 < list.size() ? &list[index + 1] : nullptr;
    }
    for (const auto spoil : {+[](ibv_send_wr& request) { request.num_sge = -1; },
                             +[](ibv_send_wr& request) { request.opcode = IBV_WR_TSO; }}) {
        list[1].num_sge = 1;
        spoil(list[1]);
        ibv_send_wr* bad = nullptr;
        EXPECT_GT(ibv_post_send(near.qp, list.data(), &bad), 0);
        EXPECT_EQ(bad, &list[1]);
        EXPECT_EQ(near.completion().wr_id, 0U);
        EXPECT_TRUE(near.no_completion());
        EXPECT_EQ(far.text(3), std::string("x\0\0", 3));
    }
}

TEST_F(Posting, ListsOfReceivesStopWhereTheQueueIsFull) {
    const Owned srq = create_srq(far.pd, End::depth);
    ibv_srq_attr shared{};
    ok(ibv_query_srq(srq, &shared));
    const std::uint32_t room = far.query().cap.max_recv_wr;
    std::vector<ibv_recv_wr> list(std::max(room, shared.max_wr) + 2);
    for (std::size_t index = 1; index < list.size(); ++index) { list[index - 1].next = &list[index]; }

    ibv_recv_wr* bad = nullptr;
    EXPECT_EQ(ibv_post_recv(far.qp, list.data(), &bad), ENOMEM);
    EXPECT_EQ(bad, &list[room]);
    EXPECT_EQ(ibv_post_srq_recv(srq, list.data(), &bad), ENOMEM);
    EXPECT_EQ(bad, &list[shared.max_wr]);
    near.perform(IBV_WR_SEND, near.slice(0, 0));
    EXPECT_EQ(far.completion().opcode, IBV_WC_RECV);
}

TEST_F(Posting, ADatagramCountsItsHeaderAndCanBeAnswered) {
    End asker{context, IBV_QPT_UD};
    End answerer{context, IBV_QPT_UD};
    join(asker, answerer);
    ibv_ah_attr path = path_to(context);
    answerer.post_receive();
    asker.send_datagram("ping", Owned{ibv_create_ah(asker.pd, &path)}, answerer.qp->qp_num, End::qkey);
    ibv_wc arrival = answerer.completion();
    EXPECT_EQ(arrival.byte_len, grh_size + 4);
    EXPECT_NE(arrival.wc_flags & IBV_WC_GRH, 0U);
    auto* const header = reinterpret_cast<ibv_grh*>(answerer.memory.data());
    if (on_shm()) {
        EXPECT_THAT(header->sgid.raw, testing::ElementsAreArray(path.grh.dgid.raw));
    } else {
        EXPECT_EQ(answerer.memory[20], 0x45);  // IPv4, whose addresses end the header.
        EXPECT_EQ(answerer.text(8, 32), std::string("\xc0\0\2\1\xc0\0\2\1", 8));
    }

    const Owned back{ibv_create_ah_from_wc(answerer.pd, &arrival, header, 1)};
    asker.post_receive();
    answerer.send_datagram("pong", back, arrival.src_qp, End::qkey);
    EXPECT_EQ(asker.text(asker.completion().byte_len - grh_size, grh_size), "pong");
}

class ExtendedCq : public Joined {
protected:
    ExtendedCq() {
        ibv_qp_init_attr_ex attributes = far.qp_attributes();
        attributes.recv_cq = ibv_cq_ex_to_cq(cq);
        far.open(attributes);
        near.move_to(IBV_QPS_RESET);
        join(near, far);
    }
    ~ExtendedCq() override { far.own_qp.reset(); }

    int start() { return ibv_start_poll(cq, &no_options); }

    ibv_poll_cq_attr no_options{};
    ibv_cq_init_attr_ex wanted{.cqe = End::depth, .wc_flags = IBV_WC_STANDARD_FLAGS};
    Owned<ibv_cq_ex> cq{ibv_create_cq_ex(context, &wanted)};
};

TEST_F(ExtendedCq, GivesEachFieldAndThenRunsDry) {
    EXPECT_EQ(start(), ENOENT);
    far.post_receive(5);
    ibv_sge data = near.store("fields");
    ibv_send_wr request = End::request(IBV_WR_SEND_WITH_IMM, data);
    request.imm_data = htobe32(77);
    ok(near.post(request));
    await([&] { return start() == 0; });
    EXPECT_EQ(cq->wr_id, 5U);
    EXPECT_EQ(cq->status, IBV_WC_SUCCESS);
    EXPECT_EQ(ibv_wc_read_opcode(cq), IBV_WC_RECV);
    EXPECT_EQ(ibv_wc_read_byte_len(cq), 6U);
    EXPECT_EQ(ibv_wc_read_qp_num(cq), far.qp->qp_num);
    EXPECT_NE(ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM, 0U);
    EXPECT_EQ(be32toh(ibv_wc_read_imm_data(cq)), 77U);
    EXPECT_EQ(ibv_wc_read_vendor_err(cq), 0U);
    far.post_receive();  // Programs refill the queue while they poll.
    EXPECT_EQ(ibv_next_poll(cq), ENOENT);
    ibv_end_poll(cq);
}

TEST_F(ExtendedCq, LosesNothingWhenAPollEndsEarlyOrIsAnOrdinaryOne) {
    constexpr std::uint64_t count = 60;
    for (std::uint64_t id = 0; id < count; ++id) { far.post_receive(id); }
    far.move_to(IBV_QPS_ERR);
    for (std::uint64_t id = 0; id < count;) {
        await([&] { return start() == 0; });
        EXPECT_EQ(cq->status, IBV_WC_WR_FLUSH_ERR);
        EXPECT_EQ(cq->wr_id, id++);
        if (ibv_next_poll(cq) == 0) { EXPECT_EQ(cq->wr_id, id++); }
        ibv_end_poll(cq);
        ibv_wc ordinary{};
        if (ibv_poll_cq(ibv_cq_ex_to_cq(cq), 1, &ordinary) == 1) { EXPECT_EQ(ordinary.wr_id, id++); }
    }
    EXPECT_EQ(start(), ENOENT);
}

}  // namespace
}  // namespace rpdk::verbs_test
