// WRITEs, READs and atomics by one copy, in memory that the target has lent.
//
// The first request with a key goes as packets, and the requester asks for the key. If it opens part of a Buffer, the
// target sends that Buffer's file, and the grant as its QP would apply it. The requester then makes the key check, and
// whatever fails it goes as packets, for the target to refuse. Any change at the target recalls its loans.

#include "shm/device.hpp"
#include "shm/link.hpp"

namespace rpdk::shm {
namespace {

/// Each counts as a packet, which bounds a turn and the wait of a target that recalls.
constexpr std::uint32_t piece_bytes = 16 << 10;

/// To wait for the packets in flight costs a round trip. It pays for a long request, or if many like it follow.
constexpr std::uint32_t most_passed_up = 16;

unsigned right_for(unsigned opcode) {
    return is_atomic(opcode)            ? IBV_ACCESS_REMOTE_ATOMIC
           : opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ
                                        : IBV_ACCESS_REMOTE_WRITE;
}

bool write(Link::Qp& qp, const SendWqe& wqe, const ib::Segment& piece, std::byte* target) {
    std::array<std::byte, 8> end;
    const std::uint32_t end_bytes = piece.last ? std::min<std::uint32_t>(piece.size, end.size()) : 0;
    const std::uint32_t body = piece.size - end_bytes;
    if (body != 0 && !ib::gather(qp, wqe, piece.offset, body, target + piece.offset, copy_bytes)) { return false; }
    if (!piece.last) { return true; }
    if (!ib::gather(qp, wqe, piece.offset + body, end_bytes, end.data(), copy_bytes)) { return false; }
    ib::place_end_last({target + piece.offset + body, end_bytes}, end.data());
    return true;
}

bool apply_atomic(Link::Qp& qp, const SendWqe& wqe, MutableBytes word) {
    // The target must not change if the result has nowhere to go.
    if (wqe.address % 8 != 0 || !ib::suits_atomics(word) ||
        !ib::visit_entries(qp, KeyUser::qp, wqe.entries().data(), 0, 8, access_local_write, [](MutableBytes) {})) {
        return false;
    }
    const std::uint64_t found = wqe.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD
                                    ? ib::add_to(word, wqe.atomic.compare_add)
                                    : ib::swap_if(word, wqe.atomic.compare_add, wqe.atomic.swap);
    // It has been applied, so it must not go as a packet too, even if its region has gone this instant.
    ib::scatter(qp, KeyUser::qp, wqe.entries(), 0, bytes_of(found));
    return true;
}

/// `target` is where the whole request's remote memory starts.
bool copy(Link::Qp& qp, const SendWqe& wqe, const ib::Segment& piece, std::byte* target) {
    if (wqe.opcode == IBV_WR_RDMA_WRITE) { return write(qp, wqe, piece, target); }
    if (is_atomic(wqe.opcode)) { return apply_atomic(qp, wqe, {target, piece.size}); }
    return ib::scatter(qp, KeyUser::qp, wqe.entries(), piece.offset, {target + piece.offset, piece.size});
}

}  // namespace

RPDK_FLATTEN ib::Direct Link::copy_if_lent(Qp& qp, Route& route, const SendWqe& wqe, bool is_oldest) noexcept {
    if (wqe.length == 0) { return ib::Direct::declined; }
    std::byte* const target =
        aimed_->find(qp.settings().peer_qp, wqe.key, wqe.address, wqe.length, right_for(wqe.opcode));
    if (target != nullptr && !is_oldest) {
        return wqe.length > piece_bytes || ++route.passed_up > most_passed_up ? ib::Direct::wait : ib::Direct::declined;
    }
    // A request that is given up halfway starts again as packets.
    const ib::Segment piece = ib::Segment::at(wqe, std::exchange(route.copied, 0), piece_bytes);
    if (target == nullptr || !aimed_->begin_copying() || !copy(qp, wqe, piece, target)) { return ib::Direct::declined; }
    ++sent_;
    if (!piece.last) {
        route.copied = piece.offset + piece.size;
        return ib::Direct::begun;
    }
    counters_.add(Counter::direct_copies);
    return ib::Direct::done;
}

void Link::answer(const std::shared_ptr<Inlet>& inlet, const Note& question) {
    const auto section = worker_.enter();
    Qp* const qp = qp_worker.get(question.qp) == station_.worker() ? device_.find_qp(question.qp) : nullptr;
    const bool is_peer = qp != nullptr && qp->route().lid == inlet->station.lid() && device_.port_state.enabled();
    std::optional<KeyTable::Loan> loan = is_peer ? qp->lend(question.key) : std::nullopt;
    if (loan) { loan->grant.access &= qp->rights_of_peer(); }
    const std::optional<BufferPlace> place =
        loan && loan->grant.access != 0 ? find_buffer(loan->memory, loan->grant.length) : std::nullopt;
    if (!place) { return inlet->answer(question, {}, {-1, 0, 0}); }

    if (!std::exchange(inlet->has_borrowed, true)) { device_.add_borrower(inlet); }
    qp->route().borrower = inlet;
    inlet->answer(question, loan->grant, *place);
}

void Link::recall(Route& route) noexcept {
    const std::shared_ptr<Inlet> borrower = std::exchange(route.borrower, {}).lock();
    if (borrower == nullptr) { return; }
    // The peer may be waiting just so for us.
    if (aimed_ != nullptr) { aimed_->end_copying(); }
    borrower->recall();
}

}  // namespace rpdk::shm
