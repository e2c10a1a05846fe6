// Names and rates. Scripts search logs for these names, so they are the ones that people know.

#include <infiniband/verbs.h>

#include <algorithm>
#include <array>

namespace {

/// `names` are in the order of the enumeration, from `first`.
const char* name_of(int value, int first, std::initializer_list<const char*> names) {
    return value >= first && value - first < std::ssize(names) ? names.begin()[value - first] : "unknown";
}

struct Rate {
    ibv_rate rate;
    int multiple;  ///< Of 2.5 Gbit/s; -1 where verbs give it none.
    int megabits;
};

constexpr auto rates = std::to_array<Rate>({
    {IBV_RATE_2_5_GBPS, 1, 2'500},     {IBV_RATE_5_GBPS, 2, 5'000},          {IBV_RATE_10_GBPS, 4, 10'000},
    {IBV_RATE_14_GBPS, -1, 14'062},    {IBV_RATE_20_GBPS, 8, 20'000},        {IBV_RATE_25_GBPS, -1, 25'781},
    {IBV_RATE_28_GBPS, 11, 28'125},    {IBV_RATE_30_GBPS, 12, 30'000},       {IBV_RATE_40_GBPS, 16, 40'000},
    {IBV_RATE_50_GBPS, 20, 53'125},    {IBV_RATE_56_GBPS, -1, 56'250},       {IBV_RATE_60_GBPS, 24, 60'000},
    {IBV_RATE_80_GBPS, 32, 80'000},    {IBV_RATE_100_GBPS, -1, 103'125},     {IBV_RATE_112_GBPS, -1, 112'500},
    {IBV_RATE_120_GBPS, 48, 120'000},  {IBV_RATE_168_GBPS, -1, 168'750},     {IBV_RATE_200_GBPS, -1, 206'250},
    {IBV_RATE_300_GBPS, -1, 309'375},  {IBV_RATE_400_GBPS, 160, 425'000},    {IBV_RATE_600_GBPS, 240, 637'500},
    {IBV_RATE_800_GBPS, 320, 850'000}, {IBV_RATE_1200_GBPS, 480, 1'275'000},
});

template <class Value>
Rate rate_with(Value Rate::*field, Value value) {
    const auto* const found = std::ranges::find(rates, value, field);
    return found != rates.end() && value > 0 ? *found : Rate{IBV_RATE_MAX, -1, -1};
}

}  // namespace

extern "C" {

int ibv_rate_to_mult(ibv_rate rate) { return rate_with(&Rate::rate, rate).multiple; }
int ibv_rate_to_mbps(ibv_rate rate) { return rate_with(&Rate::rate, rate).megabits; }
ibv_rate mult_to_ibv_rate(int mult) { return rate_with(&Rate::multiple, mult).rate; }
ibv_rate mbps_to_ibv_rate(int mbps) { return rate_with(&Rate::megabits, mbps).rate; }

const char* ibv_node_type_str(ibv_node_type node_type) {
    return name_of(node_type, IBV_NODE_CA,
                   {"InfiniBand channel adapter", "InfiniBand switch", "InfiniBand router", "iWARP NIC", "usNIC",
                    "usNIC UDP", "unspecified"});
}

const char* ibv_port_state_str(ibv_port_state port_state) {
    return name_of(port_state, IBV_PORT_NOP,
                   {"no state change (NOP)", "down", "init", "armed", "active", "active defer"});
}

// clang-format off
const char* ibv_event_type_str(ibv_event_type event) {
    return name_of(event, IBV_EVENT_CQ_ERR, {
        "CQ error", "local work queue catastrophic error", "invalid request local work queue error",
        "local access violation work queue error", "communication established", "send queue drained", "path migrated",
        "path migration request error", "local catastrophic error", "port active", "port error", "LID change",
        "P_Key change", "SM change", "SRQ catastrophic error", "SRQ limit reached", "last WQE reached",
        "client reregistration", "GID table change", "WQ fatal"});
}

const char* ibv_wc_status_str(ibv_wc_status status) {
    return name_of(status, IBV_WC_SUCCESS, {
        "success", "local length error", "local QP operation error", "local EE context operation error",
        "local protection error", "Work Request Flushed Error", "memory management operation error",
        "bad response error", "local access error", "remote invalid request error", "remote access error",
        "remote operation error", "transport retry counter exceeded", "RNR retry counter exceeded",
        "local RDD violation error", "remote invalid RD request", "aborted error", "invalid EE context number",
        "invalid EE context state", "fatal error", "response timeout error", "general error", "TM error",
        "TM software rendezvous"});
}
// clang-format on

}  // extern "C"
