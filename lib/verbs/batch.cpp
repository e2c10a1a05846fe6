// The ibv_wr_* calls. A batch is posted whole or not at all.

#include "verbs/posting.hpp"

namespace rpdk::verbs {
namespace {

Batch& batch_of(ibv_qp_ex* qp) { return *shim_of(qp).batch; }

SendRequest& begin(ibv_qp_ex* qp, ibv_wr_opcode opcode, RemoteMemory remote = {}) {
    SendRequest& request = batch_of(qp).items.emplace_back().request;
    request.id = qp->wr_id;
    request.opcode = opcode;
    request.flags = qp->wr_flags & ~IBV_SEND_INLINE;  // The setter decides that.
    request.remote = remote;
    return request;
}

/// The request that a setter is about; null, and the batch fails, if there is none.
Batch::Item* latest(Batch& batch) {
    if (batch.items.empty()) { batch.error = EINVAL; }
    return batch.items.empty() ? nullptr : &batch.items.back();
}

void set_entries(ibv_qp_ex* qp, std::size_t count, const ibv_sge* entries) {
    Batch& batch = batch_of(qp);
    Batch::Item* const item = latest(batch);
    if (item == nullptr || count > shim_of(qp).cap.max_send_sge) {
        batch.error = refusal("ibv_wr_set_sge_list", PostStatus::too_many_entries);
        return;
    }
    item->first_entry = static_cast<std::uint32_t>(batch.entries.size());
    item->count = static_cast<std::uint32_t>(count);
    batch.entries.insert(batch.entries.end(), entries, entries + count);
}

/// The program may reuse its memory as soon as this returns.
void set_inline_data(ibv_qp_ex* qp, std::size_t count, const ibv_data_buf* pieces) {
    Batch& batch = batch_of(qp);
    Batch::Item* const item = latest(batch);
    if (item == nullptr) { return; }
    *item = {item->request, static_cast<std::uint32_t>(batch.bytes.size()), 0};
    item->request.flags |= IBV_SEND_INLINE;
    for (const auto& [address, length] : std::span{pieces, count}) {
        if (length > shim_of(qp).cap.max_inline_data - item->count) {
            batch.error = refusal("ibv_wr_set_inline_data", PostStatus::inline_too_long);
            return;
        }
        batch.bytes.insert(batch.bytes.end(), static_cast<std::byte*>(address),
                           static_cast<std::byte*>(address) + length);
        item->count += static_cast<std::uint32_t>(length);
    }
}

void bind_window(ibv_qp_ex* qp, ibv_mw* mw, std::uint32_t key, const ibv_mw_bind_info* range) {
    Batch& batch = batch_of(qp);
    if (mw->type != IBV_MW_TYPE_2) { batch.error = EINVAL; }
    const SendRequest& request = begin(qp, IBV_WR_BIND_MW);
    batch.binds.push_back(bind_request(request.id, request.flags, key, *range));
}

PostStatus enqueue_all(QueuePair& qp, Batch& batch) {
    auto bind = batch.binds.begin();
    for (auto& [request, first, count] : batch.items) {
        if ((request.flags & IBV_SEND_INLINE) != 0) {
            request.local = inline_bytes(std::span{batch.bytes}.subspan(first, count));
        } else {
            request.local = std::span<const ibv_sge>{batch.entries}.subspan(first, count);
        }
        const PostStatus status = request.opcode == IBV_WR_BIND_MW ? qp.enqueue_bind(*bind++) : qp.enqueue(request);
        if (status != PostStatus::ok) { return status; }
    }
    return PostStatus::ok;
}

void end(ibv_qp_ex* qp) {
    Batch& batch = batch_of(qp);
    batch.items.clear();
    batch.entries.clear();
    batch.bytes.clear();
    batch.binds.clear();
    batch.error = 0;
    batch.lock.unlock();
}

int complete(ibv_qp_ex* qp) {
    Qp& pair = shim_of(qp);
    const int error = pair.engine.inherited() ? EIO : pair.batch->error;
    PostStatus status = PostStatus::ok;
    if (error == 0) {
        const Engine::Turn turn{pair.engine};
        status = enqueue_all(pair.native, *pair.batch);
        status == PostStatus::ok ? pair.native.submit() : pair.native.discard();
    }
    end(qp);
    return status == PostStatus::ok ? error : refusal("ibv_wr_complete", status);
}

}  // namespace

void add_batch_calls(ibv_qp_ex& qp) {
    using Key = std::uint32_t;
    using Address = std::uint64_t;

    qp.wr_start = [](ibv_qp_ex* self) { batch_of(self).lock.lock(); };
    qp.wr_complete = complete;
    qp.wr_abort = end;

    qp.wr_send = [](ibv_qp_ex* self) { begin(self, IBV_WR_SEND); };
    qp.wr_send_imm = [](ibv_qp_ex* self, __be32 value) { begin(self, IBV_WR_SEND_WITH_IMM).immediate = value; };
    qp.wr_send_inv = [](ibv_qp_ex* self, Key key) { begin(self, IBV_WR_SEND_WITH_INV).invalidate_key = key; };
    qp.wr_local_inv = [](ibv_qp_ex* self, Key key) { begin(self, IBV_WR_LOCAL_INV).invalidate_key = key; };
    qp.wr_bind_mw = bind_window;
    qp.wr_rdma_read = [](ibv_qp_ex* self, Key key, Address at) { begin(self, IBV_WR_RDMA_READ, {at, key}); };
    qp.wr_rdma_write = [](ibv_qp_ex* self, Key key, Address at) { begin(self, IBV_WR_RDMA_WRITE, {at, key}); };
    qp.wr_rdma_write_imm = [](ibv_qp_ex* self, Key key, Address at, __be32 value) {
        begin(self, IBV_WR_RDMA_WRITE_WITH_IMM, {at, key}).immediate = value;
    };
    qp.wr_atomic_fetch_add = [](ibv_qp_ex* self, Key key, Address at, std::uint64_t addend) {
        begin(self, IBV_WR_ATOMIC_FETCH_AND_ADD, {at, key}).atomic = {addend, 0};
    };
    qp.wr_atomic_cmp_swp = [](ibv_qp_ex* self, Key key, Address at, std::uint64_t compare, std::uint64_t swap) {
        begin(self, IBV_WR_ATOMIC_CMP_AND_SWP, {at, key}).atomic = {compare, swap};
    };

    qp.wr_set_sge_list = set_entries;
    qp.wr_set_sge = [](ibv_qp_ex* self, Key key, Address at, std::uint32_t length) {
        const ibv_sge entry{at, length, key};
        set_entries(self, 1, &entry);
    };
    qp.wr_set_inline_data_list = set_inline_data;
    qp.wr_set_inline_data = [](ibv_qp_ex* self, void* address, std::size_t length) {
        const ibv_data_buf piece{address, length};
        set_inline_data(self, 1, &piece);
    };
    qp.wr_set_ud_addr = [](ibv_qp_ex* self, ibv_ah* ah, std::uint32_t number, std::uint32_t qkey) {
        if (Batch::Item* const item = latest(batch_of(self))) {
            item->request.destination = destination(ah, number, qkey);
        }
    };
}

}  // namespace rpdk::verbs
