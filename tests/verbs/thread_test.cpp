// Many threads at once, and progress with none.

#include <atomic>
#include <map>

#include "connections.hpp"

namespace rpdk::verbs_test {
namespace {

constexpr unsigned crowd = 6;
constexpr unsigned rounds = sanitized ? 200 : 2000;

using Threads = Joined;

TEST_F(Threads, ShareAQpAndItsCq) {
    std::vector<std::atomic<unsigned>> completed(crowd);
    in_threads(crowd, [&](unsigned self) {
        for (unsigned round = 1; round <= rounds; ++round) {
            near.post(IBV_WR_ATOMIC_FETCH_AND_ADD, near.slice(8 * self, 8), far.remote(), self);
            await([&] {
                ibv_wc any{};
                if (ibv_poll_cq(near.cq, 1, &any) == 1 && any.status == IBV_WC_SUCCESS) { ++completed.at(any.wr_id); }
                return completed[self] == round;
            });
        }
    });
    EXPECT_TRUE(near.no_completion());
    EXPECT_EQ(*reinterpret_cast<const std::uint64_t*>(far.memory.data()), crowd * rounds);
}

TEST_F(Threads, KeepTheirBatchesWhole) {
    ibv_qp_init_attr_ex attributes = near.qp_attributes();
    attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    attributes.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE;
    near.open(attributes);
    far.move_to(IBV_QPS_RESET);
    join(near, far);

    constexpr unsigned batch = End::depth / crowd;
    ibv_qp_ex* const qp = ibv_qp_to_qp_ex(near.qp);
    in_threads(crowd, [&](unsigned self) {
        ibv_wr_start(qp);
        qp->wr_flags = IBV_SEND_SIGNALED;
        qp->wr_id = self;
        for (unsigned count = 0; count < batch; ++count) {
            ibv_wr_rdma_write(qp, far.mr->rkey, far.remote().address);
            std::this_thread::sleep_for(100us);
            ibv_wr_set_inline_data(qp, &self, sizeof self);
        }
        ok(ibv_wr_complete(qp));
    });
    std::map<std::uint64_t, unsigned> runs;
    for (unsigned run = 0; run < crowd; ++run) {
        const std::uint64_t owner = near.completion().wr_id;
        for (unsigned count = 1; count < batch; ++count) { ASSERT_EQ(near.completion().wr_id, owner); }
        EXPECT_EQ(++runs[owner], 1U);
    }
}

TEST_F(Threads, OpenCreateRegisterAndConnectBesideTraffic) {
    const Server server;
    const std::vector<std::function<void()>> chores{
        [&] { deliver(near, far); },
        [&] {
            End a{context, IBV_QPT_UC};
            End b{context, IBV_QPT_UC};
            join(a, b);
            deliver(a, b);
        },
        [&] { const Owned mr{ibv_reg_mr(far.pd, far.memory.data(), far.memory.size(), full_access)}; },
        [&] { ok(ibv_resize_cq(far.cq, 4 * End::depth + far.query().cap.max_recv_wr)); },
        [&] { EXPECT_EQ(port_of(Owned{open_device()}).state, IBV_PORT_ACTIVE); },
        [&] { Client{server.port()}.exchange(); },
        [&] { Client{server.port()}.disconnect(); },
        [&] { Client{server.port()}.exchange(); }};
    std::atomic<std::size_t> done{0};
    in_threads(chores.size(), [&](unsigned self) {
        const auto deadline = Clock::now() + patience;
        for (unsigned round = 1; done < chores.size() && Clock::now() < deadline; ++round) {
            chores[self]();
            done += round == rounds / 10 ? 1 : 0;
            std::this_thread::yield();
        }
    });
    EXPECT_EQ(done, chores.size());
}

/// Sleeps for a completion as the manual says to: arm, poll, and only then wait.
void sleep_for_completion(const End& end) {
    for (ibv_wc taken{};;) {
        ok(ibv_req_notify_cq(end.cq, 0));
        if (ibv_poll_cq(end.cq, 1, &taken) == 1) { return ok(taken.status == IBV_WC_SUCCESS ? 0 : EIO); }
        ok(readable(end.channel->fd) ? 0 : ETIMEDOUT);
        ibv_cq* cq = nullptr;
        void* cq_context = nullptr;
        ok(ibv_get_cq_event(end.channel, &cq, &cq_context));
        ibv_ack_cq_events(cq, 1);
    }
}

TEST_F(Threads, ThatSleepForEachMessageMissNoWakeUp) {
    near.post_receive();
    far.post_receive();
    in_threads(2, [&](unsigned self) {
        const End& end = self == 0 ? near : far;
        for (unsigned round = 0; round < rounds; ++round) {
            end.post_receive();
            if (self == 1) { sleep_for_completion(end); }
            ibv_sge nothing = end.slice(0, 0);
            ibv_send_wr request = End::request(IBV_WR_SEND, nothing);
            request.send_flags = round % 16 == 0 ? IBV_SEND_SIGNALED : 0;
            ok(end.post(request));
            if (round % 16 == 0) { sleep_for_completion(end); }
            if (self == 0) { sleep_for_completion(end); }
        }
    });
    EXPECT_TRUE(near.no_completion());
}

/// As a program watches memory that a device writes, which is a race by design.
__attribute__((no_sanitize("thread"), noinline)) char peek(const volatile char& byte) { return byte; }

/// Long messages, so that posting alone cannot finish them.
class Progress : public testing::Test {
protected:
    static constexpr std::uint32_t size = 4 << 20;

    Progress() { join(near, far); }

    /// First after a spell of polling and then after one of silence, since either may have put a thread to sleep.
    void write_and(const std::function<void(char)>& wait) {
        for (const char mark : {'a', 'b'}) {
            if (mark == 'a') { deliver(near, far); }
            if (mark == 'b') { std::this_thread::sleep_for(5 * a_while); }
            near.memory.assign(size, mark);
            ok(ibv_req_notify_cq(near.cq, 0));
            near.post(IBV_WR_RDMA_WRITE, near.slice(0, size), far.remote());
            wait(mark);
            EXPECT_EQ(peek(far.memory.back()), mark);
            near.completion();
            EXPECT_TRUE(far.memory == near.memory);
        }
    }

    Owned<ibv_context> context{open_device()};
    End near{context, IBV_QPT_RC, size};
    End far{context, IBV_QPT_RC, size};
};

TEST_F(Progress, GoesOnWhileTheProgramSpinsOnTheLastByte) {
    write_and([&](char mark) {
        for (const auto deadline = Clock::now() + patience; peek(far.memory.back()) != mark;) {
            ASSERT_LT(Clock::now(), deadline);
        }
        EXPECT_EQ(peek(far.memory[size - 2]), mark);
    });
}

TEST_F(Progress, GoesOnWhileTheProgramSleeps) {
    write_and([&](char mark) { await([&] { return peek(far.memory.back()) == mark; }); });
}

TEST_F(Progress, GoesOnWhileTheProgramBlocksInPoll) {
    write_and([&](char /*mark*/) {
        ASSERT_TRUE(readable(near.channel->fd));
        ibv_cq* cq = nullptr;
        void* cq_context = nullptr;
        ok(ibv_get_cq_event(near.channel, &cq, &cq_context));
        ibv_ack_cq_events(cq, 1);
    });
}

/// RPDK_SOAK_SECONDS=60 makes it as long as the fault took to show elsewhere.
TEST(DeepQueues, OfLargeReadsAndWritesOnManyQpsPaceThemselves) {
    constexpr std::uint32_t size = 256 << 10;
    const char* const seconds = std::getenv("RPDK_SOAK_SECONDS");
    const auto end = Clock::now() + std::chrono::seconds{seconds != nullptr ? std::stoi(seconds) : sanitized ? 1 : 4};
    const Owned context{open_device()};
    in_threads(8, [&](unsigned self) {
        End client{context, IBV_QPT_RC, 2 * size};
        End server{context, IBV_QPT_RC, size};
        client.ack_timeout = 14;
        join(client, server);
        client.store(std::string(size, static_cast<char>('a' + self)));
        std::uint64_t posted = 0;
        for (std::uint64_t completed = 0; completed == 0 || completed < posted; ++completed) {
            for (; posted < completed + End::depth && (completed == 0 || Clock::now() < end); ++posted) {
                const ibv_wr_opcode opcode = posted % 2 == 0 ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
                client.post(opcode, client.slice(posted % 2 * size, size), server.remote(), posted);
            }
            ASSERT_EQ(client.completion().wr_id, completed);
        }
        EXPECT_TRUE(client.text(size, size) == client.text(size));
    });
}

}  // namespace
}  // namespace rpdk::verbs_test
