#pragma once

#include "ib/packet.hpp"
#include "ib/payload.hpp"

namespace rpdk::ib {

/// What became of a request. RC and UC answer each differently (IBTA volume 1, 9.9.3).
enum class Verdict : std::uint8_t {
    accepted,
    no_receive,
    too_long,     ///< For its receive.
    bad_receive,  ///< The receive's own keys are wrong.
    bad_opcode,   ///< Out of sequence, or not enabled on the QP.
    bad_operand,  ///< A wrong length, a misaligned atomic, or one READ or atomic too many.
    forbidden,    ///< By its key.
};

[[nodiscard]] constexpr Counter counter_of(Verdict verdict) noexcept {
    switch (verdict) {
        case Verdict::no_receive: return Counter::rx_drop_no_receive;
        case Verdict::too_long: return Counter::rx_drop_too_long;
        case Verdict::bad_opcode:
        case Verdict::bad_operand: return Counter::rx_drop_invalid_request;
        default: return Counter::rx_drop_access;
    }
}

/// The completion of the receive that the last packet of a message has used.
[[nodiscard]] inline ibv_wc receive_completion(const Packet& packet, std::uint32_t length) noexcept {
    ibv_wc completion{};
    completion.opcode = packet.operation() == Operation::write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
    completion.byte_len = length;
    if (packet.has(OpcodeInfo::immediate)) {
        completion.wc_flags = IBV_WC_WITH_IMM;
        completion.imm_data = packet.immediate();
    } else if (packet.has(OpcodeInfo::invalidate)) {
        completion.wc_flags = IBV_WC_WITH_INV;
        completion.invalidated_rkey = be32toh(packet.immediate());
    }
    return completion;
}

template <class H>
void fail_receive(H& host, ibv_wc_status status) noexcept {
    ibv_wc completion{};
    completion.opcode = IBV_WC_RECV;
    completion.status = status;
    host.complete_receive(completion, true);
}

/// Places the packets of SENDs and WRITEs, which the caller has put in order. A packet that is refused for want of a
/// receive changes nothing, and can be offered again.
template <class H>
class Assembler {
public:
    [[nodiscard]] Operation in_progress() const noexcept { return in_progress_; }
    void abandon() noexcept { in_progress_ = Operation::none; }

    Verdict accept(H& host, const Packet& packet) noexcept {
        const std::size_t size = packet.payload().size();
        const std::uint32_t mtu = host.settings().mtu;
        const bool fits = packet.is_last() ? size <= mtu && (size != 0 || packet.is_first()) : size == mtu;
        if (in_progress_ != (packet.is_first() ? Operation::none : packet.operation())) [[unlikely]] {
            return Verdict::bad_opcode;
        }
        if (!fits) [[unlikely]] { return Verdict::bad_operand; }
        if (packet.is_first()) { placed_ = 0; }

        const Verdict verdict =
            packet.operation() == Operation::write ? place_write(host, packet) : place_send(host, packet);
        if (verdict != Verdict::accepted) [[unlikely]] { return verdict; }
        placed_ += static_cast<std::uint32_t>(size);
        in_progress_ = packet.is_last() ? Operation::none : packet.operation();
        if (packet.is_last() && (packet.operation() == Operation::send || packet.has(OpcodeInfo::immediate))) {
            ibv_wc completion = receive_completion(packet, placed_);
            completion.src_qp = host.settings().peer_qp;
            host.complete_receive(completion, packet.solicited());
        }
        return Verdict::accepted;
    }

private:
    Verdict place_send(H& host, const Packet& packet) noexcept {
        const ReceiveWqe* const wqe = host.receive_wqe();
        if (wqe == nullptr) { return Verdict::no_receive; }
        if (packet.payload().size() > wqe->capacity - placed_) { return Verdict::too_long; }
        if (!scatter(host, KeyUser::receive, wqe->entries(), placed_, packet.payload())) {
            return Verdict::bad_receive;
        }
        if (packet.has(OpcodeInfo::invalidate) && !host.invalidate_for_peer(be32toh(packet.immediate()))) {
            return Verdict::forbidden;
        }
        return Verdict::accepted;
    }

    Verdict place_write(H& host, const Packet& packet) noexcept {
        if (packet.is_first()) {
            if ((host.settings().access & IBV_ACCESS_REMOTE_WRITE) == 0) { return Verdict::bad_opcode; }
            const auto& reth = packet.extension<Reth>();
            address_ = reth.address;
            key_ = reth.key;
            length_ = reth.length;
        }
        const auto size = static_cast<std::uint32_t>(packet.payload().size());
        if (packet.is_last() ? size != length_ - placed_ : size >= length_ - placed_) { return Verdict::bad_operand; }
        if (packet.has(OpcodeInfo::immediate) && host.receive_wqe() == nullptr) { return Verdict::no_receive; }

        // An empty WRITE needs no key (C9-88). A long one writes nothing unless all of it is allowed.
        if (size == 0) { return Verdict::accepted; }
        if (packet.is_first() && !packet.is_last() &&
            !host.access(KeyUser::qp, key_, address_, length_, IBV_ACCESS_REMOTE_WRITE, [](MutableBytes) {})) {
            return Verdict::forbidden;
        }
        const std::byte* from = packet.payload().data();
        const auto place = [&](MutableBytes piece) { place_end_last(piece, std::exchange(from, from + piece.size())); };
        return host.access(KeyUser::qp, key_, address_ + placed_, size, IBV_ACCESS_REMOTE_WRITE, place)
                   ? Verdict::accepted
                   : Verdict::forbidden;
    }

    // The RETH of the WRITE in progress.
    std::uint64_t address_ = 0;
    std::uint32_t key_ = 0;
    std::uint32_t length_ = 0;

    std::uint32_t placed_ = 0;
    Operation in_progress_ = Operation::none;
};

}  // namespace rpdk::ib
