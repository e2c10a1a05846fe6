#include <gtest/gtest.h>
#include <numaif.h>
#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <fstream>
#include <random>
#include <thread>

#include <rpdk/buffer.hpp>

#include "base/checksum.hpp"
#include "base/quiescence.hpp"
#include "base/ring.hpp"
#include "base/timer_wheel.hpp"
#include "eal/command_line.hpp"
#include "support/must.hpp"

namespace rpdk {
namespace {

using namespace std::chrono_literals;
using Words = std::vector<std::string>;

TEST(Checksums, MatchTheExampleOfRfc1071AndTakeOddLengths) {
    const std::array<std::uint8_t, 8> bytes{0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7};
    EXPECT_EQ(Checksum{}.add(bytes_of(bytes)).value(), 0xffff - 0xddf2);
    EXPECT_EQ(Checksum{}.add(bytes_of(bytes).first(3)).value(), 0xffff - 0xf201);
}

TEST(Rings, KeepTheirEntriesWhenResizedAcrossTheWrap) {
    Ring<int> ring{3};
    for (int value = 0; value < 6; ++value) {
        if (ring.full()) { ring.pop(); }
        ring.push() = value;
    }
    ring.resize(7);
    EXPECT_FALSE(ring.full());
    for (int value = 3; value < 6; ++value) { EXPECT_EQ(ring.pop(), value); }
    EXPECT_TRUE(ring.empty());
}

TEST(Timers, FireWithinATickOfTheirDeadlineHoweverFarOffAndWhateverThePauses) {
    struct Owner {
        TimerWheel<Owner>::Timer timer{this};
        Time deadline = never;
    };
    std::mt19937 random{1};
    TimerWheel<Owner> wheel;
    std::deque<Owner> owners(50);
    Time now{1s};
    unsigned fired = 0;
    for (int step = 0; step < 20000; ++step) {
        Owner& chosen = owners[random() % owners.size()];
        if (random() % 20 == 0) { wheel.set(chosen.timer, chosen.deadline = now + 1us * (1 << random() % 16)); }
        now += random() % 1000 == 0 ? 30ms : 1us * (random() % 20);
        wheel.advance(now, [&](Owner& owner) {
            if (now < owner.deadline) { return wheel.set(owner.timer, owner.deadline); }
            owner.deadline = never;
            ++fired;
        });
        for (const Owner& owner : owners) { ASSERT_GT(owner.deadline, now - 9us); }
    }
    EXPECT_GT(fired, 500U);
}

TEST(Quiescence, WaitsForAnOpenSectionAndNotForAnIdleReader) {
    must(Quiescence::enable());
    Quiescence quiescence;
    Quiescence::Reader& reader = quiescence.add_reader();
    quiescence.wait();

    std::atomic<bool> returned{false};
    std::jthread waiter;
    {
        const Quiescence::Section section{reader};
        waiter = std::jthread{[&] { quiescence.wait(), returned = true; }};
        std::this_thread::sleep_for(20ms);
        EXPECT_FALSE(returned);
    }
    waiter.join();
    EXPECT_TRUE(returned);
}

TEST(Clocks, KeepTimeWithTheSystems) {
    Clock::now();
    const auto outer_start = std::chrono::steady_clock::now();
    const Time start = Clock::now();
    std::this_thread::sleep_for(50ms);
    const Duration ours = Clock::now() - start;
    EXPECT_GT(ours, 49ms);
    EXPECT_LT(ours, (std::chrono::steady_clock::now() - outer_start) * 102 / 100);
}

TEST(Buffers, AreZeroedAlignedAndRefusedWhenImpossible) {
    const Buffer buffer = must(Buffer::allocate(3 << 20, 0));
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % (2 << 20), 0U);
    EXPECT_EQ(std::ranges::count(buffer.bytes(), std::byte{0}), 3 << 20);
    int node = -1;
    if (get_mempolicy(&node, nullptr, 0, buffer.data(), MPOL_F_NODE | MPOL_F_ADDR) == 0) { EXPECT_EQ(node, 0); }
    EXPECT_EQ(Buffer::allocate(0).error().code, std::errc::invalid_argument);
    EXPECT_EQ(Buffer::allocate(SIZE_MAX).error().code, std::errc::invalid_argument);
    EXPECT_EQ(Buffer::allocate(1, 9999).error().code, std::errc::invalid_argument);
}

TEST(Buffers, LeaveOtherThreadsMappingsAlone) {
    const std::jthread allocator{[](const std::stop_token& stop) {
        while (!stop.stop_requested()) { must(Buffer::allocate(1)); }
    }};
    constexpr std::size_t size = 3 << 20;
    std::vector<void*> ours;
    for (const Time end = Clock::now() + std::chrono::milliseconds{200}; Clock::now() < end && ours.size() < 10'000;) {
        ours.push_back(mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        for (const Time later = Clock::now() + std::chrono::microseconds{10}; Clock::now() < later;) {}
    }
    const auto is_whole = [](void* each) { return msync(each, size, MS_ASYNC) == 0; };
    EXPECT_TRUE(std::all_of(ours.begin(), ours.end(), is_whole));
    for (void* const each : ours) { munmap(each, size); }
}

TEST(Buffers, TakeReservedHugepagesExactlyWhenSomeAreFree) {
    std::size_t free_pages = 0;
    std::size_t promised = 0;
    std::ifstream{"/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages"} >> free_pages;
    std::ifstream{"/sys/kernel/mm/hugepages/hugepages-2048kB/resv_hugepages"} >> promised;
    EXPECT_EQ(must(Buffer::allocate(1)).on_hugepages(), free_pages > promised);
}

TEST(CommandLines, AreSortedByWhoReadsEachPart) {
    const CommandLine line = must(CommandLine::split(Words{"app", "-l", "0", "--vdev", "net_null0", "--vdev",
                                                           "rdma_a,x=1", "--vdev=rdma_b", "--", "--vdev=rdma_c"}));
    EXPECT_EQ(line.eal, (Words{"app", "-l", "0", "--vdev", "net_null0"}));
    EXPECT_EQ(line.devices, (Words{"rdma_a,x=1", "rdma_b"}));
    EXPECT_EQ(line.program, (Words{"app", "--vdev=rdma_c"}));
}

TEST(CommandLines, FallBackToOrdinaryPagesUnlessTheUserChoseTheMemory) {
    CommandLine line = must(CommandLine::split(Words{"app", "--in-memory", "-m", "64"}));
    EXPECT_FALSE(line.choose_memory(true));
    EXPECT_TRUE(line.choose_memory(false));
    EXPECT_EQ(line.eal, (Words{"app", "--no-shconf", "--no-huge", "-m", "64"}));

    line = must(CommandLine::split(Words{"app", "--in-memory", "--no-huge"}));
    EXPECT_TRUE(line.choose_memory(true));
    EXPECT_EQ(line.eal, (Words{"app", "-m", "1024", "--no-shconf", "--no-huge"}));

    const Words chosen{"app", "--huge-dir=/mnt/huge"};
    line = must(CommandLine::split(chosen));
    EXPECT_FALSE(line.choose_memory(false));
    EXPECT_EQ(line.eal, chosen);
}

}  // namespace
}  // namespace rpdk
