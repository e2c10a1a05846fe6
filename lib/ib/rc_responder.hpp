#pragma once

#include <vector>

#include "ib/assembler.hpp"
#include "ib/pacer.hpp"
#include "ib/psn.hpp"
#include "ib/segmenter.hpp"

namespace rpdk::ib {

/// The receiving half of an RC QP (IBTA volume 1, 9.7). Receiving only notes what is owed, and transmit() sends it:
/// so one ACK answers a whole burst, and responses leave in PSN order.
template <class H>
class RcResponder {
public:
    void start(std::uint32_t psn) noexcept { expected_ = Sequence{psn}; }

    /// Makes room to remember this many READs and atomics, so that duplicates can be answered again.
    void reserve(unsigned depth) {
        if (depth == 0 || answers_.size() >= depth) { return; }
        std::vector<Answer> larger(std::bit_ceil(depth));
        for (std::uint32_t age = 1; age <= answers_.size(); ++age) {
            larger[(accepted_ - age) & (larger.size() - 1)] = answer(accepted_ - age);
        }
        answers_ = std::move(larger);
    }

    [[nodiscard]] bool owes_anything() const noexcept { return owed_ != Reply::none || answering_ != accepted_; }

    /// More than an ACK, which alone may wait for the program's reply to go first.
    [[nodiscard]] bool owes_promptly() const noexcept { return owed_ > Reply::ack || answering_ != accepted_; }

    void receive(H& host, const Packet& packet) noexcept {
        if (owed_ == Reply::error_nak) [[unlikely]] { return host.count(Counter::rx_drop_qp_state); }
        const std::int32_t ahead = Sequence{packet.sequence()} - expected_;
        if (ahead < 0) [[unlikely]] { return take_duplicate(host, packet); }
        if (ahead > 0) [[unlikely]] {
            // One NAK for each gap.
            if (!std::exchange(gap_reported_, true)) { owed_ = Reply::sequence_nak; }
            return host.count(Counter::rx_drop_out_of_sequence);
        }

        if (!packet.has(OpcodeInfo::payload)) {
            const Verdict verdict = take_request(host, packet);
            return verdict == Verdict::accepted ? void() : refuse(host, packet, verdict);
        }
        if (const Verdict verdict = assembler_.accept(host, packet); verdict != Verdict::accepted) [[unlikely]] {
            return refuse(host, packet, verdict);
        }
        expected_ += 1;
        messages_ += packet.is_last() ? 1 : 0;
        gap_reported_ = false;
        if (packet.ack_requested() || owed_ != Reply::none) { owed_ = Reply::ack; }
    }

    void slow_down() noexcept { pacer_.on_congestion(); }

    /// Returns how many packets it sent.
    unsigned transmit(H& host, unsigned budget) noexcept {
        unsigned sent = 0;
        while (answering_ != accepted_ && sent < budget) {
            Answer& oldest = answer(answering_);
            if (oldest.pending) {
                if (!oldest.atomic && !pacer_.admit(host.now())) { break; }
                ++sent;
                if (!send_answer(host, oldest)) { return sent; }
            }
            answering_ += oldest.pending ? 0 : 1;
        }
        if (owed_ == Reply::none || answering_ != accepted_ || sent == budget) { return sent; }
        send_reply(host);
        return sent + 1;
    }

private:
    using Sequence = Psn<H::psn_bits>;

    /// In rising order of what may replace what.
    enum class Reply : std::uint8_t { none, ack, sequence_nak, rnr_nak, error_nak };

    /// A READ or an atomic, and what is left to send of its response.
    struct Answer {
        Sequence first_psn{};
        std::uint32_t packets = 0;
        std::uint32_t msn = 0;
        Sequence psn{};
        std::uint64_t address_or_value = 0;
        std::uint32_t key = 0;
        std::uint32_t remaining = 0;
        bool atomic = false;
        bool starting = true;
        bool pending = false;
        bool never_finished = false;

        void ask(Sequence from, const Reth& reth) noexcept {
            psn = from;
            address_or_value = reth.address;
            key = reth.key;
            remaining = reth.length;
            starting = true;
        }
    };

    static constexpr std::uint32_t max_message = 1U << 31;

    Answer& answer(std::uint32_t index) noexcept { return answers_[index & (answers_.size() - 1)]; }

    static Aeth aeth(std::uint32_t kind, std::uint32_t code, std::uint32_t msn) noexcept {
        return {Aeth::kind(kind) | Aeth::code(code) | Aeth::msn(msn)};
    }

    // ---- Requests.

    Verdict take_request(H& host, const Packet& packet) noexcept {
        const Settings& settings = host.settings();
        const bool atomic = packet.operation() == Operation::atomic;
        if (assembler_.in_progress() != Operation::none || settings.max_reads_in == 0 ||

            (settings.access & (atomic ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_REMOTE_READ)) == 0) {
            return Verdict::bad_opcode;
        }
        if (answer(accepted_ - settings.max_reads_in).never_finished) { return Verdict::bad_operand; }

        Answer fresh{.first_psn = expected_,
                     .packets = 1,
                     .msn = messages_ + 1,
                     .psn = expected_,
                     .atomic = atomic,
                     .pending = true,
                     .never_finished = true};
        const Verdict verdict = atomic ? execute_atomic(host, packet, fresh) : plan_read(host, packet, fresh);
        if (verdict != Verdict::accepted) { return verdict; }

        // The entry that this replaces may be in the middle of a replay, which the requester no longer needs.
        if (accepted_ - answering_ == answers_.size()) { ++answering_; }
        answer(accepted_++) = fresh;
        expected_ += fresh.packets;
        ++messages_;
        gap_reported_ = false;
        owed_ = Reply::none;
        return Verdict::accepted;
    }

    static Verdict plan_read(H& host, const Packet& packet, Answer& fresh) noexcept {
        const auto& reth = packet.extension<Reth>();
        if (reth.length > max_message) { return Verdict::bad_operand; }
        if (reth.length != 0 && !host.access(KeyUser::qp, reth.key, reth.address, reth.length, IBV_ACCESS_REMOTE_READ,
                                             [](MutableBytes) {})) {
            return Verdict::forbidden;
        }
        fresh.packets = host.settings().packets_in(reth.length);
        fresh.ask(fresh.first_psn, reth);
        return Verdict::accepted;
    }

    static Verdict execute_atomic(H& host, const Packet& packet, Answer& fresh) noexcept {
        const auto& request = packet.extension<AtomicEth>();
        if (request.address % 8 != 0) { return Verdict::bad_operand; }
        Verdict verdict = Verdict::bad_operand;
        const auto execute = [&](MutableBytes word) {
            if (!suits_atomics(word)) { return; }
            fresh.address_or_value = packet.opcode() == fetch_add ? add_to(word, request.swap_or_add)
                                                                  : swap_if(word, request.compare, request.swap_or_add);
            verdict = Verdict::accepted;
        };
        return host.access(KeyUser::qp, request.key, request.address, 8, IBV_ACCESS_REMOTE_ATOMIC, execute)
                   ? verdict
                   : Verdict::forbidden;
    }

    /// Nothing is executed twice, but a READ is read again .
    void take_duplicate(H& host, const Packet& packet) noexcept {
        host.count(Counter::rx_duplicates);
        if (packet.has(OpcodeInfo::payload)) {
            owed_ = std::max(owed_, Reply::ack);
            return;
        }
        const Sequence psn{packet.sequence()};
        for (std::uint32_t age = 1; age <= answers_.size(); ++age) {
            Answer& known = answer(accepted_ - age);
            const auto skipped = static_cast<std::uint32_t>(psn - known.first_psn);
            if (skipped >= known.packets || known.atomic != (packet.operation() == Operation::atomic)) { continue; }
            if (!known.atomic) {
                const auto& reth = packet.extension<Reth>();
                if (host.settings().packets_in(reth.length) > known.packets - skipped) { return; }
                known.ask(psn, reth);
                // A requester that asks for less at a time has a window of its own.
                if (known.packets > longest_read_part) { slow_down(); }
            }
            known.pending = true;
            if (accepted_ - answering_ < age) { answering_ = accepted_ - age; }
            return;
        }
    }

    /// An error shows in the completion of the receive that it spoiled, or else as an event (9.9.3.1.3).
    void refuse(H& host, const Packet& packet, Verdict verdict) noexcept {
        host.count(counter_of(verdict));
        if (verdict == Verdict::no_receive) {
            owed_ = Reply::rnr_nak;
            gap_reported_ = true;
        } else if (verdict == Verdict::too_long) {
            fail_receive(host, IBV_WC_LOC_LEN_ERR);
            owe_error(NakCode::invalid_request);
        } else if (verdict == Verdict::bad_receive) {
            fail_receive(host, IBV_WC_LOC_PROT_ERR);
            owe_error(NakCode::operational);
        } else {
            const bool forbidden = verdict == Verdict::forbidden;
            if (assembler_.in_progress() == Operation::send || (forbidden && packet.operation() == Operation::send)) {
                fail_receive(host, IBV_WC_REM_INV_REQ_ERR);
            } else {
                error_event_ = verdict == Verdict::bad_opcode ? IBV_EVENT_QP_REQ_ERR : IBV_EVENT_QP_ACCESS_ERR;
            }
            owe_error(forbidden ? NakCode::access : NakCode::invalid_request);
        }
    }

    /// The QP fails once the NAK has gone, behind the responses to earlier requests.
    void owe_error(NakCode code) noexcept {
        owed_ = Reply::error_nak;
        error_ = code;
    }

    // ---- Responses.

    /// Sends one packet. False if the QP has failed.
    bool send_answer(H& host, Answer& oldest) noexcept {
        const Aeth ack = aeth(Aeth::ack, Aeth::no_credit_count, oldest.msn);
        if (oldest.atomic) {
            send_headers(host, atomic_acknowledge, oldest.psn.wire(), false, ack, Be64{oldest.address_or_value});
            oldest.pending = oldest.never_finished = false;
            return true;
        }

        static constexpr std::array opcodes{read_response_middle, read_response_first, read_response_last,
                                            read_response_only};
        const Settings& settings = host.settings();
        const bool last = oldest.remaining <= settings.mtu;
        const BthFields bth{.opcode = opcodes[(oldest.starting ? 1 : 0) | (last ? 2 : 0)],
                            .pkey = settings.pkey,
                            .qp = settings.peer_qp,
                            .psn = oldest.psn.wire(),
                            .payload_bytes = std::min(oldest.remaining, settings.mtu)};
        std::byte* at = bth.write(host.start_packet(bth.packet_bytes()));
        if (opcode_info[bth.opcode].has(OpcodeInfo::aeth)) { at = store(at, ack); }
        if (bth.payload_bytes != 0 &&
            !host.access(KeyUser::qp, oldest.key, oldest.address_or_value, bth.payload_bytes, IBV_ACCESS_REMOTE_READ,
                         [&](MutableBytes piece) { at = host.fill(at, piece); })) {
            return lose_memory(host, oldest);
        }
        host.send_packet(bth.packet_bytes());

        oldest.psn += 1;
        oldest.address_or_value += bth.payload_bytes;
        oldest.remaining -= bth.payload_bytes;
        oldest.starting = false;
        if (last) { oldest.pending = oldest.never_finished = false; }
        return true;
    }

    /// A late duplicate of a READ that has long completed must not end the connection, although its key is gone.
    /// The NAK fails the requester only if it still waits for this READ.
    bool lose_memory(H& host, Answer& oldest) noexcept {
        host.count(Counter::rx_drop_access);
        oldest.pending = false;
        send_error(host, NakCode::access, oldest.psn);
        if (!oldest.never_finished) { return true; }
        host.report(IBV_EVENT_QP_ACCESS_ERR);
        host.fail(IBV_QPS_ERR);
        return false;
    }

    void send_reply(H& host) noexcept {
        const auto send = [&](Sequence psn, std::uint32_t kind, std::uint32_t code) {
            send_headers(host, acknowledge, psn.wire(), false, aeth(kind, code, messages_));
        };
        switch (std::exchange(owed_, Reply::none)) {
            case Reply::sequence_nak:
                host.count(Counter::tx_sequence_naks);
                return send(expected_, Aeth::nak, static_cast<std::uint32_t>(NakCode::sequence));
            case Reply::rnr_nak:
                host.count(Counter::tx_rnr_naks);
                return send(expected_, Aeth::rnr_nak, host.settings().rnr_delay);
            case Reply::error_nak:
                send_error(host, error_, expected_);
                if (error_event_) { host.report(*error_event_); }
                return host.fail(IBV_QPS_ERR);
            default: return send(expected_.previous(), Aeth::ack, Aeth::no_credit_count);
        }
    }

    void send_error(H& host, NakCode code, Sequence psn) noexcept {
        host.count(Counter::tx_error_naks);
        send_headers(host, acknowledge, psn.wire(), false,
                     aeth(Aeth::nak, static_cast<std::uint32_t>(code), messages_));
    }

    Assembler<H> assembler_;
    Sequence expected_;
    std::uint32_t messages_ = 0;
    std::uint32_t accepted_ = 0;   ///< READs and atomics so far, as an index into answers_.
    std::uint32_t answering_ = 0;  ///< None before this one is pending.
    Reply owed_ = Reply::none;
    bool gap_reported_ = false;
    NakCode error_{};
    std::optional<ibv_event_type> error_event_;
    std::vector<Answer> answers_;
    Pacer pacer_;
};

}  // namespace rpdk::ib
