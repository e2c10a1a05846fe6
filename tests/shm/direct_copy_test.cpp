// One-sided operations on memory from RPDK's allocator.

#include <algorithm>
#include <atomic>
#include <random>
#include <thread>

#include <rpdk/buffer.hpp>

#include "fabric.hpp"

namespace rpdk::shm {
namespace {

class DirectCopy : public Fabric {
protected:
    static constexpr std::size_t guard = 4096;
    static constexpr std::uint32_t size = 1 << 20;

    DirectCopy() {
        join(near, far);
        std::ranges::generate(near.memory, [&] { return static_cast<std::byte>(random() | 1); });
    }

    void expose(unsigned rights = access_remote) {
        region = must(far.pd.register_memory(target(), IBV_ACCESS_LOCAL_WRITE | rights));
    }
    std::span<std::byte> target() { return buffer.bytes().subspan(guard, size); }
    std::uint64_t copies() const { return count_of(near_device, "direct_copies"); }
    bool is_blank() const {
        return std::ranges::all_of(buffer.bytes(), [](std::byte each) { return each == std::byte{}; });
    }

    SendRequest request(ibv_wr_opcode opcode, std::uint32_t length, std::uint64_t offset = 0) const {
        SendRequest made = near.request(opcode, length, far);
        made.remote = region.remote(offset);
        return made;
    }

    ibv_wc_status perform(const SendRequest& request, std::initializer_list<End*> polled) {
        near.completions.clear();
        must(to_result(near.qp.post(request)));
        return poll_until(polled, [&] { return !near.completions.empty(); }) ? near.completions[0].status
                                                                             : IBV_WC_GENERAL_ERR;
    }
    ibv_wc_status perform(const SendRequest& request) { return perform(request, {&near, &far}); }

    /// READs until one has gone directly.
    void borrow() {
        const std::uint64_t before = copies();
        ASSERT_TRUE(poll_until({&near, &far}, [&] {
            SendRequest read = request(IBV_WR_RDMA_READ, 1);
            read.local = near.region.slice(size - 1, 1);
            return perform(read) != IBV_WC_SUCCESS || copies() != before;
        }));
        ASSERT_GT(copies(), before);
    }

    std::mt19937 random{1};
    End near{near_device};
    End far{far_device};
    Buffer buffer = must(Buffer::allocate(guard + size + guard));
    MemoryRegion region;
};

TEST_F(DirectCopy, NeedsNoPacketAndNoPollAtTheTarget) {
    expose();
    borrow();
    const std::uint64_t packets = count_of(near_device, "tx_packets");
    const std::vector<std::byte> sent = near.memory;
    ASSERT_EQ(perform(request(IBV_WR_RDMA_WRITE, size - 3, 3), {&near}), IBV_WC_SUCCESS);
    EXPECT_TRUE(std::ranges::equal(target().subspan(3), std::span{sent}.first(size - 3)));

    std::ranges::fill(near.memory, std::byte{});
    ASSERT_EQ(perform(request(IBV_WR_RDMA_READ, size - 3, 3), {&near}), IBV_WC_SUCCESS);
    EXPECT_TRUE(std::equal(sent.begin(), sent.end() - 3, near.memory.begin()));

    auto& word = reinterpret_cast<std::uint64_t&>(target()[8]) = 40;
    const auto& found = reinterpret_cast<const std::uint64_t&>(near.memory[0]);
    const auto atomic = [&](ibv_wr_opcode opcode, AtomicOperands operands) {
        SendRequest made = request(opcode, 8, 8);
        made.atomic = operands;
        EXPECT_EQ(perform(made, {&near}), IBV_WC_SUCCESS);
        return std::pair{found, word};
    };
    EXPECT_EQ(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, {2}), std::pair(40UL, 42UL));
    EXPECT_EQ(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, {41, 7}), std::pair(42UL, 42UL));
    EXPECT_EQ(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, {42, 7}), std::pair(42UL, 7UL));
    EXPECT_EQ(count_of(near_device, "tx_packets"), packets);

    std::ranges::fill(target(), std::byte{});
    EXPECT_TRUE(is_blank());
}

TEST_F(DirectCopy, IsNotForTheProgramsOwnMemory) {
    for (int i = 0; i < 5; ++i) {
        ASSERT_EQ(perform(near.request(IBV_WR_RDMA_WRITE, size, far)), IBV_WC_SUCCESS);
        poll_for({&near, &far}, 2ms);
    }
    EXPECT_EQ(far.memory, near.memory);
    EXPECT_EQ(copies(), 0U);
}

TEST_F(DirectCopy, WaitsBehindASendThatHasNoReceive) {
    expose();
    borrow();
    near.completions.clear();
    must(to_result(near.qp.post(near.request(IBV_WR_SEND, 8, far))));
    for (const std::uint32_t length : {8U, size}) { must(to_result(near.qp.post(request(IBV_WR_RDMA_WRITE, length)))); }
    poll_for({&near, &far}, 10ms);
    EXPECT_TRUE(is_blank());
    EXPECT_TRUE(near.completions.empty());

    const std::uint64_t before = copies();
    far.post_receive(8);
    ASSERT_TRUE(poll_until({&near, &far}, [&] { return near.completions.size() == 3; }));
    EXPECT_TRUE(std::ranges::equal(target(), near.memory));
    EXPECT_GT(copies(), before);
}

/// Requests of all sizes overlap at the target, with SENDs between them and the loan recalled now and then.
TEST_F(DirectCopy, KeepsTheOrderOfARandomMix) {
    expose();
    std::vector<std::byte> expected(size);
    for (int round = 0; round < 60; ++round) {
        if (round % 10 == 0) { borrow(); }
        near.completions.clear();
        constexpr std::size_t count = 50;
        for (std::size_t id = 0; id < count; ++id) {
            const std::uint32_t length = 1 + random() % (1U << random() % 18);
            const std::uint32_t from = random() % (size / 2);
            const std::uint32_t to = random() % 100'000;
            SendRequest made = request(random() % 8 == 0 ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, length, to);
            made.id = id;
            made.local = near.region.slice(from, length);
            made.opcode == IBV_WR_SEND ? far.post_receive(length)
                                       : void(std::copy_n(&near.memory[from], length, &expected[to]));
            must(to_result(near.qp.post(made)));
            if (round % 10 == 7 && id == count / 2) { must(far.qp.modify({}, 0)); }
        }
        ASSERT_TRUE(poll_until({&near, &far}, [&] { return near.completions.size() == count; }));
        for (std::size_t id = 0; id < count; ++id) {
            ASSERT_EQ(std::pair(near.completions[id].wr_id, near.completions[id].status),
                      std::pair(id, IBV_WC_SUCCESS));
        }
        ASSERT_EQ(std::memcmp(target().data(), expected.data(), size), 0) << "round " << round;
    }
    EXPECT_GT(copies(), 100U);
}

/// Each does something to a target that has lent its memory, and gives a request that must then be refused.
class DirectRefusal : public DirectCopy, public testing::WithParamInterface<std::string_view> {};

TEST_P(DirectRefusal, LeavesTheMemoryAlone) {
    const std::string_view why = GetParam();
    expose(why == "region_rights" ? unsigned{IBV_ACCESS_REMOTE_READ} : access_remote);
    borrow();
    SendRequest refused = request(IBV_WR_RDMA_WRITE, 64);
    ibv_wc_status expected = IBV_WC_REM_ACCESS_ERR;
    ibv_qp_attr change{};
    if (why == "past_the_end") { refused.remote = region.remote(size - 63); }
    if (why == "before_the_start") { refused.remote = region.remote(-1); }
    if (why == "deregistered") { region.reset(); }
    if (why == "reregistered") { must(region.reregister({.access = IBV_ACCESS_REMOTE_READ})); }
    if (why == "local_key") {
        refused.local = ibv_sge{near.region.address(), 64, near.region.local_key() ^ 1};
        expected = IBV_WC_LOC_PROT_ERR;
    } else if (why == "misaligned") {
        refused = request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, 4);
        refused.atomic = {1};
        expected = IBV_WC_REM_INV_REQ_ERR;
    } else if (why == "qp_rights") {
        change.qp_access_flags = IBV_ACCESS_REMOTE_READ;
        must(far.qp.modify(change, IBV_QP_ACCESS_FLAGS));
        borrow();
        expected = IBV_WC_REM_INV_REQ_ERR;
    } else if (why == "qp_failed" || why == "qp_destroyed" || why == "port_disabled") {
        change.qp_state = IBV_QPS_ERR;
        why == "qp_destroyed" ? far.qp.reset()
        : why == "qp_failed"  ? must(far.qp.modify(change, IBV_QP_STATE))
                              : must(far_device.modify_port(1, {.enabled = false}));
        expected = IBV_WC_RETRY_EXC_ERR;
    }
    EXPECT_EQ(perform(refused), expected);
    EXPECT_TRUE(is_blank());
}

INSTANTIATE_TEST_SUITE_P(, DirectRefusal,
                         testing::Values("past_the_end", "before_the_start", "region_rights", "deregistered",
                                         "reregistered", "local_key", "misaligned", "qp_rights", "qp_failed",
                                         "qp_destroyed", "port_disabled"),
                         [](const auto& instance) { return std::string{instance.param}; });

TEST_F(DirectCopy, HasStoppedWhenDeregistrationReturns) {
    for (int round = 0; round < 20; ++round) {
        expose();
        borrow();
        const SendRequest write = request(IBV_WR_RDMA_WRITE, size);
        const std::uint64_t before = copies();
        std::jthread writer{[&] {
            while (perform(write, {&near}) == IBV_WC_SUCCESS) {}
        }};
        while (copies() < before + 2) { std::this_thread::yield(); }
        region.reset();
        // From the end, to meet a copy that is still under way.
        std::fill(target().rbegin(), target().rend(), std::byte{});
        EXPECT_TRUE(poll_until({&far}, [&] { return far.qp.state() == IBV_QPS_ERR; }));
        writer.join();
        ASSERT_TRUE(is_blank()) << "round " << round;

        for (End* const end : {&near, &far}) { must(end->qp.modify({}, IBV_QP_STATE)); }
        poll_for({&near, &far}, 1ms);
        join(near, far);
    }
}

TEST_F(DirectCopy, AnIdleBorrowerLetsGoOfRecalledMemory) {
    expose();
    borrow();
    EXPECT_EQ(mappings("rpdk-buffer"), 2);
    region.reset();
    EXPECT_TRUE(poll_until({&near}, [] { return mappings("rpdk-buffer") == 1; }));
}

}  // namespace
}  // namespace rpdk::shm
