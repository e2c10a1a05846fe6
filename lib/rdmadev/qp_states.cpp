#include "rdmadev/qp_states.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "base/failures.hpp"
#include "rdmadev/paths.hpp"

namespace rpdk {
namespace {

struct Masks {
    unsigned required = 0;
    unsigned optional = 0;
};

struct Transition {
    ibv_qp_state from;
    ibv_qp_state to;
    Masks masks;
};

constexpr unsigned migration = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
constexpr unsigned rights = IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY;
constexpr unsigned placement = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
constexpr unsigned responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr unsigned requester = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
constexpr unsigned peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
constexpr unsigned running = IBV_QP_CUR_STATE | rights | IBV_QP_MIN_RNR_TIMER | migration;

/// IBTA volume 1, 11.2.4.2, for all services at once: attributes_of() then leaves out what a service does not have.
/// Besides these, any state may go to RESET, and any other to ERR.
constexpr std::array<Transition, 9> transitions{{
    {IBV_QPS_RESET, IBV_QPS_INIT, {placement | rights, 0}},
    {IBV_QPS_INIT, IBV_QPS_INIT, {0, placement | rights}},
    {IBV_QPS_INIT, IBV_QPS_RTR, {peer | responder, IBV_QP_ALT_PATH | IBV_QP_PKEY_INDEX | rights}},
    {IBV_QPS_RTR, IBV_QPS_RTS, {IBV_QP_SQ_PSN | requester, running}},
    {IBV_QPS_RTS, IBV_QPS_RTS, {0, running}},
    {IBV_QPS_RTS, IBV_QPS_SQD, {0, IBV_QP_EN_SQD_ASYNC_NOTIFY}},
    {IBV_QPS_SQD, IBV_QPS_RTS, {0, running}},
    {IBV_QPS_SQD, IBV_QPS_SQD, {0, IBV_QP_AV | placement | rights | requester | responder | migration}},
    {IBV_QPS_SQE, IBV_QPS_RTS, {0, IBV_QP_CUR_STATE | rights}},
}};

unsigned attributes_of(ibv_qp_type type) {
    constexpr unsigned all = IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY | placement | IBV_QP_SQ_PSN;
    constexpr unsigned connected = all | IBV_QP_ACCESS_FLAGS | peer | migration;
    if (type == IBV_QPT_RC) { return connected | requester | responder; }
    return type == IBV_QPT_UC ? connected : all | IBV_QP_QKEY;
}

std::optional<Masks> find_transition(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) { return Masks{}; }
    for (const Transition& transition : transitions) {
        if (transition.from == from && transition.to == to) {
            // Once it has sent, only an RC QP can change its port.
            const unsigned usable =
                attributes_of(type) & ~(from == IBV_QPS_SQD && type != IBV_QPT_RC ? IBV_QP_PORT : 0);
            return Masks{transition.masks.required & usable, transition.masks.optional & usable};
        }
    }
    return std::nullopt;
}

std::string describe(unsigned mask) {
    // By bit of ibv_qp_attr_mask.
    static constexpr std::array<std::string_view, 21> names{"STATE",
                                                            "CUR_STATE",
                                                            "EN_SQD_ASYNC_NOTIFY",
                                                            "ACCESS_FLAGS",
                                                            "PKEY_INDEX",
                                                            "PORT",
                                                            "QKEY",
                                                            "AV",
                                                            "PATH_MTU",
                                                            "TIMEOUT",
                                                            "RETRY_CNT",
                                                            "RNR_RETRY",
                                                            "RQ_PSN",
                                                            "MAX_QP_RD_ATOMIC",
                                                            "ALT_PATH",
                                                            "MIN_RNR_TIMER",
                                                            "SQ_PSN",
                                                            "MAX_DEST_RD_ATOMIC",
                                                            "PATH_MIG_STATE",
                                                            "CAP",
                                                            "DEST_QPN"};
    std::vector<std::string> set;
    for (; mask != 0; mask &= mask - 1) {
        const auto bit = static_cast<unsigned>(std::countr_zero(mask));
        set.push_back(bit < names.size() ? fmt::format("IBV_QP_{}", names[bit]) : fmt::format("bit {}", bit));
    }
    return comma_separated(set);
}

Result<> check_transition(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to, unsigned mask) {
    const auto step = [&] { return fmt::format("{} to {}", name(from), name(to)); };
    const std::optional<Masks> masks = find_transition(type, from, to);
    if (!masks) { return invalid("a QP cannot go from " + step(), "go through RESET, INIT, RTR and RTS in turn"); }
    if (const unsigned missing = masks->required & ~mask; missing != 0) {
        return invalid(fmt::format("going from {} needs {}", step(), describe(missing)), "add that to the mask");
    }
    if (const unsigned extra = mask & ~(masks->required | masks->optional | IBV_QP_STATE); extra != 0) {
        return invalid(fmt::format("going from {} cannot change {}", step(), describe(extra)),
                       "take that out of the mask");
    }
    if ((mask & migration) != 0) {
        return fail(std::errc::operation_not_supported, "there is no automatic path migration",
                    "take " + describe(mask & migration) + " out of the mask");
    }
    return {};
}

ibv_qp_attr merge(ibv_qp_attr next, const ibv_qp_attr& change, unsigned mask) {
    const auto take = [&](unsigned bit, auto ibv_qp_attr::*field) {
        if ((mask & bit) != 0) { next.*field = change.*field; }
    };
    next.en_sqd_async_notify = 0;
    take(IBV_QP_STATE, &ibv_qp_attr::qp_state);
    take(IBV_QP_EN_SQD_ASYNC_NOTIFY, &ibv_qp_attr::en_sqd_async_notify);
    take(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
    take(IBV_QP_PKEY_INDEX, &ibv_qp_attr::pkey_index);
    take(IBV_QP_PORT, &ibv_qp_attr::port_num);
    take(IBV_QP_QKEY, &ibv_qp_attr::qkey);
    take(IBV_QP_AV, &ibv_qp_attr::ah_attr);
    take(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
    take(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
    take(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
    take(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
    take(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
    take(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
    take(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer);
    take(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
    take(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
    take(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
    return next;
}

/// PSNs are not checked: programs pass random words, and only the low bits count.
Result<> check_values(driver::Device& device, const ibv_qp_attr& next, unsigned mask) {
    RPDK_TRY(check_port(device, next.port_num));
    RPDK_TRY(check_limit("pkey_index", next.pkey_index, device.pkeys(next.port_num).size() - 1));
    RPDK_TRY(check_limit("timeout", next.timeout, 31));
    RPDK_TRY(check_limit("min_rnr_timer", next.min_rnr_timer, 31));
    RPDK_TRY(check_limit("retry_cnt", next.retry_cnt, 7));
    RPDK_TRY(check_limit("rnr_retry", next.rnr_retry, 7));
    RPDK_TRY(check_limit("dest_qp_num", next.dest_qp_num, multicast_qp - 1));
    RPDK_TRY(check_limit("max_rd_atomic", next.max_rd_atomic, device.info.attributes.max_qp_init_rd_atom));
    RPDK_TRY(check_limit("max_dest_rd_atomic", next.max_dest_rd_atomic, device.info.attributes.max_qp_rd_atom));
    if ((mask & IBV_QP_PATH_MTU) != 0) {
        RPDK_TRY(check_range("path_mtu, which cannot exceed the port's active_mtu,", next.path_mtu, IBV_MTU_256,
                             device.query_port(next.port_num).active_mtu));
    }
    if ((mask & IBV_QP_AV) != 0) {
        RPDK_TRY(check_path(device, next.ah_attr));
        if (next.ah_attr.port_num != next.port_num) {
            return invalid(fmt::format("the path leaves by port {}, but the QP is on port {}", next.ah_attr.port_num,
                                       next.port_num),
                           "make ah_attr.port_num and port_num equal");
        }
        if (IpAddress::from_gid(next.ah_attr.grh.dgid).is_multicast()) {
            return invalid("a connected QP cannot send to a multicast group", "use a UD QP");
        }
    }
    return {};
}

}  // namespace

std::string_view name(ibv_qp_state state) noexcept {
    static constexpr std::array<std::string_view, 7> names{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
    return state < names.size() ? names[state] : "an unknown state";
}

Result<ibv_qp_attr> plan_change(driver::Device& device, ibv_qp_type type, const ibv_qp_attr& current,
                                const ibv_qp_attr& change, unsigned mask) {
    if ((mask & IBV_QP_CUR_STATE) != 0 && change.cur_qp_state != current.qp_state) {
        return invalid(fmt::format("the QP is in {}, not {}", name(current.qp_state), name(change.cur_qp_state)),
                       "correct cur_qp_state, or take IBV_QP_CUR_STATE out of the mask");
    }
    const ibv_qp_attr next = merge(current, change, mask);
    RPDK_TRY(check_transition(type, current.qp_state, next.qp_state, mask));
    if (next.qp_state == IBV_QPS_RESET) {
        ibv_qp_attr fresh{};
        fresh.cap = current.cap;
        return fresh;
    }
    if (next.qp_state == IBV_QPS_SQD) { RPDK_TRY(device.require(Capability::send_queue_drain)); }
    if (next.qp_state != IBV_QPS_ERR) { RPDK_TRY(check_values(device, next, mask)); }
    return next;
}

}  // namespace rpdk
