// Opening a roce device, and its arguments.

#include <gmock/gmock.h>

#include <deque>

#include "ib/mad.hpp"
#include "switch.hpp"

namespace rpdk::roce {
namespace {

using testing::HasSubstr;

TEST_F(Switched, AWrongArgumentIsRefusedWithItsCauseAndARemedy) {
    const std::string ip = "ip=192.0.2.1/24";
    const std::vector<std::pair<std::string, std::string>> cases{
        {"mtu=1500", "no address"},
        {"ip=192.0.2.1", "no prefix length"},
        {"ip=192.0.2.256/24", "not an IP address"},
        {"ip=192.0.2.1/33", "prefix length is '33'"},
        {"ip=224.0.0.1/24", "not the address of one host"},
        {ip + "," + ip, "given twice"},
        {ip + ",gateway=198.51.100.1", "not another host on this link"},
        {ip + ",gateway=192.0.2.2,gateway=192.0.2.3", "second of its kind"},
        {ip + ",vlan=4095", "vlan is '4095'"},
        {ip + ",mtu=100", "mtu is '100'"},
        {ip + ",mtu=9k", "mtu is '9k'"},
        {ip + ",mtu=-1", "mtu is '-1'"},
        {ip + ",mtu=1500,mtu=4200", "given 2 times"},
        {ip + ",mtu", "has no value"},
        {ip + ",roce=3", "roce is '3'"},
        {ip + ",queues=3", "3 queues, but workers for only 2"},
        {ip + ",workers=8,queues=8", "queues, on port net_ring_0, is 8"},
        {ip + ",gatway=192.0.2.2", "no argument 'gatway'"},
    };
    for (const auto& [arguments, cause] : cases) {
        const Result<Device> device = try_open(0, arguments);
        ASSERT_FALSE(device) << arguments;
        EXPECT_EQ(device.error().code, std::errc::invalid_argument) << arguments;
        EXPECT_THAT(device.error().cause, testing::AllOf(testing::StartsWith("rdma_roce0: "), HasSubstr(cause)));
        EXPECT_NE(device.error().remedy, "") << arguments;
    }
}

TEST_F(Switched, AMissingDriverOrPortIsRefusedWithTheChoices) {
    EXPECT_THAT(eal().open("rdma_rocket0").error().message(), HasSubstr("rdma_roceN"));
    EXPECT_THAT(eal().open("rdma_roce0,ip=192.0.2.1/24").error().message(), HasSubstr("port=net_memif0"));
    EXPECT_THAT(try_open(7, "ip=192.0.2.1/24").error().message(), HasSubstr("net_ring_0, net_ring_1"));
    EXPECT_THAT(eal().device().error().message(), HasSubstr("--vdev rdma_roce0"));
}

TEST_F(Switched, APortServesOneDeviceAtATime) {
    open(0, "ip=192.0.2.1/24");
    EXPECT_EQ(try_open(0, "ip=192.0.2.2/24").error().code, std::errc::device_or_resource_busy);
    devices.clear();
    EXPECT_TRUE(try_open(0, "ip=192.0.2.2/24"));
}

TEST_F(Switched, AProgramThatHasAnEalKeepsIt) {
    const Eal second = must(
        Eal::start(std::vector<std::string>{"app", "--vdev=rdma_roce0,port=net_ring_0,ip=192.0.2.1/24,name=fast"}));
    EXPECT_EQ(must(second.device("fast")).info().workers, eal().lcore_count());
    EXPECT_THAT(second.device("slow").error().message(), HasSubstr("the devices are fast"));
}

TEST_F(Switched, GidsListEachAddressInBothVersions) {
    const Device device = open(0, "ip=192.0.2.1/24,ip=2001:db8::1/64");
    std::vector<std::string> gids;
    for (int index = 0; index < must(device.query_port()).gid_tbl_len; ++index) {
        const ibv_gid_entry entry = must(device.query_gid(1, index));
        const IpAddress address = IpAddress::from_gid(entry.gid);
        gids.push_back((address.is_link_local() ? "link" : address.str()) +
                       (entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? " v2" : " v1"));
    }
    EXPECT_THAT(gids, testing::ElementsAre("192.0.2.1 v2", "2001:db8::1 v2", "link v2", "192.0.2.1 v1",
                                           "2001:db8::1 v1", "link v1"));
}

TEST_F(Switched, QpNumbersAreRandomAndNotReusedSoon) {
    End end{open(0, "ip=192.0.2.1/24")};
    std::set<std::uint32_t> numbers;
    std::uint32_t always = 0xffffff;
    std::uint32_t ever = 0;
    for (int i = 0; i < 2000; ++i) {
        const std::uint32_t number = must(end.pd.create_qp({.send_cq = &end.cq})).number();
        ASSERT_TRUE(numbers.insert(number).second);
        always &= number;
        ever |= number;
    }
    EXPECT_EQ(always, 0U);
    EXPECT_EQ(ever, 0xffffffU);
}

TEST_F(Switched, EndsWithDifferentMtusConnectAtTheSmaller) {
    End wide{open(0, "ip=192.0.2.1/24,mtu=4200")};
    End narrow{open(1, "ip=192.0.2.2/24")};
    const auto connections = connect(wide, narrow);
    EXPECT_EQ(must(wide.qp.query()).path_mtu, IBV_MTU_1024);
    EXPECT_EQ(complete(wide, narrow, wide.request(IBV_WR_RDMA_WRITE, 9000, narrow)).status, IBV_WC_SUCCESS);
}

TEST_F(Switched, AQpThatIsResetAndConnectedAgainOutlivesItsOldConnection) {
    End a{open(0, "ip=192.0.2.1/24")};
    End b{open(1, "ip=192.0.2.2/24")};
    End c{b.device};
    auto connections = connect(a, b);
    must(a.qp.modify({}, IBV_QP_STATE));
    connections = connect(a, c);
    EXPECT_EQ(complete(a, c, a.request(IBV_WR_RDMA_WRITE, 8, c)).status, IBV_WC_SUCCESS);
}

TEST_F(Switched, ADeviceThatClosesTellsEveryPeer) {
    const Device staying = open(1, "ip=192.0.2.2/24");
    std::deque<End> peers;
    std::vector<Connection> watched;
    {
        const Device leaving = open(0, "ip=192.0.2.1/24");
        std::deque<End> ends;
        std::vector<Connection> closing;
        for (int i = 0; i < 150; ++i) {
            auto [active, passive] =
                connect(ends.emplace_back(leaving, IBV_QPT_RC, 0, 64), peers.emplace_back(staying, IBV_QPT_RC, 0, 64));
            closing.push_back(std::move(active));
            watched.push_back(std::move(passive));
        }
        devices.pop_back();
    }
    settle();
    for (Connection& connection : watched) { EXPECT_EQ(connection.update(), ConnectionState::disconnected); }
}

TEST_F(Switched, ConnectingToASilentAddressLeavesRoomForOthers) {
    End a{open(0, "ip=192.0.2.1/24")};
    End b{open(1, "ip=192.0.2.2/24")};
    MadAgent agent = must(a.device.open_mad_agent(1, 0x30));
    Mad mad{.path = must(a.device.path_to(IpAddress::v4({192, 0, 2, 99})))};
    store(mad.bytes.data(), ib::MadHeader{.management_class = 0x30});
    for (int i = 0; i < 20000; ++i) {
        must(agent.send(mad));
        a.poll();
    }
    EXPECT_GT(count_of(a.device, "tx_drop_management"), 0U);

    // And a Get for a class that has no agent is answered all the same.
    mad.path = must(a.device.path_to(address_of(b.device)));
    store(mad.bytes.data(), ib::MadHeader{.management_class = 0x30, .method = ib::MadHeader::get});
    must(agent.send(mad));
    std::optional<Mad> answer;
    await([&] { return (answer = agent.receive()).has_value(); });
    EXPECT_EQ(ib::header_of(*answer).method, ib::MadHeader::get_response);
    EXPECT_EQ(ib::header_of(*answer).status, ib::MadHeader::status_unsupported);
}

TEST_F(Switched, APortThatStopsTakingFramesFailsRequestsInsteadOfHanging) {
    End a{open(0, "ip=192.0.2.1/24")};
    End b{open(1, "ip=192.0.2.2/24")};
    End flood{a.device, IBV_QPT_UC};
    join(a, b, {.timeout = 10});
    flood.ready(address_of(b.device), 2);
    ASSERT_EQ(complete(a, b, a.request(IBV_WR_RDMA_WRITE, 8, b)).status, IBV_WC_SUCCESS);

    // Nothing is forwarded from here on, so the port's ring fills before the request is posted.
    must(flood.qp.post(flood.request(IBV_WR_RDMA_WRITE, 1 << 20, b)));
    for (int turn = 0; turn < 100; ++turn) { a.poll(); }
    must(a.qp.post(a.request(IBV_WR_RDMA_WRITE, 8, b)));
    for (const Time deadline = Clock::now() + 20s; a.completions.size() < 2 && Clock::now() < deadline;) { a.poll(); }
    EXPECT_EQ(a.completions.back().status, IBV_WC_RETRY_EXC_ERR);
    EXPECT_GT(count_of(a.device, "tx_drop_port_stalled"), 0U);
}

}  // namespace
}  // namespace rpdk::roce
