// Several workers on one port.

#include <rte_flow.h>

#include <atomic>
#include <deque>
#include <thread>

#include "switch.hpp"

namespace rpdk::roce {
namespace {

/// A flow rule as the port would read it.
struct Rule {
    rte_flow_item_type network;
    std::uint16_t udp_port;
    std::int32_t offset;
    std::uint64_t value;
    std::uint64_t mask;
    std::uint16_t queue;
};

/// The rules that the stand-in below has accepted; no virtual port takes them.
std::vector<Rule>* accepted_rules = nullptr;

class Queues : public Switched, public testing::WithParamInterface<unsigned> {};

TEST_P(Queues, EveryWorkerGetsItsPacketsWhicheverQueueTheyArriveOn) {
    const Device left = open(0, "ip=192.0.2.1/24,workers=4", GetParam());
    const Device right = open(1, "ip=192.0.2.2/24,workers=4", GetParam());
    for (unsigned i = 0; i < 64; ++i) {
        End a{left, IBV_QPT_RC, i % 4, 8192};
        End b{right, IBV_QPT_RC, i / 4 % 4, 8192};
        const auto connections = connect(a, b);
        std::ranges::fill(a.memory, static_cast<std::byte>(i + 1));
        ASSERT_EQ(complete(a, b, a.request(IBV_WR_RDMA_WRITE, 8192, b)).status, IBV_WC_SUCCESS);
        ASSERT_EQ(a.memory, b.memory);
    }
}

TEST_P(Queues, ConnectionsAreMadeFromEverySourcePort) {
    const Device left = open(0, "ip=192.0.2.1/24,workers=4", GetParam());
    const Device right = open(1, "ip=192.0.2.2/24,workers=4", GetParam());
    for (std::uint16_t port = 50'000; port < 51'000; ++port) {
        tap = [port](Frame& frame, unsigned /*to*/) {
            if (frame.is_roce()) {
                store(frame.at(frame.link().payload) + 20, Be16{port});  // After the IPv4 header.
                frame.reseal();
            }
            return true;
        };
        End a{left, IBV_QPT_RC, port / 4U % 4, 64};
        End b{right, IBV_QPT_RC, port / 16U % 4, 64};
        const auto connections = connect(a, b);
        ASSERT_EQ(complete(a, b, a.request(IBV_WR_RDMA_WRITE, 64, b)).status, IBV_WC_SUCCESS) << port;
    }
}

TEST_P(Queues, EachMemberOfAGroupGetsOneCopyOnEitherHost) {
    const Device left = open(0, "ip=192.0.2.1/24,workers=4", GetParam());
    const Device right = open(1, "ip=192.0.2.2/24,workers=4", GetParam());
    const IpAddress group = IpAddress::v4({239, 1, 2, 3});
    std::deque<End> members;
    std::vector<End*> all;
    for (unsigned i = 0; i < 8; ++i) {
        End& member = members.emplace_back(i < 4 ? left : right, IBV_QPT_UD, i % 4, 4096);
        member.ready();
        must(member.qp.attach_multicast(group));
        member.post_receive(100);
        member.post_receive(100);
        all.push_back(&member);
    }
    End sender{left, IBV_QPT_UD, 3};
    sender.ready();
    const AddressHandle handle = must(sender.pd.create_address_handle(must(left.path_to(group))));
    must(sender.qp.post({.destination = handle.to(multicast_qp, End::qkey)}));
    settle(all);
    for (const End& member : members) { EXPECT_EQ(member.completions.size(), 1U); }
}

INSTANTIATE_TEST_SUITE_P(OneTwoOrFour, Queues, testing::Values(1, 2, 4));

TEST_F(Switched, PacketsForAWorkerThatIsNotPolledAreDroppedAndCounted) {
    End a{open(0, "ip=192.0.2.1/24"), IBV_QPT_UC};
    End idle{open(1, "ip=192.0.2.2/24"), IBV_QPT_UC, 1};
    End polled{idle.device};
    join(a, idle, {.mtu = IBV_MTU_256});
    settle();
    devices.clear();
    must(a.qp.post(a.request(IBV_WR_RDMA_WRITE, 1 << 19, idle)));
    await([&] { return count_of(idle.device, "drop_handover_full") != 0; }, {&a, &polled});
}

TEST_F(Switched, TwoLcoresMoveDataThroughOnePortAtOnce) {
    const Device left = open(0, "ip=192.0.2.1/24");
    const Device right = open(1, "ip=192.0.2.2/24");
    std::deque<End> ends;
    for (unsigned worker = 0; worker < 2; ++worker) {
        End& a = ends.emplace_back(left, IBV_QPT_RC, worker);
        join(a, ends.emplace_back(right, IBV_QPT_RC, worker), {.timeout = 18});
    }

    constexpr std::size_t rounds = 50;
    constexpr std::uint32_t length = 20000;
    std::array<std::size_t, 2> verified{};
    std::atomic<int> finished{0};
    const Time deadline = Clock::now() + 60s;
    eal().run_on_each_lcore([&](unsigned index) {
        End& a = ends[2 * index];
        End& b = ends[2 * index + 1];
        const auto turn = [&] {
            a.poll();
            b.poll();
            if (index == 0) { forward(); }
            std::this_thread::yield();
            return Clock::now() < deadline;
        };
        for (std::size_t round = 1; round <= rounds; ++round) {
            std::fill_n(a.memory.begin(), length, static_cast<std::byte>(2 * round + index));
            must(a.qp.post(a.request(IBV_WR_RDMA_WRITE, length, b)));
            while (a.completions.size() < round && turn()) {}
            verified[index] += a.memory == b.memory ? 1 : 0;
        }
        for (++finished; finished < 2 && turn();) {}
    });
    EXPECT_EQ(verified, (std::array{rounds, rounds}));
}

TEST_F(Switched, WhereThePortTakesFlowRulesEachPacketMatchesOneForItsWorker) {
    std::vector<Rule> rules;
    accepted_rules = &rules;
    const Device right = open(1, "ip=192.0.2.2/24,workers=4", 3);
    accepted_rules = nullptr;
    const Device left = open(0, "ip=192.0.2.1/24");
    ASSERT_EQ(rules.size(), 6U);

    for (unsigned worker = 0; worker < 4; ++worker) {
        End a{left};
        End b{right, IBV_QPT_RC, worker};
        join(a, b);
        carried.clear();
        complete(a, b, a.request(IBV_WR_RDMA_WRITE, 8, b));
        const Frame& frame =
            *std::ranges::find_if(carried, [](const Frame& each) { return each.carries(ib::Operation::write); });
        std::vector<unsigned> queues;
        for (const Rule& rule : rules) {
            if (rule.network == RTE_FLOW_ITEM_TYPE_IPV4 && rule.udp_port == ib::roce_udp_port &&
                (load<std::uint64_t>(&frame.roce().transport[rule.offset]) & rule.mask) == rule.value) {
                queues.push_back(rule.queue);
            }
        }
        EXPECT_EQ(queues, std::vector{worker % 3});
    }
}

}  // namespace
}  // namespace rpdk::roce

/// Stands in for DPDK's.
rte_flow* rte_flow_create(std::uint16_t /*port_id*/, const rte_flow_attr* /*attr*/, const rte_flow_item pattern[],
                          const rte_flow_action actions[], rte_flow_error* /*error*/) {
    using rpdk::roce::accepted_rules;
    if (accepted_rules == nullptr) { return nullptr; }
    const auto* const raw = static_cast<const rte_flow_item_raw*>(pattern[3].spec);
    EXPECT_EQ(raw->length, 8);
    const auto pattern_of = [](const rte_flow_item_raw* item) {
        return rpdk::load<std::uint64_t>(reinterpret_cast<const std::byte*>(item->pattern));
    };
    accepted_rules->push_back(
        {pattern[1].type, be16toh(static_cast<const rte_flow_item_udp*>(pattern[2].spec)->hdr.dst_port), raw->offset,
         pattern_of(raw), pattern_of(static_cast<const rte_flow_item_raw*>(pattern[3].mask)),
         static_cast<const rte_flow_action_queue*>(actions[0].conf)->index});
    return reinterpret_cast<rte_flow*>(accepted_rules);
}
