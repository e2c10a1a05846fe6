// What the transport does about one chosen fault, and how long it takes in virtual time.

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "ib/retry_timer.hpp"
#include "network.hpp"

namespace rpdk::sim {
namespace {

struct Pair {
    Pair(const Device& left, const Device& right, const Terms& terms = {}, ibv_qp_type type = IBV_QPT_RC)
        : a{left, type}, b{right, type} {
        join(a, b, terms);
    }

    void post(ibv_wr_opcode opcode, std::uint32_t length) {
        End& source = opcode == IBV_WR_RDMA_READ ? b : a;
        for (std::uint32_t i = 0; i < length; ++i) { source.memory[i] = static_cast<std::byte>(i % 251 + 1); }
        must(a.qp.post(a.request(opcode, length, b)));
    }

    /// Polls both.
    bool has_completed(std::size_t count = 1) {
        a.poll();
        b.poll();
        return a.completions.size() >= count;
    }

    End a;
    End b;
};

class Recovery : public testing::Test {
protected:
    /// Returns how long it took.
    Duration finish(Pair& pair, std::size_t count = 1) {
        const Time start = network.now();
        if (!network.run([&] { return pair.has_completed(count); })) { Caller{}.give_up("it never completed"); }
        return network.now() - start;
    }

    void idle(Pair& pair, Duration time = 1ms) {
        network.run([&] { return pair.has_completed(SIZE_MAX); }, time);
    }

    /// Loses these packets, counted from 0 over both directions.
    void lose(const std::vector<unsigned>& positions) {
        network.tap = [positions, next = 0U](const Flight&) mutable {
            return std::ranges::count(positions, next++) == 0;
        };
    }

    Network network;
    Device left = network.add_host();
    Device right = network.add_host();
};

TEST_F(Recovery, AnyTwoLostPacketsCostFarLessThanATimeout) {
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
        for (unsigned first = 0; first < 8; ++first) {
            for (unsigned second = first; second < 14; ++second) {
                SCOPED_TRACE(testing::Message() << "opcode " << opcode << ", losing " << first << " and " << second);
                Pair pair{left, right};
                pair.b.post_receive(5000);
                lose({first, second});
                pair.post(opcode, 5000);
                EXPECT_LT(finish(pair), 1ms);
                EXPECT_EQ(pair.a.completions.front().status, IBV_WC_SUCCESS);
                EXPECT_TRUE(pair.a.memory == pair.b.memory);
            }
        }
    }
    EXPECT_EQ(count_of(left, "retry_timeout"), 0U);
}

TEST_F(Recovery, AGapGetsOneNakThatNamesIt) {
    Pair pair{left, right, {.psn = 100}};
    std::vector<std::uint32_t> naks;
    network.tap = [&, lost = false](const Flight& flight) mutable {
        const ib::Packet packet = flight.packet();
        if (packet.operation() == ib::Operation::ack &&
            ib::Aeth::kind.get(packet.extension<ib::Aeth>().word) == ib::Aeth::nak) {
            naks.push_back(packet.sequence());
        }
        return packet.is_response() || (packet.sequence() & 0xffffff) != 107 || std::exchange(lost, true);
    };
    pair.post(IBV_WR_RDMA_WRITE, 60 * 1024);
    finish(pair);
    EXPECT_EQ(naks, std::vector<std::uint32_t>{107});
    EXPECT_EQ(count_of(left, "retry_sequence_nak"), 1U);
}

TEST_F(Recovery, OneAckAnswersABurst) {
    Pair pair{left, right};
    unsigned acks = 0;
    network.tap = [&](const Flight& flight) { return acks += flight.packet().is_response() ? 1 : 0, true; };
    for (int i = 0; i < 32; ++i) { must(pair.a.qp.enqueue(pair.a.request(IBV_WR_RDMA_WRITE, 8, pair.b))); }
    pair.a.qp.submit();
    finish(pair, 32);
    EXPECT_EQ(acks, 1U);
}

TEST_F(Recovery, AReplyGoesAheadOfTheAck) {
    Pair pair{left, right};
    pair.b.post_receive(8);
    pair.post(IBV_WR_SEND, 8);
    ASSERT_TRUE(network.run([&] { return pair.b.poll(), !pair.b.completions.empty(); }));
    std::vector<ib::Operation> sent;
    network.tap = [&](const Flight& flight) { return sent.push_back(flight.packet().operation()), true; };
    must(pair.b.qp.post(pair.b.request(IBV_WR_RDMA_WRITE, 8, pair.a)));
    pair.b.poll();
    EXPECT_EQ(sent, (std::vector{ib::Operation::write, ib::Operation::ack}));
}

TEST_F(Recovery, AQpThatIsDestroyedStillAcknowledgesWhatItDelivered) {
    Pair pair{left, right};
    pair.b.post_receive(8);
    pair.post(IBV_WR_SEND, 8);
    ASSERT_TRUE(network.run([&] { return pair.b.poll(), !pair.b.completions.empty(); }));
    pair.b.qp.reset();
    finish(pair);
    EXPECT_EQ(pair.a.completions.front().status, IBV_WC_SUCCESS);
}

TEST_F(Recovery, ADeadPeerFailsTheQpExactlyWhenItsTimeoutAndRetriesSay) {
    network.faults.loss = 1;
    for (const std::uint8_t retries : {0, 1, 7}) {
        Pair pair{left, right, {.timeout = 12, .retry_count = retries}};
        pair.post(IBV_WR_RDMA_WRITE, 8);
        pair.post(IBV_WR_RDMA_READ, 8);
        const Duration took = finish(pair, 2);
        const Duration due = (retries + 1) * ib::timeout_of(12);
        EXPECT_GE(took, due);
        EXPECT_LT(took, due + due / 50);
        EXPECT_EQ(pair.a.completions[0].status, IBV_WC_RETRY_EXC_ERR);
        EXPECT_EQ(pair.a.completions[1].status, IBV_WC_WR_FLUSH_ERR);
    }
}

TEST_F(Recovery, ProbesStopOnceASlowPeerHasBeenMeasured) {
    Pair pair{left, right, {.timeout = 18}};
    std::uint64_t probes = 0;
    for (std::size_t round = 1; round <= 10; ++round) {
        probes = count_of(left, "retry_probe");
        pair.post(IBV_WR_RDMA_WRITE, 8);
        network.run([&] { return pair.a.poll(), false; }, 5ms);
        finish(pair, round);
    }
    EXPECT_GT(probes, 0U);
    EXPECT_EQ(count_of(left, "retry_probe"), probes);
}

TEST_F(Recovery, WithNoTimeoutAQpOutlastsAnyPartition) {
    Pair pair{left, right, {.timeout = 0, .retry_count = 0}};
    network.faults.loss = 1;
    pair.post(IBV_WR_RDMA_WRITE, 8);
    idle(pair, 20s);
    network.faults.loss = 0;
    EXPECT_LT(finish(pair), 200ms);
    EXPECT_EQ(pair.a.completions.front().status, IBV_WC_SUCCESS);
}

TEST_F(Recovery, RnrWaitsAsLongAndAsOftenAsItIsTold) {
    Pair pair{left, right, {.rnr_retry = 3, .rnr_delay = 14}};
    pair.post(IBV_WR_SEND, 8);
    const Duration took = finish(pair);
    EXPECT_GE(took, 3 * 1280us);
    EXPECT_LT(took, 4 * 1280us);
    EXPECT_EQ(pair.a.completions.front().status, IBV_WC_RNR_RETRY_EXC_ERR);
    EXPECT_EQ(count_of(right, "tx_rnr_naks"), 4U);
}

TEST_F(Recovery, AFenceHoldsAWriteUntilTheReadHasItsData) {
    Pair pair{left, right};
    lose({1});  // So that the READ is executed again, later.
    pair.post(IBV_WR_RDMA_READ, 8);
    SendRequest write = pair.a.request(IBV_WR_RDMA_WRITE, 8, pair.b);
    write.flags |= IBV_SEND_FENCE;
    write.local = pair.a.region.slice(100, 8);
    must(pair.a.qp.post(write));
    finish(pair, 2);
    EXPECT_EQ(pair.a.memory[0], std::byte{1});
    EXPECT_EQ(pair.b.memory[0], std::byte{0});
}

TEST_F(Recovery, ALateCopyOfAReadWhoseKeyIsGoneEndsNothing) {
    Pair pair{left, right};
    std::optional<Flight> copy;
    network.tap = [&](const Flight& flight) { return copy = copy.value_or(flight), true; };
    pair.post(IBV_WR_RDMA_READ, 8);
    finish(pair);
    pair.b.region.reset();
    network.send(*copy);
    idle(pair);
    EXPECT_EQ(count_of(right, "rx_drop_access"), 1U);
    EXPECT_EQ(pair.a.qp.state(), IBV_QPS_RTS);
    EXPECT_EQ(pair.b.qp.state(), IBV_QPS_RTS);
}

TEST_F(Recovery, AUcMessageThatLosesAPacketIsDroppedAndItsReceiveReused) {
    for (unsigned lost = 0; lost < 3; ++lost) {
        Pair pair{left, right, {}, IBV_QPT_UC};
        pair.b.post_receive(4000);
        lose({lost});
        pair.post(IBV_WR_SEND, 3000);
        pair.post(IBV_WR_SEND, 2500);
        idle(pair);
        ASSERT_EQ(pair.b.completions.size(), 1U);
        EXPECT_EQ(pair.b.completions.front().byte_len, 2500U);
    }
}

/// Tracks the most data packets that have been on the wire at once.
class Window : public Recovery {
protected:
    Window() {
        network.tap = [this](Flight& flight) {
            if (!flight.packet().has(ib::OpcodeInfo::payload)) { return true; }
            flight.congested = marking;
            std::erase_if(on_the_wire, [this](Time sent) { return network.now() - sent >= 2 * Network::latency; });
            on_the_wire.push_back(network.now());
            most = std::max(most, on_the_wire.size());
            return true;
        };
    }

    std::vector<Time> on_the_wire;
    std::size_t most = 0;
    bool marking = false;
};

TEST_F(Window, BoundsWhatAllOfAWorkersQpsHaveInFlight) {
    const Device narrow = network.add_host(64);
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
        Pair pair{narrow, right};
        most = 0;
        pair.post(opcode, 1 << 20);
        finish(pair);
        EXPECT_EQ(most, 64U);
    }
    Pair first{narrow, right};
    Pair second{narrow, right};
    first.post(IBV_WR_RDMA_WRITE, 1 << 20);
    second.post(IBV_WR_RDMA_WRITE, 1 << 20);
    idle(first, 50us);
    most = 0;
    idle(first, 100us);
    EXPECT_LE(most, 66U);
    EXPECT_GE(most, 60U);
}

TEST_F(Window, ShrinksUnderCongestionMarksAndGrowsBack) {
    Pair pair{left, right};
    const auto widest_while_writing = [&](std::size_t messages) {
        for (std::size_t i = 0; i < messages; ++i) {
            most = 0;
            pair.post(IBV_WR_RDMA_WRITE, 1 << 20);
            finish(pair, pair.a.completions.size() + 1);
        }
        return most;
    };
    EXPECT_EQ(widest_while_writing(2), 256U);
    marking = true;
    EXPECT_LE(widest_while_writing(3), 16U);
    EXPECT_GT(count_of(left, "rx_cnps"), 0U);
    EXPECT_EQ(count_of(left, "tx_retransmits"), 0U);
    marking = false;
    EXPECT_GE(widest_while_writing(4), 64U);
}

TEST_F(Window, BoundsTheReadsOfManyQpsTogether) {
    std::deque<Pair> pairs;
    for (int i = 0; i < 32; ++i) { pairs.emplace_back(left, right).post(IBV_WR_RDMA_READ, 1 << 20); }
    idle(pairs.front(), 200us);
    most = 0;
    idle(pairs.front(), 200us);
    EXPECT_LE(most, 256U);
    EXPECT_GE(most, 128U);
}

TEST_F(Recovery, ALongReadFromAnotherStackIsAnsweredMoreSlowlyAfterCnps) {
    constexpr std::uint32_t length = 1 << 20;
    const auto time_to_answer = [&](unsigned cnps) {
        Pair pair{left, right};
        const auto send = [&](std::uint8_t opcode, const auto& header) {
            Flight flight{address_of(left), address_of(right), std::vector<std::byte>(sizeof(ib::Bth) + sizeof header)};
            store(ib::BthFields{.opcode = opcode, .pkey = 0xffff, .qp = pair.b.qp.number()}.write(flight.bytes.data()),
                  header);
            network.send(flight);
        };
        unsigned responses = 0;
        network.tap = [&](const Flight& flight) { return flight.to == address_of(right) || (++responses, false); };
        for (unsigned i = 0; i < cnps; ++i) { send(ib::cnp_opcode, std::array<std::byte, ib::cnp_reserved_bytes>{}); }
        send(ib::read_request, ib::Reth{pair.b.region.address(), pair.b.region.remote_key(), length});
        const Time start = network.now();
        EXPECT_TRUE(network.run([&] { return pair.b.poll(), responses == length / 1024; }));
        return network.now() - start;
    };
    EXPECT_LT(time_to_answer(0), 50us);
    EXPECT_GT(time_to_answer(4), 500us);
}

TEST_F(Recovery, QpsThatWaitForAReceiverLeaveTheWindowToOthers) {
    Pair live{left, right};
    live.post(IBV_WR_RDMA_WRITE, 1 << 20);
    const Duration alone = finish(live);
    std::deque<Pair> waiting;
    for (int i = 0; i < 32; ++i) { waiting.emplace_back(left, right, Terms{.rnr_delay = 20}).post(IBV_WR_SEND, 8); }
    idle(live);
    live.post(IBV_WR_RDMA_WRITE, 1 << 20);
    EXPECT_LE(finish(live, 2), alone);
}

TEST_F(Recovery, APauseInOurOwnPollingSpendsNoRetry) {
    std::deque<Pair> pairs;
    for (int i = 0; i < 64; ++i) {
        pairs.emplace_back(left, right, Terms{.retry_count = 0}).post(IBV_WR_RDMA_WRITE, 8);
    }
    network.run([&] { return pairs.front().b.poll(), false; }, 100ms);
    for (Pair& pair : pairs) {
        finish(pair);
        EXPECT_EQ(pair.a.completions.front().status, IBV_WC_SUCCESS);
    }
}

TEST_F(Recovery, ADroppedMessageLeavesItsReceiveInTheSrq) {
    for (const ibv_qp_type type : {IBV_QPT_UC, IBV_QPT_UD}) {
        End sender{left, type};
        End first{right, type};
        SharedReceiveQueue srq = must(first.pd.create_srq(must(right.worker())));
        End second{right, type};
        End other_sender{left, type};
        first.qp = must(first.pd.create_qp({.type = type, .send_cq = &first.cq, .srq = &srq}));
        second.qp = must(first.pd.create_qp({.type = type, .send_cq = &first.cq, .srq = &srq}));
        join(sender, first);
        join(other_sender, second);
        must(srq.post_receive({.local = first.region.slice(0, 100)}));
        const auto send = [&](End& from, const End& to, std::uint32_t length) {
            const AddressHandle handle = must(from.pd.create_address_handle(must(left.path_to(address_of(right)))));
            must(from.qp.post(
                {.local = from.region.slice(0, length), .destination = handle.to(to.qp.number(), End::qkey)}));
        };
        send(sender, first, 200);
        send(other_sender, second, 8);
        ASSERT_TRUE(network.run([&] { return first.poll(), !first.completions.empty(); }, 1ms));
        EXPECT_EQ(first.completions.front().qp_num, second.qp.number());
    }
    EXPECT_EQ(count_of(right, "rx_drop_too_long"), 2U);
}

TEST_F(Recovery, TwoWritersShareATargetThroughLossReorderingAndDuplicates) {
    constexpr std::uint32_t rounds = 200;
    constexpr std::uint32_t length = 30'000;
    const Device third = network.add_host();
    Pair first{left, right};
    Pair second{third, right};
    std::uint64_t sum = 0;
    const auto share_sum = [&](const Pair& pair) {
        return must(pair.b.pd.register_memory(std::as_writable_bytes(std::span{&sum, 1}),
                                              IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC));
    };
    const std::array sums{share_sum(first), share_sum(second)};
    network.faults = {.loss = 0.01, .duplication = 0.01, .reordering = 0.01};

    for (std::uint32_t round = 1; round <= rounds; ++round) {
        for (Pair* const pair : {&first, &second}) {
            std::fill_n(pair->b.memory.begin(), length, std::byte{});
            pair->post(IBV_WR_RDMA_WRITE, length);
            must(pair->a.qp.post({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                                  .flags = IBV_SEND_SIGNALED,
                                  .local = pair->a.region.slice(length, 8),
                                  .remote = sums[pair == &first ? 0 : 1].remote(),
                                  .atomic = {1}}));
        }
        ASSERT_TRUE(network.run(
            [&] { return second.a.poll(), first.has_completed(2 * round) && second.has_completed(2 * round); }));
        for (const Pair* const pair : {&first, &second}) {
            ASSERT_EQ(pair->a.completions.back().status, IBV_WC_SUCCESS);
            ASSERT_EQ(std::memcmp(pair->a.memory.data(), pair->b.memory.data(), length), 0);
        }
    }
    EXPECT_EQ(sum, 2 * rounds);
    EXPECT_GT(count_of(left, "tx_retransmits"), 0U);
    EXPECT_GT(count_of(third, "tx_retransmits"), 0U);
}

TEST_F(Recovery, ADeadPeerDoesNotHoldUpALiveOne) {
    Pair live{left, right};
    live.post(IBV_WR_RDMA_WRITE, 1 << 20);
    const Duration alone = finish(live);

    const Device dead = network.add_host();
    Pair stuck{left, dead};
    network.tap = [to = address_of(dead)](const Flight& flight) { return flight.to != to; };
    stuck.post(IBV_WR_RDMA_WRITE, 1 << 20);
    live.post(IBV_WR_RDMA_WRITE, 1 << 20);
    EXPECT_LT(finish(live, 2), 2 * alone);
}

}  // namespace
}  // namespace rpdk::sim
