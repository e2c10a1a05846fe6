// The device and its ports, and the lifetimes of the objects made from it.

#include <algorithm>
#include <random>
#include <set>

#include "fixture.hpp"

namespace rpdk::conformance {
namespace {

using Devices = Fixture;
using Ports = Fixture;
using Lifetimes = Fixture;

TEST_F(Devices, ReportAttributesThatAgreeWithTheirCapabilities) {
    const ibv_device_attr& attributes = info().attributes;
    EXPECT_FALSE(info().name.empty());
    EXPECT_NE(attributes.node_guid, 0U);
    EXPECT_GE(attributes.phys_port_cnt, 1);
    EXPECT_GT(std::min({attributes.max_qp, attributes.max_cq, attributes.max_mr, attributes.max_pd}), 0);
    EXPECT_GE(attributes.max_mr_size, info().max_message);
    EXPECT_EQ(attributes.atomic_cap != IBV_ATOMIC_NONE, supported(Capability::atomics));
    EXPECT_EQ(attributes.max_srq > 0, supported(Capability::srq));
    EXPECT_EQ(attributes.max_ah > 0, supported(Capability::ud));
    EXPECT_EQ(attributes.max_mcast_grp > 0, supported(Capability::multicast));
    EXPECT_EQ(attributes.max_mw > 0, supported(IBV_MW_TYPE_1) || supported(IBV_MW_TYPE_2));
    EXPECT_EQ((attributes.device_cap_flags & IBV_DEVICE_SRQ_RESIZE) != 0, supported(Capability::srq_resize));
}

TEST_F(Devices, NameEachCounterOnceAndNeverCountDown) {
    const std::vector<CounterValue> before = near.device.counters();
    join();
    deliver(near, far);
    const std::vector<CounterValue> after = near.device.counters();
    ASSERT_FALSE(before.empty());
    ASSERT_EQ(after.size(), before.size());
    std::set<std::string_view> names;
    for (std::size_t index = 0; index < after.size(); ++index) {
        EXPECT_TRUE(names.insert(after[index].name).second) << after[index].name;
        EXPECT_GE(after[index].value, before[index].value) << after[index].name;
    }
}

TEST_F(Devices, ConnectTwoOfTheirOwnQueuePairs) {
    NEEDS(Capability::loopback);
    End sibling{rig().near};
    connect(near, sibling);
    deliver(near, sibling, End::memory_size);
    deliver(sibling, near);
}

TEST_F(Ports, CountFromOne) {
    const std::uint8_t count = info().attributes.phys_port_cnt;
    for (std::uint8_t number = 1; number <= count; ++number) {
        const ibv_port_attr port = must(near.device.query_port(number));
        EXPECT_GE(port.active_mtu, IBV_MTU_256);
        EXPECT_LE(port.active_mtu, port.max_mtu);
        EXPECT_EQ(port.max_msg_sz, info().max_message);
    }
    for (const int number : {0, count + 1}) {
        EXPECT_TRUE(refused(near.device.query_port(number)));
        EXPECT_TRUE(refused(near.device.query_gid(number, 0)));
        EXPECT_TRUE(refused(near.device.query_pkey(number, 0)));
    }
}

TEST_F(Ports, HaveTheirAddressAmongTheirGids) {
    const int length = must(near.device.query_port()).gid_tbl_len;
    std::set<IpAddress> addresses;
    for (int index = 0; index < length; ++index) {
        const auto entry = near.device.query_gid(1, index);
        if (!entry) { continue; }  // A table may have empty slots.
        EXPECT_EQ(entry->gid_index, static_cast<std::uint32_t>(index));
        EXPECT_EQ(entry->port_num, 1U);
        addresses.insert(IpAddress::from_gid(entry->gid));
    }
    EXPECT_TRUE(addresses.contains(near.address));
    EXPECT_TRUE(refused(near.device.query_gid(1, length)));
}

TEST_F(Ports, AreFullMembersOfTheDefaultPartition) {
    NEEDS(IBV_TRANSPORT_IB);
    EXPECT_EQ(must(near.device.query_pkey(1, 0)), 0xffff);
    EXPECT_TRUE(refused(near.device.query_pkey(1, must(near.device.query_port()).pkey_tbl_len)));
}

TEST_F(Ports, GiveAPathFromTheirOwnGidToThePeers) {
    NEEDS(IBV_TRANSPORT_IB);
    const ibv_ah_attr path = must(near.device.path_to(far.address));
    EXPECT_TRUE(path.is_global);
    EXPECT_GT(path.grh.hop_limit, 0);
    EXPECT_EQ(IpAddress::from_gid(path.grh.dgid), far.address);
    EXPECT_EQ(IpAddress::from_gid(must(near.device.query_gid(path.port_num, path.grh.sgid_index)).gid), near.address);
    EXPECT_FALSE(near.device.path_to({}));
}

TEST_F(Ports, SetAndClearCapabilityFlags) {
    NEEDS(Capability::port_modify);
    const auto flags = [&] { return must(near.device.query_port()).port_cap_flags; };
    const std::uint32_t before = flags();
    must(near.device.modify_port(1, {.set_capabilities = IBV_PORT_DEVICE_MGMT_SUP}));
    EXPECT_EQ(flags(), before | IBV_PORT_DEVICE_MGMT_SUP);
    must(near.device.modify_port(1, {.clear_capabilities = IBV_PORT_DEVICE_MGMT_SUP}));
    EXPECT_EQ(flags(), before & ~IBV_PORT_DEVICE_MGMT_SUP);
    EXPECT_TRUE(refused(near.device.modify_port(0, {})));
}

TEST_F(Ports, AnnounceGoingDownAndComingUp) {
    NEEDS(Capability::port_modify);
    {
        const Outage outage{far.device};
        EXPECT_EQ(await_event(IBV_EVENT_PORT_ERR, nullptr).number, 1U);
        EXPECT_TRUE(no_event(IBV_EVENT_PORT_ACTIVE, nullptr));
    }
    EXPECT_EQ(await_event(IBV_EVENT_PORT_ACTIVE, nullptr).number, 1U);
    EXPECT_EQ(must(far.device.query_port()).state, IBV_PORT_ACTIVE);
}

TEST_F(Ports, CarryNothingWhileDownAndAConnectionOutlivesThat) {
    NEEDS(Capability::port_modify);
    near.options.ack_timeout = 15;  // 134 ms, for each of eight tries.
    join();
    {
        const Outage outage{far.device};
        must(near.qp.post(near.request(IBV_WR_RDMA_WRITE, 5000, far.sink.remote())));
        EXPECT_TRUE(near.no_completion());
        EXPECT_TRUE(far.sink.untouched());
    }
    near.expect(IBV_WC_SUCCESS);
    deliver(far, near);
    EXPECT_TRUE(far.sink.holds_only(near.sent(5000)));
}

TEST_F(Lifetimes, AQueuePairKeepsItsDomainAndItsCompletionQueue) {
    join();
    far.pd.reset();
    far.cq.reset();
    EXPECT_FALSE(far.pd);
    EXPECT_EQ(near.perform(IBV_WR_RDMA_READ, 64, far.source.remote()), IBV_WC_SUCCESS);
    EXPECT_TRUE(near.sink.holds_only(far.sent(64)));
}

TEST_F(Lifetimes, AMovedOwnerIsEmptyAndItsObjectLivesOn) {
    join();
    QueuePair moved = std::move(near.qp);
    EXPECT_FALSE(near.qp);
    near.qp = std::move(moved);
    deliver(near, far);
}

TEST_F(Lifetimes, AnObjectsEventsGoWithIt) {
    join();
    must(near.cq.arm());
    deliver(near, far);
    near.connection.reset();
    near.qp.reset();
    near.cq.reset();
    EXPECT_TRUE(no_event(event_completion, &near));
}

TEST_F(Lifetimes, EndInAnyOrderWithWorkInFlight) {
    std::minstd_rand random{1};
    for (int round = 0; round < 100; ++round) {
        SCOPED_TRACE(round);
        End client{rig().near};
        End server{rig().far};
        SharedReceiveQueue srq;
        if (round % 2 == 0 && supported(Capability::srq)) {
            srq = must(server.pd.create_srq(server.worker));
            server.config.srq = &srq;
        }
        Listener listener = must(server.device.listen({server.address}));
        connect(client, server, listener);
        for (int batch = 0; batch < 8; ++batch) {
            const ReceiveRequest receive{.local = server.sink.whole()};
            must(srq ? srq.post_receive(receive) : server.qp.post_receive(receive));
            must(client.qp.enqueue(client.request(IBV_WR_SEND, End::memory_size)));
            must(client.qp.enqueue(client.request(IBV_WR_RDMA_READ, End::memory_size, server.source.remote())));
        }
        client.qp.submit();

        std::vector<std::function<void()>> endings;
        const auto end_each = [&](auto&... owners) { (endings.push_back([&owners] { owners.reset(); }), ...); };
        end_each(srq, listener);
        for (End* end : {&client, &server}) {
            end_each(end->pd, end->cq, end->qp, end->connection, end->source.region, end->sink.region);
        }
        std::shuffle(endings.begin(), endings.end(), random);
        for (const auto& ending : endings) {
            ending();
            (random() % 2 == 0 ? client : server).worker.poll();
        }
    }
    join();
    deliver(near, far);
}

}  // namespace
}  // namespace rpdk::conformance
