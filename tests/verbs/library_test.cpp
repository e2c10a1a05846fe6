// What the libraries export, and what they refuse.

#include <dlfcn.h>
#include <rdma/rsocket.h>

#include <filesystem>

#include "connections.hpp"

namespace rpdk::verbs_test {
namespace {

std::filesystem::path file_of(const void* symbol) {
    Dl_info info{};
    return dladdr(symbol, &info) == 0 ? "" : std::filesystem::canonical(info.dli_fname);
}

/// As NAME@VERSION, or NAME@@VERSION for the default.
std::vector<std::string> system_symbols(const std::string& library) {
    const std::string command = "nm --dynamic --defined-only --just-symbols " RPDK_SYSTEM_LIBRARIES "/" + library;
    const std::unique_ptr<FILE, int (*)(FILE*)> output{popen(command.c_str(), "r"), pclose};
    std::vector<std::string> symbols = lines_of("/dev/fd/" + std::to_string(fileno(output.get())));
    std::erase_if(symbols, [](const std::string& symbol) { return symbol.find('@') == std::string::npos; });
    return symbols;
}

class Libraries : public testing::TestWithParam<std::string> {};

TEST_P(Libraries, ExportEverySymbolOfTheSystemsInItsVersion) {
    const auto ours = std::filesystem::canonical(RPDK_LIBRARIES "/" + GetParam() + ".so.1");
    void* const library = dlopen((GetParam() + ".so.1").c_str(), RTLD_NOW);
    ASSERT_NE(library, nullptr) << dlerror();
    EXPECT_EQ(dlopen((RPDK_LIBRARIES "/" + GetParam() + ".so").c_str(), RTLD_NOW), library);

    const std::vector<std::string> symbols = system_symbols(GetParam() + ".so.1");
    ASSERT_GT(symbols.size(), 60U);
    for (const std::string& symbol : symbols) {
        const std::string name = symbol.substr(0, symbol.find('@'));
        const std::string version = symbol.substr(symbol.rfind('@') + 1);
        const bool is_default = symbol.find("@@") != std::string::npos;
        // Left out: what only programs from before 2007 use, and only the providers of an older libibverbs.
        if (!is_default && (version == "IBVERBS_1.0" || name == "ibv_register_driver")) { continue; }
        const void* const found = dlvsym(library, name.c_str(), version.c_str());
        EXPECT_EQ(file_of(found), ours) << symbol;
        if (is_default) { EXPECT_EQ(dlsym(library, name.c_str()), found) << symbol; }
    }
}

INSTANTIATE_TEST_SUITE_P(, Libraries, testing::Values("libibverbs", "librdmacm"),
                         [](const auto& instance) { return instance.param; });

using Unsupported = Joined;

TEST_F(Unsupported, FeaturesAreNotAdvertised) {
    ibv_device_attr_ex device{};
    ok(ibv_query_device_ex(context, nullptr, &device));
    EXPECT_EQ(device.orig_attr.max_qp, limits_of(context).max_qp);
    constexpr unsigned lacking = IBV_DEVICE_XRC | IBV_DEVICE_RAW_MULTI | IBV_DEVICE_RAW_IP_CSUM |
                                 IBV_DEVICE_MANAGED_FLOW_STEERING | IBV_DEVICE_AUTO_PATH_MIG;
    EXPECT_EQ(device.orig_attr.device_cap_flags & lacking, 0U);
    const std::vector<std::uint64_t> amounts{device.odp_caps.general_caps,
                                             device.odp_caps.per_transport_caps.rc_odp_caps,
                                             device.xrc_odp_caps,
                                             device.max_dm_size,
                                             device.raw_packet_caps,
                                             device.tso_caps.max_tso,
                                             device.rss_caps.supported_qpts,
                                             device.max_wq_type_rq,
                                             device.tm_caps.max_num_tags,
                                             device.cq_mod_caps.max_cq_count,
                                             device.packet_pacing_caps.qp_rate_limit_max,
                                             device.completion_timestamp_mask};
    EXPECT_THAT(amounts, testing::Each(0U));
}

TEST_F(Unsupported, KindsOfQueueAreRefused) {
    for (const ibv_qp_type type : {IBV_QPT_RAW_PACKET, IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV, IBV_QPT_DRIVER}) {
        ibv_qp_init_attr_ex attributes = near.qp_attributes(type);
        EXPECT_EQ(error_of(ibv_create_qp_ex(context, &attributes)), EOPNOTSUPP) << type;
    }
    for (const auto operation : {IBV_QP_EX_WITH_TSO, IBV_QP_EX_WITH_ATOMIC_WRITE}) {
        ibv_qp_init_attr_ex attributes = near.qp_attributes();
        attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attributes.send_ops_flags = operation;
        EXPECT_EQ(error_of(ibv_create_qp_ex(context, &attributes)), EOPNOTSUPP) << operation;
    }
    for (const ibv_srq_type type : {IBV_SRQT_XRC, IBV_SRQT_TM}) {
        constexpr unsigned mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ;
        ibv_srq_init_attr_ex srq{.attr = {1, 1}, .comp_mask = mask, .srq_type = type, .pd = near.pd, .cq = near.cq};
        EXPECT_EQ(error_of(ibv_create_srq_ex(context, &srq)), EOPNOTSUPP) << type;
    }
    ibv_xrcd_init_attr xrcd{.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = -1};
    EXPECT_EQ(error_of(ibv_open_xrcd(context, &xrcd)), EOPNOTSUPP);
    ibv_wq_init_attr wq{.wq_type = IBV_WQT_RQ, .max_wr = 1, .max_sge = 1, .pd = near.pd, .cq = near.cq};
    EXPECT_EQ(error_of(ibv_create_wq(context, &wq)), EOPNOTSUPP);
    ibv_cq_init_attr_ex cq{.cqe = 1, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
    EXPECT_EQ(error_of(ibv_create_cq_ex(context, &cq)), EOPNOTSUPP);
}

TEST_F(Unsupported, KindsOfMemoryAreRefused) {
    EXPECT_EQ(error_of(ibv_reg_mr(near.pd, near.memory.data(), 64, IBV_ACCESS_ON_DEMAND)), EOPNOTSUPP);
    EXPECT_EQ(error_of(ibv_reg_dmabuf_mr(near.pd, 0, 64, 0, -1, 0)), EOPNOTSUPP);
    EXPECT_EQ(error_of(ibv_alloc_null_mr(near.pd)), EOPNOTSUPP);
    ibv_alloc_dm_attr memory{.length = 64};
    EXPECT_EQ(error_of(ibv_alloc_dm(context, &memory)), EOPNOTSUPP);
    ibv_sge range = near.slice(0, 64);
    EXPECT_EQ(ibv_advise_mr(near.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &range, 1), EOPNOTSUPP);
}

TEST_F(Unsupported, CallsAreRefused) {
    ibv_flow_attr flow{.size = sizeof flow, .port = 1};
    EXPECT_EQ(error_of(ibv_create_flow(near.qp, &flow)), EOPNOTSUPP);
    ibv_counters_init_attr counters{};
    EXPECT_EQ(error_of(ibv_create_counters(context, &counters)), EOPNOTSUPP);
    ibv_modify_cq_attr moderation{.attr_mask = IBV_CQ_ATTR_MODERATE};
    EXPECT_EQ(ibv_modify_cq(near.cq, &moderation), EOPNOTSUPP);
    ibv_ece options{};
    EXPECT_EQ(ibv_query_ece(near.qp, &options), EOPNOTSUPP);
    EXPECT_EQ(error_of(ibv_import_device(context->cmd_fd)), EOPNOTSUPP);
    EXPECT_EQ(error_of(ibv_import_pd(context, near.pd->handle)), EOPNOTSUPP);
    EXPECT_EQ(error_of(ibv_import_mr(near.pd, near.mr->handle)), EOPNOTSUPP);
    EXPECT_EQ(error_of(rsocket(AF_INET, SOCK_STREAM, 0)), EOPNOTSUPP);
}

/// The program's own output stays clean, and a second attempt fares no better.
void expect_explained_refusal() {
    testing::internal::CaptureStdout();
    testing::internal::CaptureStderr();
    const int first = error_of(open_device());
    const std::string explanation = testing::internal::GetCapturedStderr();
    EXPECT_EQ(testing::internal::GetCapturedStdout(), "");
    EXPECT_NE(first, 0);
    EXPECT_THAT(explanation, testing::ContainsRegex("RPDK: .*bogus"));

    testing::internal::CaptureStderr();
    EXPECT_EQ(open_device(), nullptr);
    testing::internal::GetCapturedStderr();
}

TEST(Arguments, ThatAreWrongGiveNoDeviceAndAReason) {
    for (const std::string& arguments : {eal_arguments() + ",bogus=1", eal_arguments() + ",workers=bogus",
                                         eal_arguments() + " -l bogus", std::string{"--vdev rdma_bogus0"}}) {
        EXPECT_TRUE(Child(expect_explained_refusal, arguments).passes()) << arguments;
    }
}

TEST(ShmArguments, MayBeEmpty) {
    const auto role = [] { EXPECT_STREQ(ibv_get_device_name(Owned { open_device() } -> device), "rdma_shm0"); };
    EXPECT_TRUE(Child(role, "").passes());
}

TEST(ShmArguments, MayBeQuotedAndGiveSeveralDevices) {
    const auto role = [] {
        int count = 0;
        ibv_device** const list = ibv_get_device_list(&count);
        ASSERT_EQ(count, 2);
        EXPECT_EQ(list[2], nullptr);
        const Owned first{ibv_open_device(list[0])};
        const Owned second{ibv_open_device(list[1])};
        ibv_free_device_list(list);
        EXPECT_STREQ(ibv_get_device_name(second->device), "other");
        EXPECT_NE(ibv_get_device_guid(first->device), ibv_get_device_guid(second->device));
        End a{first};
        End b{second};
        join(a, b);
        deliver(a, b);
    };
    EXPECT_TRUE(Child(role, " --vdev=rdma_shm0\t\"--vdev\"\n\"rdma_shm1,name=other\" ").passes());
}

}  // namespace
}  // namespace rpdk::verbs_test
