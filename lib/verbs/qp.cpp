// Creating and changing QPs and SRQs.

#include <algorithm>

#include "verbs/local_paths.hpp"
#include "verbs/objects.hpp"

namespace rpdk::verbs {
namespace {

/// The ibv_wr_* calls that a QP can be created for.
std::uint64_t send_operations(const Device& device, ibv_qp_type type) {
    const auto with = [&](Capability needed, std::uint64_t operations) { return device.has(needed) ? operations : 0; };
    const std::uint64_t ud = IBV_QP_EX_WITH_SEND | with(Capability::send_immediate, IBV_QP_EX_WITH_SEND_WITH_IMM);
    const std::uint64_t uc = ud | IBV_QP_EX_WITH_RDMA_WRITE |
                             with(Capability::write_immediate, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM) |
                             with(Capability::invalidate, IBV_QP_EX_WITH_LOCAL_INV) |
                             with(Capability::windows_type2, IBV_QP_EX_WITH_BIND_MW);
    const std::uint64_t rc =
        uc | IBV_QP_EX_WITH_RDMA_READ | with(Capability::invalidate, IBV_QP_EX_WITH_SEND_WITH_INV) |
        with(Capability::atomics, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD);
    return type == IBV_QPT_RC ? rc : type == IBV_QPT_UC ? uc : ud;
}

Result<> check_options(ibv_context* context, const ibv_qp_init_attr_ex& attr) {
    const Device& device = shim_of(context).engine.device;
    const auto gives = [&](unsigned options) { return (attr.comp_mask & options) != 0; };
    if (attr.qp_type != IBV_QPT_RC && attr.qp_type != IBV_QPT_UC && attr.qp_type != IBV_QPT_UD) {
        return unsupported("QPs but RC, UC and UD");
    }
    if (gives(~(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)) ||
        (gives(IBV_QP_INIT_ATTR_CREATE_FLAGS) && attr.create_flags != 0)) {
        return unsupported("XRC, segmentation offload, RSS or QP creation flags");
    }
    if (gives(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) && (attr.send_ops_flags & ~send_operations(device, attr.qp_type)) != 0) {
        return unsupported("such send operations on this type of QP");
    }
    if (!gives(IBV_QP_INIT_ATTR_PD) || attr.pd == nullptr || attr.send_cq == nullptr || attr.recv_cq == nullptr) {
        return invalid("a QP needs a PD, a send CQ and a receive CQ");
    }
    if (attr.pd->context != context || attr.send_cq->context != context || attr.recv_cq->context != context ||
        (attr.srq != nullptr && attr.srq->context != context)) {
        return invalid("a QP's PD, CQs and SRQ must be of one context");
    }
    return {};
}

/// By the names that verbs gives them.
Result<> check_sizes(const DeviceInfo& device, const ibv_qp_cap& cap, bool has_srq) {
    RPDK_TRY(check_limit("max_send_wr", cap.max_send_wr, device.attributes.max_qp_wr));
    RPDK_TRY(check_limit("max_send_sge", cap.max_send_sge, device.attributes.max_sge));
    RPDK_TRY(check_limit("max_inline_data", cap.max_inline_data, device.max_inline));
    if (has_srq) { return {}; }
    RPDK_TRY(check_limit("max_recv_wr", cap.max_recv_wr, device.attributes.max_qp_wr));
    return check_limit("max_recv_sge", cap.max_recv_sge, device.attributes.max_sge);
}

Result<> fill(Qp& qp, ibv_qp_init_attr_ex& attr) {
    RPDK_TRY(check_sizes(qp.engine.device.info(), attr.cap, attr.srq != nullptr));
    const QpConfig config{.type = attr.qp_type,
                          .send_cq = &shim_of(attr.send_cq).native,
                          .receive_cq = &shim_of(attr.recv_cq).native,
                          .srq = attr.srq != nullptr ? &shim_of(attr.srq).native : nullptr,
                          .send_depth = attr.cap.max_send_wr,
                          .receive_depth = attr.cap.max_recv_wr,
                          .max_send_sge = std::max(attr.cap.max_send_sge, 1U),
                          .max_receive_sge = std::max(attr.cap.max_recv_sge, 1U),
                          .max_inline = attr.cap.max_inline_data,
                          .signal_all = attr.sq_sig_all != 0,
                          .context = qp.subscriber()};
    qp.native = RPDK_TRY(shim_of(attr.pd).native.create_qp(config));
    qp.cap = attr.cap = RPDK_TRY(qp.native.query()).cap;
    qp.signal_all = config.signal_all;

    shim_of(attr.recv_cq).has_roce_datagrams |= attr.qp_type == IBV_QPT_UD && is_ethernet(qp.engine.device);

    ibv_qp& base = qp.qp_base;
    base.context = attr.pd->context;
    base.qp_context = attr.qp_context;
    base.pd = attr.pd;
    base.send_cq = attr.send_cq;
    base.recv_cq = attr.recv_cq;
    base.srq = attr.srq;
    base.qp_num = qp.native.number();
    base.qp_type = attr.qp_type;
    if ((attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0) {
        qp.batch = std::make_unique<Batch>();
        add_batch_calls(qp);
    }
    return {};
}

ibv_qp* create_qp(ibv_context* context, ibv_qp_init_attr_ex* attr) {
    constexpr std::string_view call = "ibv_create_qp";
    if (status_of(call, [&] { return check_options(context, *attr); }) != 0) { return nullptr; }
    Object* const srq = attr->srq != nullptr ? &shim_of(attr->srq) : nullptr;
    Qp* const qp =
        create<Qp>(call, context, {&shim_of(attr->pd), &shim_of(attr->send_cq), &shim_of(attr->recv_cq), srq},
                   [&](Qp& made) { return fill(made, *attr); });
    return qp != nullptr ? &qp->qp_base : nullptr;
}

}  // namespace

void add_qp_calls(verbs_context& calls) { calls.create_qp_ex = create_qp; }

extern "C" {

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
    // The extended structure starts with the fields of the plain one.
    ibv_qp_init_attr_ex attr{};
    std::memcpy(&attr, qp_init_attr, offsetof(ibv_qp_init_attr_ex, comp_mask));
    attr.comp_mask = IBV_QP_INIT_ATTR_PD;
    attr.pd = pd;
    ibv_qp* const qp = create_qp(pd->context, &attr);
    qp_init_attr->cap = attr.cap;
    return qp;
}

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) { return shim_of(qp).batch != nullptr ? &shim_of(qp) : nullptr; }

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
    Qp& pair = shim_of(qp);
    return control(__func__, pair, [&] {
        // Adapters take too many retries as the most that they have.
        constexpr std::uint8_t most_retries = 7;
        ibv_qp_attr change = *attr;
        change.retry_cnt = std::min(change.retry_cnt, most_retries);
        change.rnr_retry = std::min(change.rnr_retry, most_retries);
        if ((attr_mask & IBV_QP_AV) != 0) { change.ah_attr = native_path(pair.engine.device, change.ah_attr); }
        return pair.native.modify(change, attr_mask).map([&] {
            pair.show_state();
            if (qp->state == IBV_QPS_RESET) { pair.forget_completions(); }
        });
    });
}

int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int /*attr_mask*/, ibv_qp_init_attr* init_attr) {
    Qp& pair = shim_of(qp);
    return control(__func__, pair, [&]() -> Result<> {
        *attr = RPDK_TRY(pair.native.query());
        if (init_attr != nullptr) {
            *init_attr = {qp->qp_context, qp->send_cq, qp->recv_cq, qp->srq, pair.cap, qp->qp_type, pair.signal_all};
        }
        pair.show_state();
        return {};
    });
}

/// Only the end of a WRITE is sure to land last.
int ibv_query_qp_data_in_order(ibv_qp* /*qp*/, ibv_wr_opcode /*op*/, std::uint32_t /*flags*/) { return 0; }

int ibv_destroy_qp(ibv_qp* qp) { return shim_of(qp).destroy(__func__); }

int ibv_attach_mcast(ibv_qp* qp, const ibv_gid* gid, std::uint16_t /*lid*/) {
    return control(__func__, shim_of(qp),
                   [&] { return shim_of(qp).native.attach_multicast(IpAddress::from_gid(*gid)); });
}

int ibv_detach_mcast(ibv_qp* qp, const ibv_gid* gid, std::uint16_t /*lid*/) {
    return control(__func__, shim_of(qp),
                   [&] { return shim_of(qp).native.detach_multicast(IpAddress::from_gid(*gid)); });
}

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
    return create<Srq>(__func__, pd->context, {&shim_of(pd)}, [&](Srq& srq) -> Result<> {
        ibv_srq_attr& sizes = srq_init_attr->attr;
        const SrqConfig config{sizes.max_wr, std::max(sizes.max_sge, 1U), srq.subscriber()};
        srq.native = RPDK_TRY(shim_of(pd).native.create_srq(srq.engine.worker, config));
        const ibv_srq_attr given = RPDK_TRY(srq.native.query());
        sizes = {given.max_wr, given.max_sge, sizes.srq_limit};
        srq.context = pd->context;
        srq.srq_context = srq_init_attr->srq_context;
        srq.pd = pd;
        return {};
    });
}

int ibv_modify_srq(ibv_srq* srq, ibv_srq_attr* srq_attr, int srq_attr_mask) {
    SharedReceiveQueue& queue = shim_of(srq).native;
    return control(__func__, shim_of(srq), [&]() -> Result<> {
        RPDK_TRY(check_limit("the mask", srq_attr_mask, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT));
        const bool resizes = (srq_attr_mask & IBV_SRQ_MAX_WR) != 0;
        const bool limits = (srq_attr_mask & IBV_SRQ_LIMIT) != 0;
        // Checked first, so that a refused change changes nothing.
        if (resizes && limits) { RPDK_TRY(check_limit("srq_limit", srq_attr->srq_limit, srq_attr->max_wr)); }
        if (resizes) { RPDK_TRY(queue.resize(srq_attr->max_wr)); }
        return limits ? queue.set_limit(srq_attr->srq_limit) : Result<>{};
    });
}

int ibv_query_srq(ibv_srq* srq, ibv_srq_attr* srq_attr) {
    return control(__func__, shim_of(srq), [&] {
        return shim_of(srq).native.query().map([&](const ibv_srq_attr& current) { *srq_attr = current; });
    });
}

int ibv_destroy_srq(ibv_srq* srq) { return shim_of(srq).destroy(__func__); }

}  // extern "C"
}  // namespace rpdk::verbs
