// What is particular to datagrams: address handles, the header prefix, Q_Keys, multicast and management datagrams.

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "fixture.hpp"

namespace rpdk::conformance {
namespace {

IpAddress destination_of(const ibv_ah_attr& path) { return IpAddress::from_gid(path.grh.dgid); }

class Datagrams : public Fixture {
protected:
    void SetUp() override {
        NEEDS(Capability::ud);
        join(IBV_QPT_UD);
    }

    /// Sends 100 bytes from near, and returns far's completion.
    ibv_wc exchange() {
        far.post_receive();
        EXPECT_EQ(near.perform(IBV_WR_SEND, 100), IBV_WC_SUCCESS);
        return far.expect(IBV_WC_SUCCESS);
    }

    /// Sends one from near that far must not get, and leaves far's receive posted.
    void expect_lost() {
        far.post_receive();
        EXPECT_EQ(near.perform(IBV_WR_SEND, 100), IBV_WC_SUCCESS);
        EXPECT_TRUE(far.no_completion());
        EXPECT_TRUE(far.sink.untouched());
    }

    void send_along(const ibv_ah_attr& path, std::uint32_t qp) {
        near.handle = must(near.pd.create_address_handle(path));
        near.destination = near.handle.to(qp, End::qkey);
    }
};

TEST_F(Datagrams, ArriveBehindTheirNetworkHeader) {
    ibv_ah_attr path = near.attributes.ah_attr;
    path.grh.hop_limit = 33;
    path.grh.traffic_class = 0x68;
    send_along(path, far.qp.number());
    const ibv_wc received = exchange();
    EXPECT_EQ(received.byte_len, grh_bytes + 100);
    EXPECT_EQ(received.src_qp, near.qp.number());
    EXPECT_TRUE(received.wc_flags & IBV_WC_GRH);

    std::array<std::uint8_t, grh_bytes> header{};
    std::memcpy(header.data(), far.sink.bytes().data(), grh_bytes);
    const auto holds = [&](std::size_t offset, const auto& bytes) {
        return std::equal(bytes.begin(), bytes.end(), &header[offset]);
    };
    constexpr std::uint8_t dscp = 0xfc;  // The rest of the traffic class is ECN, which the driver may set.
    if (far.address.is_v4() && must(near.device.query_gid(1, path.grh.sgid_index)).gid_type == IBV_GID_TYPE_ROCE_V2) {
        EXPECT_EQ(header[20], 0x45);
        EXPECT_EQ(header[21] & dscp, 0x68);
        EXPECT_EQ(header[28], 33);
        EXPECT_TRUE(holds(32, near.address.v4_octets()));
        EXPECT_TRUE(holds(36, far.address.v4_octets()));
    } else {
        EXPECT_EQ(header[0] >> 4, 6);
        EXPECT_EQ((header[0] << 4 | header[1] >> 4) & dscp, 0x68);
        EXPECT_EQ(header[7], 33);
        EXPECT_TRUE(holds(8, near.address.bytes));
        EXPECT_TRUE(holds(24, far.address.bytes));
    }
}

TEST_F(Datagrams, AreAnsweredAlongTheReplyPath) {
    const ibv_wc received = exchange();
    const ibv_ah_attr back = must(far.device.reply_path(1, received, far.sink.bytes().first<grh_bytes>()));
    EXPECT_EQ(destination_of(back), near.address);
    EXPECT_EQ(back.grh.sgid_index, far.attributes.ah_attr.grh.sgid_index);
    far.handle = must(far.pd.create_address_handle(back));
    far.destination = far.handle.to(received.src_qp, End::qkey);
    deliver(far, near);
}

TEST_F(Datagrams, HaveNoReplyPathInAHeaderOfRubbish) {
    const ibv_wc received = exchange();
    EXPECT_FALSE(far.device.reply_path(1, received, far.source.bytes().first<grh_bytes>()));
}

TEST_F(Datagrams, WithTheWrongQkeyAreDroppedAndCounted) {
    const auto violations = [&] { return must(far.device.query_port()).qkey_viol_cntr; };
    const std::uint32_t before = violations();
    near.destination.qkey ^= 1;
    expect_lost();
    EXPECT_EQ(violations(), before + 1);

    far.attributes.qkey = near.destination.qkey;
    must(far.qp.modify(far.attributes, IBV_QP_QKEY));
    deliver(near, far);
    if (supported(Capability::port_modify)) {
        must(far.device.modify_port(1, {.reset_violations = true}));
        EXPECT_EQ(violations(), 0U);
    }
}

TEST_F(Datagrams, CarryTheQpsOwnQkeyIfTheRequestsTopBitIsSet) {
    near.destination.qkey = 0x8000'0000;
    deliver(near, far);
}

TEST_F(Datagrams, ToAConnectedQpAreDropped) {
    NEEDS(IBV_TRANSPORT_IB);
    far.open(IBV_QPT_RC);
    far.aim_at(near);
    far.bring_up();
    near.aim_at(far);
    expect_lost();
    EXPECT_EQ(far.qp.state(), IBV_QPS_RTS);
}

TEST_F(Datagrams, AreNoLongerThanTheMtu) {
    const std::uint32_t mtu = mtu_bytes(must(near.device.query_port()).active_mtu);
    far.post_receive();
    EXPECT_EQ(near.perform(IBV_WR_SEND, mtu + 1), IBV_WC_LOC_LEN_ERR);
    EXPECT_TRUE(far.no_completion());
}

TEST_F(Datagrams, DoNotOverrunAReceiveThatLacksRoomForTheHeader) {
    must(far.qp.post_receive({.local = far.sink.slice(0, grh_bytes + 99)}));
    EXPECT_EQ(near.perform(IBV_WR_SEND, 100), IBV_WC_SUCCESS);
    settle();
    // Adapters differ on whether the datagram is dropped or the receive fails.
    ibv_wc entry{};
    EXPECT_TRUE(far.cq.poll({&entry, 1}).empty() || entry.status == IBV_WC_LOC_LEN_ERR);
    EXPECT_TRUE(far.sink.untouched_outside(0, grh_bytes + 99));
}

using HeavyDatagrams = Datagrams;

TEST_F(HeavyDatagrams, ToAVacantAddressCompleteAndLeaveTheQpUsable) {
    send_along(must(near.device.path_to(rig().vacant)), far.qp.number());
    expect_lost();
    near.aim_at(far);
    deliver(near, far);
}

using AddressHandles = Datagrams;

TEST_F(AddressHandles, GiveBackTheirPath) {
    ibv_ah_attr path = near.attributes.ah_attr;
    path.grh.flow_label = 0x12345;
    path.grh.traffic_class = 0x20;
    path.grh.hop_limit = 9;
    const auto fields = [](const ibv_ah_attr& a) {
        return std::tuple{destination_of(a).str(), a.grh.flow_label, a.grh.sgid_index, a.grh.hop_limit,
                          a.grh.traffic_class,     a.is_global,      a.port_num};
    };
    EXPECT_EQ(fields(must(near.pd.create_address_handle(path)).query()), fields(path));
}

TEST_F(AddressHandles, NeedAPortAndAGidThatExist) {
    std::array paths{near.attributes.ah_attr, near.attributes.ah_attr};
    paths[0].port_num = 0;
    paths[1].grh.sgid_index = std::min(must(near.device.query_port()).gid_tbl_len, 255);
    for (const ibv_ah_attr& path : paths) {
        EXPECT_TRUE(refused(near.pd.create_address_handle(path)));
        if (supported(Capability::address_handle_modify)) { EXPECT_TRUE(refused(near.handle.modify(path))); }
    }
    deliver(near, far);
}

TEST_F(AddressHandles, LeadElsewhereOnceModified) {
    NEEDS(Capability::address_handle_modify);
    send_along(must(near.device.path_to(rig().vacant)), far.qp.number());
    must(near.handle.modify(near.attributes.ah_attr));
    EXPECT_EQ(destination_of(near.handle.query()), far.address);
    deliver(near, far);
}

TEST_F(AddressHandles, OfAnotherDomainFailTheSend) {
    near.handle = must(must(near.device.create_pd()).create_address_handle(near.attributes.ah_attr));
    near.destination = near.handle.to(far.qp.number(), End::qkey);
    far.post_receive();
    EXPECT_EQ(near.perform(IBV_WR_SEND, 8), IBV_WC_LOC_QP_OP_ERR);
    EXPECT_TRUE(far.no_completion());
}

class Multicast : public Datagrams {
protected:
    void SetUp() override {
        NEEDS(Capability::multicast);
        join(IBV_QPT_UD);
        send_along(must(near.device.path_to(group)), multicast_qp);
    }

    void enrol(End& member) {
        member.open(IBV_QPT_UD);
        member.bring_up();
        must(member.qp.attach_multicast(group));
        member.post_receive();
    }

    void expect_one_copy(End& member) {
        EXPECT_EQ(member.expect(IBV_WC_SUCCESS).src_qp, near.qp.number());
        EXPECT_TRUE(same(member.sink.bytes(grh_bytes, 100), near.sent(100)));
        member.post_receive();
        EXPECT_TRUE(member.no_completion());
    }

    const IpAddress group = multicast_group();
};

TEST_F(Multicast, ReachesEachMemberOnceUntilItLeaves) {
    End second{rig().far};
    enrol(far);
    enrol(second);
    must(far.qp.attach_multicast(group));
    far.post_receive();
    EXPECT_EQ(near.perform(IBV_WR_SEND, 100), IBV_WC_SUCCESS);
    expect_one_copy(far);
    expect_one_copy(second);

    must(far.qp.detach_multicast(group));
    EXPECT_EQ(near.perform(IBV_WR_SEND, 100), IBV_WC_SUCCESS);
    expect_one_copy(second);
    EXPECT_TRUE(far.no_completion());
}

TEST_F(Multicast, ReachesMembersOnTheSendersDevice) {
    NEEDS(Capability::loopback);
    End sibling{rig().near};
    enrol(sibling);
    enrol(far);
    EXPECT_EQ(near.perform(IBV_WR_SEND, 100), IBV_WC_SUCCESS);
    expect_one_copy(sibling);
    expect_one_copy(far);
}

TEST_F(Multicast, PassesOverOtherGroupsAndDestroyedMembers) {
    IpAddress other = group;
    other.bytes[13] ^= 0x80;  // For IPv4, a group with the same Ethernet address.
    must(far.qp.attach_multicast(other));
    End gone{rig().far};
    enrol(gone);
    gone.qp.reset();
    expect_lost();
    EXPECT_TRUE(gone.sink.untouched());
}

TEST_F(Multicast, NeedsAGroupAndADatagramQp) {
    EXPECT_TRUE(refused(far.qp.attach_multicast(far.address)));
    EXPECT_TRUE(refused(far.qp.detach_multicast(group)));
    far.open(IBV_QPT_RC);
    EXPECT_TRUE(refused(far.qp.attach_multicast(group)));
}

class Mads : public Fixture {
protected:
    static constexpr std::uint8_t vendor_class = 0x09;

    void SetUp() override {
        NEEDS(Capability::management_datagrams);
        server = must(far.device.open_mad_agent(1, vendor_class));
        if (near.address != far.address) { own_client = must(near.device.open_mad_agent(1, vendor_class)); }
    }

    /// One port has one agent for the class, which then plays both parts.
    MadAgent& client() { return own_client ? own_client : server; }

    Mad make_mad(std::uint8_t management_class = vendor_class) {
        Mad mad{.path = must(near.device.path_to(far.address))};
        std::copy_n(pattern(mad_bytes).begin(), mad_bytes, mad.bytes.begin());
        mad.bytes[0] = std::byte{1};  // The base version.
        mad.bytes[1] = std::byte{management_class};
        mad.bytes[3] = std::byte{0x01};  // Get
        return mad;
    }

    static Mad await_mad(MadAgent& agent, Caller caller = {}) {
        std::optional<Mad> mad;
        await([&] { return (mad = agent.receive()).has_value(); }, caller);
        return *mad;
    }

    MadAgent server;
    MadAgent own_client;
};

TEST_F(Mads, AreAnsweredAlongThePathTheyCameBy) {
    const Mad request = make_mad();
    must(client().send(request));
    Mad answer = await_mad(server);
    EXPECT_TRUE(same(answer.bytes, request.bytes));
    EXPECT_EQ(destination_of(answer.path), near.address);

    answer.bytes[3] = std::byte{0x81};  // GetResp
    must(server.send(answer));
    EXPECT_TRUE(same(await_mad(client()).bytes, answer.bytes));
}

TEST_F(Mads, ReachOnlyTheAgentOfTheirClass) {
    MadAgent stranger = must(near.device.open_mad_agent(1, vendor_class + 1));
    must(stranger.send(make_mad(vendor_class + 1)));
    settle();
    EXPECT_FALSE(server.receive());
}

TEST_F(Mads, NeedTheBaseVersionAndTheAgentsClass) {
    EXPECT_TRUE(refused(client().send(make_mad(vendor_class + 1))));
    Mad mad = make_mad();
    mad.bytes[0] = std::byte{2};
    EXPECT_TRUE(refused(client().send(mad)));
}

TEST_F(Mads, HaveOneAgentForEachClass) {
    constexpr std::uint8_t connection_manager = 7;
    EXPECT_FALSE(far.device.open_mad_agent(1, connection_manager));
    EXPECT_FALSE(far.device.open_mad_agent(1, vendor_class));
    server.reset();
    EXPECT_TRUE(refused(far.device.open_mad_agent(0, vendor_class)));
    EXPECT_TRUE(far.device.open_mad_agent(1, vendor_class));
}

TEST_F(Mads, WaitInABoundedQueue) {
    for (int batch = 0; batch < 10; ++batch) {
        for (int count = 0; count < 30; ++count) { must(client().send(make_mad())); }
        settle(2ms);
    }
    settle();
    int waiting = 0;
    while (server.receive()) { ++waiting; }
    EXPECT_EQ(waiting, 256);
}

}  // namespace
}  // namespace rpdk::conformance
