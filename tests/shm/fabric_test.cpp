// Who reaches whom, sleeping, and peers that stop or go.

#include "fabric.hpp"

#include <poll.h>
#include <sys/wait.h>

namespace rpdk::shm {
namespace {

const IpAddress localhost = IpAddress::v4({127, 0, 0, 1});

TEST_F(Fabric, BadArgumentsAreRefusedByName) {
    for (const auto& [arguments, text] : std::initializer_list<std::pair<std::string, std::string>>{
             {",lid=0", "lid is '0'"},
             {",lid=49152", "1 to 49151"},
             {",link=Token", "infiniband or ethernet"},
             {",workers=65", "1 to 64"},
             {",ip=192.0.2.1", "no argument 'ip'"},
             {std::string(65, 'x'), "the fabric's name"},
             {fmt::format(",lid={}", must(far_device.query_port()).lid), "is taken"}}) {
        const Result<Device> refused = open(arguments);
        ASSERT_FALSE(refused) << arguments;
        EXPECT_NE(refused.error().message().find(text), std::string::npos) << refused.error().message();
    }
    EXPECT_NE(Device::open("rdma_roce0,port=net_null0").error().message().find("EAL"), std::string::npos);
}

TEST_F(Fabric, AnEndpointHasOneOwnerUntilItLetsGo) {
    const IpAddress other = IpAddress::v4({127, 0, 0, 2});
    Listener listener = must(near_device.listen({localhost, 7000}));
    EXPECT_EQ(far_device.listen({localhost, 7000}).error().code, std::errc::address_in_use);
    EXPECT_EQ(far_device.listen({{}, 7000}).error().code, std::errc::address_in_use);
    EXPECT_TRUE(far_device.listen({other, 7000}));
    EXPECT_TRUE(must(Device::open("rdma_shm0,fabric=other" + name())).listen({localhost, 7000}));

    listener = must(near_device.listen({{}, 7001}));
    EXPECT_TRUE(far_device.listen({localhost, 7000}));
    EXPECT_EQ(far_device.listen({other, 7001}).error().code, std::errc::address_in_use);
}

TEST_F(Fabric, AConnectionFindsTheDeviceThatHasItsEndpoint) {
    End client{near_device};
    End server{far_device};
    const Device third = must(open());
    const Listener decoy = must(third.listen({IpAddress::v4({127, 0, 0, 2}), 7000}));
    Listener listener = must(far_device.listen({localhost, 7000}));
    Connection connection = must(near_device.connect(client.qp, {localhost, 7000}));
    std::optional<Connection> request;
    ASSERT_TRUE(poll_until({&client, &server}, [&] { return (request = listener.next_request()).has_value(); }));
    EXPECT_EQ(request->peer(), connection.local());
    EXPECT_EQ(request->local(), (Endpoint{localhost, 7000}));

    End stray{near_device};
    EXPECT_EQ(must(near_device.connect(stray.qp, {localhost, 7001})).wait_established().error().code,
              std::errc::connection_refused);
    End lost{near_device};
    EXPECT_EQ(near_device.connect(lost.qp, {IpAddress::v4({198, 51, 100, 77}), 7000}).error().code,
              std::errc::network_unreachable);
}

TEST_F(Fabric, AClientThatGivesGraceFindsALateListenerOnAnotherDevice) {
    End client{near_device};
    End server{far_device};
    const Connection connection =
        must(near_device.connect(client.qp, {localhost, 7000}, {.timeout = 20s, .grace = 20s}));
    poll_for({&client, &server}, 5ms);
    Listener listener = must(far_device.listen({localhost, 7000}));
    EXPECT_TRUE(poll_until({&client, &server}, [&] { return listener.next_request().has_value(); }));
}

TEST_F(Fabric, APathNeedsALidOrTheGidOfADevice) {
    const ProtectionDomain pd = must(near_device.create_pd());
    ibv_ah_attr path{};
    path.port_num = 1;
    EXPECT_EQ(pd.create_address_handle(path).error().code, std::errc::invalid_argument);
    path.dlid = must(far_device.query_port()).lid;

    End sender{near_device, IBV_QPT_UD};
    End receiver{far_device, IBV_QPT_UD};
    sender.ready();
    receiver.ready();
    receiver.post_receive(100);
    const AddressHandle handle = must(sender.pd.create_address_handle(path));
    must(to_result(sender.qp.post(
        {.local = sender.region.slice(0, 8), .destination = handle.to(receiver.qp.number(), End::qkey)})));
    ASSERT_TRUE(poll_until({&receiver}, [&] { return !receiver.completions.empty(); }));
    EXPECT_EQ(receiver.completions[0].slid, must(near_device.query_port()).lid);
    EXPECT_EQ(receiver.completions[0].wc_flags & IBV_WC_GRH, 0U);
}

TEST_F(Fabric, ADozingWorkerIsWokenByAPacketAndByNothingElse) {
    End near{near_device};
    End far{far_device};
    join(near, far);
    const Worker worker = must(far_device.worker());
    const auto is_readable = [&] {
        pollfd watch{worker.descriptor(), POLLIN, 0};
        return poll(&watch, 1, 0) == 1;
    };
    for (std::size_t round = 1; round <= 3; ++round) {
        far.post_receive(8);
        ASSERT_TRUE(poll_until({&near, &far}, [&] { return !worker.poll() && worker.doze() == never; }));
        EXPECT_FALSE(is_readable());
        must(to_result(near.qp.post(near.request(IBV_WR_SEND, 8, far))));
        EXPECT_TRUE(is_readable());
        const Time until = worker.doze();
        EXPECT_LE(until, Clock::now());
        EXPECT_TRUE(worker.poll());
        ASSERT_TRUE(poll_until({&near, &far}, [&] { return near.completions.size() == round; }));
    }
}

TEST_F(Fabric, AFullRingHoldsDatagramsBackUntilItsReaderSeemsStopped) {
    End sender{near_device, IBV_QPT_UD};
    End receiver{far_device, IBV_QPT_UD};
    sender.ready();
    receiver.ready();
    const AddressHandle handle =
        must(sender.pd.create_address_handle(must(near_device.path_to(address_of(far_device)))));
    constexpr std::size_t count = 400;  // Several ringfuls.
    for (std::size_t i = 0; i < count; ++i) {
        receiver.post_receive(4096 + grh_bytes);
        must(to_result(sender.qp.enqueue({.flags = IBV_SEND_SIGNALED,
                                          .local = sender.region.slice(0, 4096),
                                          .destination = handle.to(receiver.qp.number(), End::qkey)})));
    }
    const Time start = Clock::now();
    sender.qp.submit();
    ASSERT_TRUE(poll_until({&sender}, [&] { return sender.completions.size() == count; }));
    EXPECT_GE(Clock::now() - start, 100ms);
    const std::uint64_t dropped = count_of(near_device, "tx_drop_port_stalled");
    EXPECT_GT(dropped, 0U);
    EXPECT_TRUE(poll_until({&receiver}, [&] { return receiver.completions.size() == count - dropped; }));
}

TEST_F(Fabric, ASenderOutlivesAPeerWhoseRingIsFull) {
    End sender{near_device, IBV_QPT_UD};
    sender.ready();
    const AddressHandle handle =
        must(sender.pd.create_address_handle(must(near_device.path_to(address_of(far_device)))));
    constexpr std::size_t count = 200;
    for (std::size_t i = 0; i < count; ++i) {
        must(to_result(sender.qp.post({.flags = IBV_SEND_SIGNALED,
                                       .local = sender.region.slice(0, 4096),
                                       .destination = handle.to(2, End::qkey)})));
    }
    far_device = {};
    ASSERT_TRUE(poll_until({&sender}, [&] { return sender.completions.size() == count; }));
    EXPECT_GT(count_of(near_device, "tx_drop_unreachable") + count_of(near_device, "tx_drop_port_stalled"), 0U);
}

TEST_F(Fabric, WaitingAcknowledgementsAreReadInBursts) {
    End near{near_device};
    End far{far_device};
    join(near, far);
    poll_for({&near, &far}, 3ms);
    constexpr std::size_t count = 40;
    for (std::size_t i = 0; i < count; ++i) {
        must(to_result(near.qp.post(near.request(IBV_WR_RDMA_WRITE, 8, far))));
        for (int turn = 0; turn < 2; ++turn) { far.poll(); }
    }
    const Worker worker = must(near_device.worker());
    for (int turn = 0; turn < 2; ++turn) { worker.poll(); }
    EXPECT_GE(count_of(near_device, "rx_packets"), count);
}

TEST_F(Fabric, ANewOwnerOfALidDoesNotHideTheOldOnesDeath) {
    End server{far_device};
    Listener listener = must(far_device.listen({localhost, 7000}));
    const std::string lid = fmt::format(",lid={}", must(near_device.query_port()).lid);
    near_device = {};
    std::optional<Connection> request;
    const auto take_request = [&] { return (request = listener.next_request()).has_value(); };

    const pid_t child = fork();
    if (child == 0) {
        End first{must(open(lid))};
        Connection connection = must(first.device.connect(first.qp, {localhost, 7000}));
        poll_until({&first}, [&] { return connection.update() == ConnectionState::established; });
        poll_for({&first}, 20ms);
        _exit(0);
    }
    ASSERT_TRUE(poll_until({&server}, take_request));
    Connection old = std::move(*request);
    must(old.accept(server.qp));
    ASSERT_TRUE(old.wait_established());
    waitpid(child, nullptr, 0);

    End second{must(open(lid))};
    Connection fresh = must(second.device.connect(second.qp, {localhost, 7000}));
    poll_for({&second}, 1ms);
    ASSERT_TRUE(poll_until({&server, &second}, take_request));
    EXPECT_EQ(old.update(), ConnectionState::disconnected);
    EXPECT_EQ(request->update(), ConnectionState::requested);
}

TEST_F(Fabric, WhatAPeerSentBeforeItWentArrivesAndItsRingsGo) {
    End near{near_device};
    const int rings = mappings("rpdk-ring");
    constexpr std::size_t count = 50;
    {
        End brief{must(open())};
        join(near, brief);
        for (std::size_t i = 0; i < count; ++i) {
            near.post_receive(8);
            must(to_result(brief.qp.post(brief.request(IBV_WR_SEND, 8, near))));
        }
    }
    EXPECT_TRUE(poll_until({&near}, [&] { return near.completions.size() == count; }));
    EXPECT_TRUE(poll_until({&near}, [&] { return mappings("rpdk-ring") == rings; }));
}

}  // namespace
}  // namespace rpdk::shm
