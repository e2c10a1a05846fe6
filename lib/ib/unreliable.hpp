#pragma once

#include "ib/assembler.hpp"
#include "ib/psn.hpp"
#include "ib/segmenter.hpp"
#include "rdmadev/paths.hpp"

// UC and UD (IBTA volume 1, 9.8). What a peer gets wrong is dropped and counted, and never fails the QP.

namespace rpdk::ib {

/// A request is complete once its last packet is with the link.
template <class H>
class UnreliableSender {
public:
    void start(std::uint32_t psn) noexcept { psn_ = Psn<H::psn_bits>{psn}; }

    [[nodiscard]] bool drained() const noexcept { return offset_ == 0; }
    [[nodiscard]] bool has_work(H& host) const noexcept {
        return host.sends().head() != host.sends().submitted() && !(host.settings().draining && drained());
    }

    /// Returns how many packets it sent.
    template <Service S>
    unsigned transmit(H& host, unsigned budget) noexcept {
        unsigned sent = 0;
        while (sent < budget && has_work(host)) {
            const SendWqe& wqe = host.sends()[host.sends().head()];
            ibv_wc_status status = IBV_WC_SUCCESS;
            if constexpr (S == Service::ud) {
                const Aim aim = host.aim(wqe.destination);
                if (aim == Aim::wait) { break; }
                if (aim == Aim::invalid) { status = IBV_WC_LOC_QP_OP_ERR; }
                if (wqe.length > host.settings().mtu) { status = IBV_WC_LOC_LEN_ERR; }
            }
            if (is_local(wqe.opcode)) {
                status = host.execute_locally(wqe);
            } else if (status == IBV_WC_SUCCESS) {
                const Segment segment = Segment::at(wqe, offset_, host.settings().mtu);
                status = send_segment<S>(host, wqe, segment, psn_.wire(), false) ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR;
                psn_ += 1;
                ++sent;
                offset_ += segment.size;
                if (status == IBV_WC_SUCCESS && !segment.last) { continue; }
            }

            offset_ = 0;
            host.complete_send(status);
            if (status != IBV_WC_SUCCESS) {
                host.fail(IBV_QPS_SQE);
                break;
            }
        }
        return sent;
    }

private:
    Psn<H::psn_bits> psn_;
    std::uint32_t offset_ = 0;
};

/// Only a fault in the program's own receive is an error.
template <class H>
void drop_unreliable(H& host, Verdict verdict) noexcept {
    host.count(counter_of(verdict));
    if (verdict == Verdict::bad_receive) {
        fail_receive(host, IBV_WC_LOC_PROT_ERR);
        host.fail(IBV_QPS_ERR);
    } else {
        host.release_receive();
    }
}

/// A message that loses a packet is dropped, and the next one reuses its receive.
template <class H>
class UcReceiver {
public:
    void receive(H& host, const Packet& packet) noexcept {
        const Psn<H::psn_bits> psn{packet.sequence()};
        if (packet.is_first() || psn != expected_) { assembler_.abandon(); }
        expected_ = psn + 1;
        if (!packet.is_first() && assembler_.in_progress() == Operation::none) {
            host.release_receive();
            return host.count(Counter::rx_drop_out_of_sequence);
        }
        if (const Verdict verdict = assembler_.accept(host, packet); verdict != Verdict::accepted) {
            assembler_.abandon();
            drop_unreliable(host, verdict);
        }
    }

private:
    Assembler<H> assembler_;
    Psn<H::psn_bits> expected_;
};

[[nodiscard]] inline NetworkHeader kind_of(Bytes header) noexcept {
    if (header.size() != grh_bytes) { return header.empty() ? NetworkHeader::grh : NetworkHeader::ipv4; }
    return header[offsetof(ibv_grh, next_hdr)] == std::byte{next_header_bth} ? NetworkHeader::grh : NetworkHeader::ipv6;
}

template <class H>
void receive_datagram(H& host, const Packet& packet, const Origin& origin) noexcept {
    const auto& deth = packet.extension<Deth>();
    if (deth.qkey != host.settings().qkey) { return host.count(Counter::rx_drop_qkey); }
    const ReceiveWqe* const wqe = host.receive_wqe();
    if (wqe == nullptr) { return drop_unreliable(host, Verdict::no_receive); }
    const auto length = static_cast<std::uint32_t>(grh_bytes + packet.payload().size());
    if (length > wqe->capacity || packet.payload().size() > host.settings().mtu) {
        return drop_unreliable(host, Verdict::too_long);
    }

    // An IPv4 header goes at the end of the room for a GRH (annex A17.4.5.2).
    std::array<std::byte, grh_bytes> grh{};
    copy_bytes(grh.data() + grh.size() - origin.network_header.size(), origin.network_header);
    if (!scatter(host, KeyUser::receive, wqe->entries(), 0, grh) ||
        !scatter(host, KeyUser::receive, wqe->entries(), grh_bytes, packet.payload())) {
        return drop_unreliable(host, Verdict::bad_receive);
    }

    ibv_wc completion = receive_completion(packet, length);
    completion.wc_flags |= origin.network_header.empty() ? 0 : IBV_WC_GRH;
    completion.src_qp = Bth::qp.get(deth.source);
    completion.vendor_err = static_cast<std::uint32_t>(kind_of(origin.network_header));
    completion.slid = origin.source_lid;
    completion.sl = origin.service_level;
    host.complete_receive(completion, packet.solicited());
}

}  // namespace rpdk::ib
