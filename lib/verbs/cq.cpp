// Completion queues, plain and extended, and their channels.

#include <bit>

#include "verbs/objects.hpp"

namespace rpdk::verbs {
namespace {

/// Adapters round a CQ up, and programs have come to lean on the slack.
Result<std::uint32_t> depth_for(const Engine& engine, std::uint32_t asked) {
    const std::uint32_t limit = engine.device.info().attributes.max_cqe;
    RPDK_TRY(check_range("cqe", asked, 1, limit));
    return std::min(std::bit_ceil(asked), limit);
}

/// On Ethernet, mlx5 tells a datagram's kind of header in place of its service level, and UCX drops it otherwise.
void show_network_headers(std::span<ibv_wc> completions) noexcept {
    for (ibv_wc& each : completions) {
        if ((each.wc_flags & IBV_WC_GRH) != 0) {
            each.sl = static_cast<std::uint8_t>(std::exchange(each.vendor_err, 0));
        }
    }
}

int poll_cq(ibv_cq* cq, int num_entries, ibv_wc* wc) noexcept {
    Cq& queue = shim_of(cq);
    if (queue.engine.inherited() || num_entries < 0) [[unlikely]] {
        return -with_errno(num_entries < 0 ? EINVAL : EIO);
    }
    const Engine::Turn turn{queue.engine};
    queue.engine.note_poll();
    const std::span<ibv_wc> taken = queue.native.poll({wc, static_cast<std::size_t>(num_entries)});
    if (queue.has_roce_datagrams) [[unlikely]] { show_network_headers(taken); }
    return static_cast<int>(taken.size());
}

int req_notify_cq(ibv_cq* cq, int solicited_only) {
    Cq& queue = shim_of(cq);
    return status_of("ibv_req_notify_cq", [&]() -> Result<> {
        RPDK_TRY(queue.engine.check_own());
        const Engine::Turn turn{queue.engine};
        queue.engine.note_arming();
        return queue.native.arm(solicited_only != 0);
    });
}

int next_poll(ibv_cq_ex* cq) {
    ibv_wc& taken = shim_of(cq).current;
    const int count = poll_cq(ibv_cq_ex_to_cq(cq), 1, &taken);
    if (count != 1) { return count == 0 ? ENOENT : -count; }
    cq->wr_id = taken.wr_id;
    cq->status = taken.status;
    return 0;
}

int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attr) {
    if (attr != nullptr && attr->comp_mask != 0) { return EINVAL; }
    shim_of(cq).polling.lock();
    const int status = next_poll(cq);
    if (status != 0) { shim_of(cq).polling.unlock(); }
    return status;
}

template <auto field, class Value>
Value current(ibv_cq_ex* cq) {
    return shim_of(cq).current.*field;
}

void add_extended_calls(ibv_cq_ex& cq) {
    cq.start_poll = start_poll;
    cq.next_poll = next_poll;
    cq.end_poll = [](ibv_cq_ex* self) { shim_of(self).polling.unlock(); };
    cq.read_opcode = current<&ibv_wc::opcode>;
    cq.read_vendor_err = current<&ibv_wc::vendor_err>;
    cq.read_byte_len = current<&ibv_wc::byte_len>;
    cq.read_imm_data = [](ibv_cq_ex* self) { return shim_of(self).current.imm_data; };
    cq.read_qp_num = current<&ibv_wc::qp_num>;
    cq.read_src_qp = current<&ibv_wc::src_qp>;
    cq.read_wc_flags = current<&ibv_wc::wc_flags>;
    cq.read_slid = current<&ibv_wc::slid>;
    cq.read_sl = current<&ibv_wc::sl>;
    cq.read_dlid_path_bits = current<&ibv_wc::dlid_path_bits>;
}

Result<> check_options(const ibv_cq_init_attr_ex& attr) {
    const std::uint32_t flags = (attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ? attr.flags : 0;
    if ((attr.wc_flags & ~std::uint64_t{IBV_WC_STANDARD_FLAGS}) != 0) {
        return unsupported("timestamps, VLANs, flow tags or tag matching in completions");
    }
    if ((attr.comp_mask & ~IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 || (flags & ~IBV_CREATE_CQ_ATTR_SINGLE_THREADED) != 0) {
        return unsupported("parent domains, or CQs that ignore an overrun");
    }
    return check_limit("comp_vector", attr.comp_vector, 0);
}

ibv_cq_ex* create_cq(ibv_context* context, ibv_cq_init_attr_ex* attr) {
    return create<Cq>("ibv_create_cq", context, {}, [&](Cq& cq) -> Result<> {
        RPDK_TRY(check_options(*attr));
        if (attr->channel != nullptr && attr->channel->context != context) {
            return invalid("the channel is of another context");
        }
        const std::uint32_t depth = RPDK_TRY(depth_for(cq.engine, attr->cqe));
        cq.native = RPDK_TRY(cq.engine.worker.create_cq(depth, cq.subscriber()));
        cq.context = context;
        cq.channel = attr->channel;
        cq.cq_context = attr->cq_context;
        cq.cqe = static_cast<int>(cq.native.depth());
        add_extended_calls(cq);
        if (cq.channel != nullptr) { ++std::atomic_ref{cq.channel->refcnt}; }
        return {};
    });
}

}  // namespace

void add_cq_calls(verbs_context& calls) {
    calls.context.ops.poll_cq = poll_cq;
    calls.context.ops.req_notify_cq = req_notify_cq;
    calls.create_cq_ex = create_cq;
}

extern "C" {

ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel, int comp_vector) {
    ibv_cq_init_attr_ex attr{static_cast<std::uint32_t>(cqe),
                             cq_context,
                             channel,
                             static_cast<std::uint32_t>(comp_vector),
                             0,
                             0,
                             0,
                             nullptr};
    return ibv_cq_ex_to_cq(create_cq(context, &attr));
}

int ibv_resize_cq(ibv_cq* cq, int cqe) {
    Cq& queue = shim_of(cq);
    return control(__func__, queue, [&]() -> Result<> {
        const std::uint32_t depth = RPDK_TRY(depth_for(queue.engine, cqe));
        RPDK_TRY(queue.native.resize(depth));
        queue.cqe = static_cast<int>(queue.native.depth());
        return {};
    });
}

int ibv_destroy_cq(ibv_cq* cq) { return shim_of(cq).destroy(__func__); }

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
    return pointer_from(__func__, [&]() -> Result<ibv_comp_channel*> {
        auto channel = std::make_unique<CompletionChannel>(shim_of(context).engine);
        static_cast<ibv_comp_channel&>(*channel) = {context, channel->events.descriptor(), 0};
        if (channel->fd < 0) { return system_failure(errno, "cannot make its descriptor"); }
        return channel.release();
    });
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
    if (static_cast<CompletionChannel*>(channel)->engine.inherited()) { return 0; }
    if (std::atomic_ref{channel->refcnt} != 0) { return with_errno(EBUSY); }
    delete static_cast<CompletionChannel*>(channel);
    return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
    Engine& engine = static_cast<CompletionChannel*>(channel)->engine;
    if (engine.inherited()) { return with_errno(EIO), -1; }
    Mailbox<Cq*>& events = static_cast<CompletionChannel*>(channel)->events;
    if (events.would_block()) {
        engine.poll_before_waiting([&] { return !events.empty(); });
    }
    const auto taken = events.take([](Cq* each) { ++each->unacknowledged; });
    if (!taken) { return -1; }
    *cq = ibv_cq_ex_to_cq(*taken);
    *cq_context = (*taken)->cq_context;
    return 0;
}

void ibv_ack_cq_events(ibv_cq* cq, unsigned nevents) { shim_of(cq).unacknowledged -= static_cast<int>(nevents); }

}  // extern "C"
}  // namespace rpdk::verbs
