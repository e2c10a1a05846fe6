#include <gtest/gtest.h>

#include <set>
#include <thread>

#include "common/host_queues.hpp"
#include "rdmadev/access.hpp"
#include "rdmadev/paths.hpp"
#include "support/must.hpp"

namespace rpdk {
namespace {

TEST(Grants, AgreeWithWideArithmeticAtEveryEdge) {
    __extension__ using Wide = unsigned __int128;
    const std::array<std::uint64_t, 9> edges{0,         1, 4095, 4096, 4097, 8192, UINT64_MAX - 4095, UINT64_MAX - 1,
                                             UINT64_MAX};
    for (const std::uint64_t base : edges) {
        for (const std::uint64_t size : edges) {
            for (const std::uint64_t at : edges) {
                for (const std::uint64_t bytes : edges) {
                    ASSERT_EQ((Grant{base, size}.permits(0, at, bytes, 0)),
                              at >= base && Wide{at} + bytes <= Wide{base} + size);
                }
            }
        }
    }
}

TEST(Keys, HaveNoBiasedBitAndDoNotComeBackSoon) {
    const Quiescence quiescence;
    KeyTable table{quiescence};
    constexpr int samples = 20000;
    std::set<std::uint32_t> seen;
    std::array<int, 32> ones{};
    for (int i = 0; i < samples; ++i) {
        const std::uint32_t key = must(table.add_region(1, {})).value();
        ASSERT_TRUE(seen.insert(key >> 8).second);
        for (unsigned bit = 0; bit < 32; ++bit) { ones[bit] += static_cast<int>(key >> bit & 1); }
    }
    for (const int count : ones) { EXPECT_NEAR(count, samples / 2.0, 600); }  // Over eight standard deviations.
}

TEST(IdTables, RefuseOneMoreThanTheirCapacityByName) {
    IdTable<int> table{"things", 8, 0};
    std::uint32_t next = 0;
    const auto draw = [&] { return next++; };
    for (int i = 0; i < 8; ++i) { must(table.reserve(draw)); }
    EXPECT_EQ(table.reserve(draw).error().cause, "the device has its limit of 8 things");
    table.release(3);
    next = 0;
    EXPECT_EQ(must(table.reserve(draw)), 8U);
}

TEST(IdTables, ServeADrawThatReachesFewSlotsUntilThoseAreAllInUse) {
    IdTable<int> table{"things", 1024, 0};
    std::uint32_t next = 0;
    const auto draw = [&] { return next += 256; };
    for (int i = 0; i < 100; ++i) { table.release(must(table.reserve(draw))); }
    for (int i = 0; i < 8; ++i) { must(table.reserve(draw)); }
    EXPECT_EQ(table.reserve(draw).error().code, std::errc::not_enough_memory);
}

TEST(Events, ComeInOrderMergeWhileTheyWaitAndGoWithTheirSource) {
    EventQueue queue;
    EventSource port{queue, nullptr, 1};
    EventSource other{queue, nullptr, 2};
    port.raise(IBV_EVENT_PORT_ERR);
    EventSource{queue, nullptr, 3}.raise(IBV_EVENT_QP_FATAL);
    other.raise(IBV_EVENT_CQ_ERR);
    port.raise(IBV_EVENT_PORT_ERR);
    port.raise(IBV_EVENT_PORT_ACTIVE);

    std::vector<std::pair<std::uint32_t, ibv_event_type>> events;
    while (const auto event = queue.next()) { events.emplace_back(event->number, event->type); }
    EXPECT_EQ(events, (decltype(events){{1, IBV_EVENT_PORT_ERR}, {1, IBV_EVENT_PORT_ACTIVE}, {2, IBV_EVENT_CQ_ERR}}));
}

TEST(Events, AreNeverLostBetweenThreads) {
    EventQueue queue;
    const auto raise_and_await = [&](std::atomic<int>& taken) {
        EventSource source{queue, &taken};
        for (int raised = 1; raised <= 2000; ++raised) {
            source.raise(event_completion);
            const Time deadline = Clock::now() + std::chrono::seconds{20};
            while (taken < raised) {
                ASSERT_LT(Clock::now(), deadline);
                if (const auto event = queue.next()) { ++*static_cast<std::atomic<int>*>(event->context); }
            }
        }
    };
    std::atomic<int> first{0};
    std::atomic<int> second{0};
    {
        const std::jthread thread{[&] { raise_and_await(first); }};
        raise_and_await(second);
    }
    EXPECT_EQ(first + second, 4000);
}

/// A driver with two ports and no capability at all, as an adapter might be.
class BareDevice final : public HostDevice {
public:
    BareDevice() : HostDevice{describe()} {}

    ibv_port_attr query_port(std::uint8_t port) override {
        ibv_port_attr attributes{};
        attributes.active_mtu = port == 1 ? IBV_MTU_1024 : IBV_MTU_4096;
        return attributes;
    }
    [[nodiscard]] std::span<const ibv_gid_entry> gids(std::uint8_t port) const override {
        return {&gids_[port - 1], 1};
    }
    driver::Worker& worker(unsigned /*index*/) override { return worker_; }
    [[nodiscard]] std::uint64_t counter(Counter /*counter*/) const override { return 0; }

    driver::Created<driver::Qp> create_qp(std::uint64_t domain, const driver::QpSetup& setup) override {
        return std::make_unique<IdleQp>(*this, domain, setup);
    }
    driver::Created<driver::Ah> create_ah(std::uint64_t /*domain*/, const ibv_ah_attr& /*path*/) override {
        return unreached();
    }
    Result<Location> locate(const Endpoint& /*peer*/, ServiceSpace /*space*/, const Endpoint& /*local*/) override {
        return unreached();
    }
    driver::Created<driver::Reservation> reserve(const Endpoint& /*local*/, ServiceSpace /*space*/) override {
        return unreached();
    }
    driver::Created<driver::Connection> connect(const driver::ConnectingQp& /*qp*/, const Endpoint& /*peer*/,
                                                ServiceSpace /*space*/, const ConnectionOptions& /*options*/) override {
        return unreached();
    }

private:
    struct IdleWorker final : HostWorker {
        using HostWorker::HostWorker;
        bool poll() noexcept override { return false; }
    };

    struct IdleQp final : HostQp {
        using HostQp::HostQp;
        void submit() noexcept override {}
        Result<> apply(const ibv_qp_attr& /*next*/, unsigned /*mask*/) override { return {}; }
    };

    static DeviceInfo describe() {
        DeviceInfo description = host_device_info(1);
        description.name = "bare0";
        description.attributes.phys_port_cnt = 2;
        return description;
    }
    static Failure unreached() { return fail(std::errc::io_error, "the call reached the driver"); }

    IdleWorker worker_{*this};
    std::array<ibv_gid_entry, 2> gids_{{{IpAddress::v4({192, 0, 2, 1}).gid(), 0, 1, IBV_GID_TYPE_IB, 0},
                                        {IpAddress::v4({192, 0, 2, 2}).gid(), 0, 2, IBV_GID_TYPE_IB, 0}}};
};

class BareDriver : public testing::Test {
protected:
    Result<> make_ready_to_receive(std::uint8_t port, std::uint8_t path_port, ibv_mtu mtu) {
        QueuePair fresh = must(pd.create_qp({.send_cq = &cq}));
        must(fresh.initialize(port));
        ibv_qp_attr attributes{};
        attributes.qp_state = IBV_QPS_RTR;
        attributes.path_mtu = mtu;
        attributes.ah_attr = global_path(must(device.query_gid(path_port, 0)), IpAddress::v4({192, 0, 2, 9}));
        return fresh.modify(attributes, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                            IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    }

    Device device = internal::Access::wrap<Device>(std::make_shared<BareDevice>());
    ProtectionDomain pd = must(device.create_pd());
    CompletionQueue cq = must(must(device.worker()).create_cq(8));
};

TEST_F(BareDriver, EachPortHasItsOwnAttributesGidsAndQps) {
    EXPECT_EQ(must(device.query_port(2)).active_mtu, IBV_MTU_4096);
    EXPECT_EQ(IpAddress::from_gid(must(device.query_gid(2, 0)).gid).str(), "192.0.2.2");
    EXPECT_FALSE(device.query_port(3));
    EXPECT_TRUE(make_ready_to_receive(2, 2, IBV_MTU_4096));
    EXPECT_FALSE(make_ready_to_receive(1, 1, IBV_MTU_4096));
    EXPECT_FALSE(make_ready_to_receive(2, 1, IBV_MTU_1024));
}

TEST_F(BareDriver, WhatItLacksFailsWithEopnotsuppAndItsName) {
    const auto lacks = [](const auto& result, Capability capability) {
        ASSERT_FALSE(result) << name(capability);
        EXPECT_EQ(result.error().code, std::errc::operation_not_supported);
        EXPECT_TRUE(result.error().cause.ends_with(name(capability))) << result.error().cause;
    };
    std::array<std::byte, 8> memory{};
    QueuePair qp = must(pd.create_qp({.send_cq = &cq}));
    lacks(pd.create_qp({.type = IBV_QPT_UC, .send_cq = &cq}), Capability::uc);
    lacks(pd.create_qp({.type = IBV_QPT_UD, .send_cq = &cq}), Capability::ud);
    lacks(pd.create_address_handle({}), Capability::ud);
    lacks(pd.create_srq(must(device.worker())), Capability::srq);
    lacks(pd.allocate_window(IBV_MW_TYPE_1), Capability::windows_type1);
    lacks(pd.allocate_window(IBV_MW_TYPE_2), Capability::windows_type2);
    lacks(pd.allocate_fast_region(1), Capability::fast_registration);
    lacks(pd.register_pages({}, 0), Capability::page_list_regions);
    lacks(pd.register_dma(), Capability::dma_regions);
    lacks(must(pd.register_memory(memory, 0)).reregister({}), Capability::reregistration);
    lacks(cq.resize(16), Capability::cq_resize);
    lacks(qp.attach_multicast({}), Capability::multicast);
    lacks(device.modify_port(1, {}), Capability::port_modify);
    lacks(device.open_mad_agent(1, 4), Capability::management_datagrams);
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_ATOMIC_CMP_AND_SWP,
                                       IBV_WR_LOCAL_INV, IBV_WR_SEND_WITH_INV}) {
        EXPECT_EQ(qp.post({.opcode = opcode}), PostStatus::unsupported_opcode) << opcode;
    }
    EXPECT_EQ(qp.enqueue_bind({}), PostStatus::unsupported_opcode);
    EXPECT_EQ(qp.enqueue_fast_register({}), PostStatus::unsupported_opcode);
}

}  // namespace
}  // namespace rpdk
