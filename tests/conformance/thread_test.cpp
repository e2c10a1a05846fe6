// What only a second thread can see. Every exchange between threads is bounded, so one core is slow but enough.

#include <algorithm>
#include <atomic>
#include <future>

#include "fixture.hpp"

namespace rpdk::conformance {
namespace {

/// A job on a thread of its own, which owns worker 1 of both devices.
class Background {
public:
    explicit Background(std::function<void()> job)
        : result_{std::async(std::launch::async, [job = std::move(job)] {
              own_worker = 1;
              job();
          })} {}

    [[nodiscard]] bool done() const { return result_.wait_for(0s) == std::future_status::ready; }

    /// Polls this thread's workers meanwhile, and throws what the job threw.
    void finish(Caller caller = {}) {
        await([&] { return done(); }, caller);
        result_.get();
    }

private:
    std::future<void> result_;
};

/// Waits without polling, for a thread that owns no worker.
bool spin_until(const std::function<bool()>& condition) {
    const Time deadline = Clock::now() + patience;
    while (!condition()) {
        if (Clock::now() > deadline) { return false; }
    }
    return true;
}

std::byte observe(std::byte& byte) { return std::atomic_ref{byte}.load(std::memory_order_acquire); }

using Threads = Fixture;

TEST_F(Threads, SeeTheLastByteOfAWriteLast) {
    join();
    constexpr int rounds = 200;
    const auto length_of = [](int round) { return 2 + round * 163 % (round % 2 == 0 ? 4000 : 30000); };
    std::atomic<int> watching = -1;
    Background watcher{[&] {
        for (int round = 0; round < rounds; ++round) {
            const auto target = far.sink.bytes(0, length_of(round));
            far.sink.clear();
            watching = round;
            ASSERT_TRUE(spin_until([&] { return observe(target.back()) != blank; }));
            // Backwards first, since the bytes just before the last are the likeliest to be late.
            EXPECT_EQ(std::find(target.rbegin(), target.rend(), blank), target.rend()) << target.size() << " bytes";
            EXPECT_TRUE(same(target, near.sent(target.size())));
        }
    }};
    for (int round = 0; round < rounds; ++round) {
        await([&] { return watching == round; });
        ASSERT_EQ(near.perform(IBV_WR_RDMA_WRITE, length_of(round), far.sink.remote()), IBV_WC_SUCCESS);
    }
    watcher.finish();
}

TEST_F(Threads, DeregisterUnderTrafficAndOwnTheMemoryAtOnce) {
    for (int round = 0; round < 20; ++round) {
        join();
        Memory target{far.pd, End::memory_size};
        const SendRequest write = near.request(IBV_WR_RDMA_WRITE, End::memory_size, target.remote());
        Background owner{[&] {
            EXPECT_TRUE(spin_until([&] { return observe(target.bytes().back()) != blank; }));
            target.region.reset();
            target.clear();
        }};
        constexpr int in_flight = 8;
        for (int count = 1; count < in_flight; ++count) { must(near.qp.post(write)); }
        ibv_wc_status status{};
        await([&] { return (status = near.perform(write)) != IBV_WC_SUCCESS; });
        if (supported(IBV_TRANSPORT_IB)) { EXPECT_EQ(status, IBV_WC_REM_ACCESS_ERR); }
        for (int count = 1; count < in_flight; ++count) { near.expect(IBV_WC_WR_FLUSH_ERR); }
        owner.finish();
        EXPECT_TRUE(target.untouched());
    }
}

TEST_F(Threads, RegisterWhileOtherKeysAreInUse) {
    join();
    Background registrar{[&] {
        std::vector<MemoryRegion> regions(2000);
        for (MemoryRegion& region : regions) { region = must(far.pd.register_memory(far.source.bytes(), 0)); }
    }};
    do { deliver(near, far, 5000); } while (!registrar.done());
    registrar.finish();
}

class TwoWorkers : public Fixture {
    void SetUp() override {
        if (info().workers < 2) { GTEST_SKIP() << "needs two workers"; }
    }
};

TEST_F(TwoWorkers, ServeTheTwoEndsOfAConnection) {
    constexpr std::uint32_t size = 20000;
    constexpr int rounds = 50;
    Listener listener = must(far.device.listen({far.address}));
    Background echo{[&] {
        End server{rig().far};
        server.open();
        server.connection = await_request(listener);
        must(server.connection.accept(server.qp));
        must(server.connection.wait_established());
        for (int round = 0; round < rounds; ++round) {
            server.post_receive();
            const std::uint32_t length = server.expect(IBV_WC_SUCCESS).byte_len;
            EXPECT_EQ(server.perform(SendRequest{.local = server.sink.slice(0, length)}), IBV_WC_SUCCESS);
        }
        must(server.connection.disconnect());
        must(server.connection.wait_disconnected());
    }};
    near.open();
    near.connection = must(near.device.connect(near.qp, listener.local()));
    near.await_state(ConnectionState::established);
    for (int round = 0; round < rounds; ++round) {
        near.source.store(pattern(size));
        near.post_receive();
        must(near.qp.post(near.request(IBV_WR_SEND, size)));
        near.expect(IBV_WC_SUCCESS);
        near.expect(IBV_WC_SUCCESS);
        EXPECT_TRUE(near.sink.holds_only(near.sent(size)));
    }
    near.await_state(ConnectionState::disconnected);
    echo.finish();
}

TEST_F(TwoWorkers, ShareARegionAndApplyEachAtomicOnce) {
    NEEDS(Capability::atomics);
    constexpr std::uint64_t bursts = 20;
    constexpr std::uint64_t burst = 100;
    std::uint64_t total = 0;
    const MemoryRegion counter =
        must(far.pd.register_memory(std::as_writable_bytes(std::span{&total, 1}), full_access()));
    const auto count_up = [&] {
        End client{rig().near};
        End server{rig().far};
        server.qp = must(far.pd.create_qp(server.config));
        connect(client, server);
        const SendRequest add = client.request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, counter.remote());
        for (std::uint64_t round = 0; round < bursts; ++round) {
            for (std::uint64_t count = 0; count < burst; ++count) { must(client.qp.post(add)); }
            for (std::uint64_t count = 0; count < burst; ++count) { client.expect(IBV_WC_SUCCESS); }
        }
    };
    Background other{count_up};
    count_up();
    other.finish();
    EXPECT_EQ(total, 2 * bursts * burst);
}

TEST_F(TwoWorkers, BothGetAMulticastDatagram) {
    NEEDS(Capability::multicast);
    std::atomic<bool> enrolled = false;
    const auto enrol = [](End& member) {
        member.open(IBV_QPT_UD);
        member.bring_up();
        member.post_receive();
        must(member.qp.attach_multicast(multicast_group()));
    };
    Background second{[&] {
        End member{rig().far};
        enrol(member);
        enrolled = true;
        EXPECT_EQ(member.expect(IBV_WC_SUCCESS).byte_len, grh_bytes + 100);
    }};
    enrol(far);
    near.open(IBV_QPT_UD);
    near.bring_up();
    near.handle = must(near.pd.create_address_handle(must(near.device.path_to(multicast_group()))));
    near.destination = near.handle.to(multicast_qp, End::qkey);
    await([&] { return enrolled.load(); });
    EXPECT_EQ(near.perform(IBV_WR_SEND, 100), IBV_WC_SUCCESS);
    EXPECT_EQ(far.expect(IBV_WC_SUCCESS).byte_len, grh_bytes + 100);
    second.finish();
}

TEST_F(TwoWorkers, DoNotShareTheQueuesOfAQp) {
    CompletionQueue foreign = must(must(near.device.worker(1)).create_cq(16));
    EXPECT_TRUE(refused(near.pd.create_qp({.send_cq = &near.cq, .receive_cq = &foreign})));
    if (supported(Capability::srq)) {
        SharedReceiveQueue srq = must(near.pd.create_srq(near.worker));
        EXPECT_TRUE(refused(near.pd.create_qp({.send_cq = &foreign, .srq = &srq})));
    }
}

}  // namespace
}  // namespace rpdk::conformance
