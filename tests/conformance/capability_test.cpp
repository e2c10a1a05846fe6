// What a driver reports: its capabilities and its limits. Both must be exact, since the other tests go by them.

#include <algorithm>
#include <array>
#include <cctype>
#include <map>

#include "fixture.hpp"

namespace rpdk::conformance {
namespace {

TEST(Capabilities, AreThoseListedForTheDriver) {
    using enum Capability;
    // clang-format off
    const Capabilities every{uc, ud, address_handle_modify, multicast, management_datagrams, send_immediate,
        write_immediate, atomics, invalidate, reregistration, fast_registration, page_list_regions, dma_regions,
        windows_type1, windows_type2, cq_resize, srq, srq_resize, srq_limit, send_queue_drain, port_modify, loopback};
    const std::map<std::string, Capabilities> listed{{"roce", every}, {"shm", every}};
    // clang-format on
    ASSERT_TRUE(listed.contains(info().driver)) << "list the capabilities of " << info().driver;
    for (unsigned index = 0; index < capability_count; ++index) {
        const auto capability = static_cast<Capability>(index);
        EXPECT_EQ(rig().near.device.has(capability), listed.at(info().driver).has(capability)) << name(capability);
        EXPECT_EQ(rig().far.device.has(capability), supported(capability)) << name(capability);
    }
}

class EachCapability : public FixtureFor<unsigned> {
protected:
    /// The least call that needs the capability. The compiler sees to it that none is left out.
    Result<> use(Capability capability) {
        using enum Capability;
        switch (capability) {
            case uc: return outcome(create_qp(IBV_QPT_UC));
            case ud: return outcome(create_qp(IBV_QPT_UD));
            case address_handle_modify: return RPDK_TRY(near.pd.create_address_handle(path())).modify(path());
            case multicast: return RPDK_TRY(create_qp(IBV_QPT_UD)).attach_multicast(multicast_group());
            case management_datagrams: return outcome(near.device.open_mad_agent(1, 0x09));
            case send_immediate: return enqueue(IBV_WR_SEND_WITH_IMM);
            case write_immediate: return enqueue(IBV_WR_RDMA_WRITE_WITH_IMM);
            case atomics: return enqueue(IBV_WR_ATOMIC_FETCH_AND_ADD);
            case invalidate: return enqueue(IBV_WR_SEND_WITH_INV);
            case reregistration: return near.sink.region.reregister({.access = IBV_ACCESS_LOCAL_WRITE});
            case fast_registration: return outcome(near.pd.allocate_fast_region(1));
            case page_list_regions: return register_one_page();
            case dma_regions: return outcome(near.pd.register_dma());
            case windows_type1: return outcome(near.pd.allocate_window(IBV_MW_TYPE_1));
            case windows_type2: return outcome(near.pd.allocate_window(IBV_MW_TYPE_2));
            case cq_resize: return near.cq.resize(2 * near.cq.depth());
            case srq: return outcome(near.pd.create_srq(near.worker));
            case srq_resize: return RPDK_TRY(near.pd.create_srq(near.worker)).resize(512);
            case srq_limit: return RPDK_TRY(near.pd.create_srq(near.worker)).set_limit(1);
            case send_queue_drain: return drain();
            case port_modify: return near.device.modify_port(1, {.reset_violations = true});
            case loopback: return connect_to_itself();
        }
        return fail(std::errc::invalid_argument, "no such capability");
    }

private:
    ibv_ah_attr path() { return must(near.device.path_to(far.address)); }
    Result<QueuePair> create_qp(ibv_qp_type type) { return near.pd.create_qp({.type = type, .send_cq = &near.cq}); }

    Result<> enqueue(ibv_wr_opcode opcode) {
        join();
        const PostStatus status = near.qp.enqueue(near.request(opcode, 8, far.sink.remote()));
        EXPECT_EQ(status, supported(opcode) ? PostStatus::ok : PostStatus::unsupported_opcode);
        return to_result(status);
    }

    Result<> register_one_page() {
        const Buffer buffer = must(Buffer::allocate(4096));
        const std::array pages{buffer.data()};
        return outcome(near.pd.register_pages({.pages = pages, .length = 4096}, 0));
    }

    Result<> drain() {
        join();
        near.attributes.qp_state = IBV_QPS_SQD;
        return near.qp.modify(near.attributes, IBV_QP_STATE);
    }

    Result<> connect_to_itself() {
        const Listener listener = must(near.device.listen({near.address}));
        near.open();
        return outcome(near.device.connect(near.qp, listener.local()));
    }
};

TEST_P(EachCapability, WorksIfReportedAndElseIsNotSupported) {
    const auto capability = static_cast<Capability>(GetParam());
    const Result<> result = use(capability);
    if (supported(capability)) {
        EXPECT_TRUE(result) << result.error().message();
    } else {
        EXPECT_TRUE(refused(result, std::errc::operation_not_supported));
    }
}

INSTANTIATE_TEST_SUITE_P(, EachCapability, testing::Range(0U, capability_count));

bool has_word(std::string text, const std::string& word) {
    std::replace_if(text.begin(), text.end(), ispunct, ' ');
    return (' ' + text + ' ').find(' ' + word + ' ') != std::string::npos;
}

class Limits : public Fixture {
protected:
    /// One more than the limit must be refused by a message that names the field and the limit.
    static void check(std::string_view field, std::uint32_t limit, const std::function<Result<>(std::uint32_t)>& call) {
        SCOPED_TRACE(field);
        const Result<> beyond = call(limit + 1);
        ASSERT_TRUE(refused(beyond));
        const std::string message = beyond.error().message();
        EXPECT_NE(message.find(field), std::string::npos) << message;
        EXPECT_TRUE(has_word(message, std::to_string(limit))) << message;

        constexpr std::uint32_t affordable = 65536;
        must(call(std::min(limit, affordable)));
    }

    const ibv_device_attr& limits = info().attributes;
};

TEST_F(Limits, OfAQueuePair) {
    const auto with = [&](std::uint32_t QpConfig::*field) {
        return [this, field](std::uint32_t value) {
            QpConfig config = near.config;
            config.*field = value;
            return outcome(near.pd.create_qp(config));
        };
    };
    check("send_depth", limits.max_qp_wr, with(&QpConfig::send_depth));
    check("receive_depth", limits.max_qp_wr, with(&QpConfig::receive_depth));
    check("max_send_sge", limits.max_sge, with(&QpConfig::max_send_sge));
    check("max_receive_sge", limits.max_sge, with(&QpConfig::max_receive_sge));
    check("max_inline", info().max_inline, with(&QpConfig::max_inline));
}

TEST_F(Limits, OfQueuePairAttributes) {
    NEEDS(IBV_TRANSPORT_IB);
    far.open();
    const auto with = [&](auto ibv_qp_attr::*field, ibv_qp_state state) {
        return [this, field, state](std::uint32_t value) {
            near.open();
            near.aim_at(far);
            near.bring_up(static_cast<ibv_qp_state>(state - 1));
            ibv_qp_attr attributes = near.attributes;
            attributes.qp_state = state;
            attributes.*field = value;
            return near.qp.modify(attributes, IBV_QP_STATE | required_attributes(IBV_QPT_RC, state));
        };
    };
    check("port", limits.phys_port_cnt, with(&ibv_qp_attr::port_num, IBV_QPS_INIT));
    check("pkey_index", must(near.device.query_port()).pkey_tbl_len - 1, with(&ibv_qp_attr::pkey_index, IBV_QPS_INIT));
    check("dest_qp_num", multicast_qp - 1, with(&ibv_qp_attr::dest_qp_num, IBV_QPS_RTR));
    check("max_dest_rd_atomic", limits.max_qp_rd_atom, with(&ibv_qp_attr::max_dest_rd_atomic, IBV_QPS_RTR));
    check("min_rnr_timer", 31, with(&ibv_qp_attr::min_rnr_timer, IBV_QPS_RTR));
    check("max_rd_atomic", limits.max_qp_init_rd_atom, with(&ibv_qp_attr::max_rd_atomic, IBV_QPS_RTS));
    check("timeout", 31, with(&ibv_qp_attr::timeout, IBV_QPS_RTS));
    check("retry_cnt", 7, with(&ibv_qp_attr::retry_cnt, IBV_QPS_RTS));
    check("rnr_retry", 7, with(&ibv_qp_attr::rnr_retry, IBV_QPS_RTS));
}

TEST_F(Limits, OfACompletionQueue) {
    check("depth", limits.max_cqe, [&](std::uint32_t depth) { return outcome(near.worker.create_cq(depth)); });
    EXPECT_TRUE(refused(near.worker.create_cq(0)));
    if (supported(Capability::cq_resize)) {
        check("depth", limits.max_cqe, [&](std::uint32_t depth) { return near.cq.resize(depth); });
    }
}

TEST_F(Limits, OfASharedReceiveQueue) {
    NEEDS(Capability::srq);
    const auto create = [&](const SrqConfig& config) { return near.pd.create_srq(near.worker, config); };
    check("depth", limits.max_srq_wr, [&](std::uint32_t depth) { return outcome(create({.depth = depth})); });
    check("max_sge", limits.max_srq_sge, [&](std::uint32_t count) { return outcome(create({.max_sge = count})); });

    SharedReceiveQueue srq = must(create({}));
    if (supported(Capability::srq_limit)) {
        check("limit", must(srq.query()).max_wr, [&](std::uint32_t limit) { return srq.set_limit(limit); });
    }
    if (supported(Capability::srq_resize)) {
        check("depth", limits.max_srq_wr, [&](std::uint32_t depth) { return srq.resize(depth); });
    }
}

TEST_F(Limits, OfAFastRegion) {
    NEEDS(Capability::fast_registration);
    check("max_pages", info().max_fast_region_pages,
          [&](std::uint32_t pages) { return outcome(near.pd.allocate_fast_region(pages)); });
}

TEST_F(Limits, OfWorkers) {
    check("worker", info().workers, [&](std::uint32_t count) { return outcome(near.device.worker(count - 1)); });
}

TEST_F(Limits, OfPrivateData) {
    Listener listener = must(far.device.listen({far.address}));
    const auto ask = [&](std::uint32_t size) -> Result<> {
        near.open();
        near.connection = RPDK_TRY(near.device.connect(near.qp, listener.local(), {.private_data = near.sent(size)}));
        far.connection = await_request(listener);
        return {};
    };
    check("private", info().private_data.connect, ask);
    check("private", info().private_data.reject,
          [&](std::uint32_t size) { return far.connection.reject(far.sent(size)); });

    far.open();
    must(ask(0));
    check("private", info().private_data.accept,
          [&](std::uint32_t size) { return far.connection.accept(far.qp, {.private_data = far.sent(size)}); });
}

TEST_F(Limits, OfARequest) {
    join();
    const ibv_qp_cap sizes = must(near.qp.query()).cap;
    const std::vector<ibv_sge> entries(std::max(sizes.max_send_sge, sizes.max_recv_sge) + 1, near.sink.slice(0, 1));
    EXPECT_EQ(near.qp.post({.local = std::span{entries}}), PostStatus::too_many_entries);
    EXPECT_EQ(near.qp.post_receive({.local = std::span{entries}}), PostStatus::too_many_entries);
    EXPECT_EQ(near.qp.post({.flags = IBV_SEND_INLINE, .local = inline_bytes(near.sent(sizes.max_inline_data + 1))}),
              PostStatus::inline_too_long);
    EXPECT_EQ(near.qp.post(near.request(IBV_WR_SEND, info().max_message + 1)), PostStatus::too_long);
    deliver(near, far);
}

TEST_F(Limits, OfAScatterListAreNotFooledByASumThatWraps) {
    near.config.max_send_sge = 2;
    join();
    const std::array entries{near.source.slice(0, 1U << 31), near.source.slice(0, (1U << 31) + 8)};
    EXPECT_EQ(near.qp.post({.local = std::span<const ibv_sge>{entries}}), PostStatus::too_long);
}

}  // namespace
}  // namespace rpdk::conformance
