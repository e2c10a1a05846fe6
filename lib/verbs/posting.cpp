// ibv_post_send() and its kin.

#include "verbs/posting.hpp"

#include "rdmadev/request_checks.hpp"

namespace rpdk::verbs {
namespace {

/// A negative count becomes one that is too large.
template <class Request>
std::span<const ibv_sge> entries_of(const Request& wr) noexcept {
    return {wr.sg_list, static_cast<std::size_t>(wr.num_sge)};
}

PostStatus enqueue(Qp& qp, const ibv_send_wr& wr) noexcept {
    if (wr.opcode == IBV_WR_BIND_MW) [[unlikely]] {
        if (wr.bind_mw.mw == nullptr || wr.bind_mw.mw->type != IBV_MW_TYPE_2) { return PostStatus::wrong_opcode; }
        return qp.native.enqueue_bind(bind_request(wr.wr_id, wr.send_flags, wr.bind_mw.rkey, wr.bind_mw.bind_info));
    }
    if (wr.num_sge < 0) [[unlikely]] { return PostStatus::too_many_entries; }

    SendRequest request{.id = wr.wr_id,
                        .opcode = wr.opcode,
                        .flags = wr.send_flags,
                        .local = entries_of(wr),
                        .remote = {wr.wr.rdma.remote_addr, wr.wr.rdma.rkey},
                        .immediate = wr.imm_data,
                        .invalidate_key = wr.invalidate_rkey};
    if (qp.qp_base.qp_type == IBV_QPT_UD) {
        request.destination = destination(wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);
    } else if (needs_response(wr.opcode)) {
        request.flags &= ~IBV_SEND_INLINE;  // Adapters ignore it here, so programs leave it set.
        if (is_atomic(wr.opcode)) {
            request.remote.key = wr.wr.atomic.rkey;
            request.atomic = {wr.wr.atomic.compare_add, wr.wr.atomic.swap};
        }
    }
    return qp.native.enqueue(request);
}

/// Enqueues a list as far as it is accepted, and then submits that.
template <class Request, class Enqueue, class Submit>
int post(std::string_view call, Engine& engine, Request* wr, Request** bad_wr, Enqueue enqueue_one,
         Submit submit) noexcept {
    PostStatus status = PostStatus::ok;
    if (!engine.inherited()) [[likely]] {
        const Engine::Turn turn{engine};
        while (wr != nullptr && (status = enqueue_one(*wr)) == PostStatus::ok) { wr = wr->next; }
        submit();
    }
    if (wr == nullptr) [[likely]] { return 0; }
    if (bad_wr != nullptr) { *bad_wr = wr; }
    return engine.inherited() ? with_errno(EIO) : refusal(call, status);
}

int post_send(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
    Qp& pair = shim_of(qp);
    return post(
        "ibv_post_send", pair.engine, wr, bad_wr, [&](const ibv_send_wr& each) { return enqueue(pair, each); },
        [&] { pair.native.submit(); });
}

template <class Queue>
int post_receives(Queue* queue, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
    auto& receiver = shim_of(queue);
    return post(
        "posting a receive", receiver.engine, wr, bad_wr,
        [&](const ibv_recv_wr& each) {
            return receiver.native.enqueue_receive({each.wr_id, entries_of(each)});
        },
        [&] { receiver.native.submit_receives(); });
}

int bind_mw(ibv_qp* qp, ibv_mw* mw, ibv_mw_bind* bind) {
    Qp& pair = shim_of(qp);
    return control("ibv_bind_mw", pair, [&]() -> Result<> {
        const std::uint32_t key = ibv_inc_rkey(mw->rkey);
        RPDK_TRY(
            to_result(pair.native.enqueue_bind(bind_request(bind->wr_id, bind->send_flags, key, bind->bind_info))));
        pair.native.submit();
        mw->rkey = key;
        return {};
    });
}

}  // namespace

int refusal(std::string_view call, PostStatus status) {
    // Programs post until the queue is full.
    return status == PostStatus::queue_full ? with_errno(ENOMEM) : status_of(call, [&] { return to_result(status); });
}

void add_posting_calls(verbs_context& calls) {
    calls.context.ops.post_send = post_send;
    calls.context.ops.post_recv = post_receives<ibv_qp>;
    calls.context.ops.post_srq_recv = post_receives<ibv_srq>;
    calls.context.ops.bind_mw = bind_mw;
}

}  // namespace rpdk::verbs
