#pragma once

#include "ib/congestion_window.hpp"
#include "ib/psn.hpp"
#include "ib/retry_timer.hpp"
#include "ib/segmenter.hpp"

namespace rpdk::ib {

/// The sending half of an RC QP (IBTA volume 1, 9.7): go-back-N over the send queue.
///
/// It keeps nothing for each SEND or WRITE. Two cursors walk the queue: `oldest_` at the first packet not acknowledged,
/// and `next_` at the next to send. To resend is to set the second to the first.
template <class H>
class RcRequester {
public:
    void start(H& host, std::uint32_t psn) noexcept {
        oldest_ = next_ = {host.sends().head(), 0, Sequence{psn}};
        frontier_ = next_.psn;
        started_ = next_.wqe;
    }

    [[nodiscard]] bool has_work(H& host) const noexcept { return next_.wqe != limit(host); }

    /// A QP that waits for a receiver, or for a silent peer, has at most a probe on the wire.
    [[nodiscard]] bool uses_window() const noexcept { return in_flight() && !probing_; }
    [[nodiscard]] bool drained() const noexcept { return oldest_.wqe == started_; }
    [[nodiscard]] Time deadline() const noexcept { return std::min(timer_.deadline(), resume_at_); }

    /// Returns how many packets it sent.
    unsigned transmit(H& host, unsigned budget) noexcept {
        if (resume_at_ != never) [[unlikely]] { return 0; }
        const std::uint32_t end = limit(host);
        const std::uint32_t window = probing_ ? 1 : std::min(window_.packets(), host.window_share());
        unsigned sent = 0;
        while (sent < budget && next_.wqe != end) {
            const SendWqe& wqe = host.sends()[next_.wqe];
            if (wqe.has(IBV_SEND_FENCE) && next_.wqe == started_ && reads_in_flight_ != 0) [[unlikely]] { break; }
            if (const Direct direct = copy_directly(host, wqe); direct != Direct::declined) {
                if (direct == Direct::wait) { break; }
                ++sent;
            } else if (carries_data(wqe.opcode)) [[likely]] {
                // Two calls, so that the compiler can leave out of the first what a single packet does not need.
                const std::uint32_t mtu = host.settings().mtu;
                if (!(wqe.length <= mtu ? send_data(host, wqe, {0, wqe.length, true}, window)
                                        : send_data(host, wqe, Segment::at(wqe, next_.offset, mtu), window))) {
                    break;
                }
                ++sent;
            } else if (needs_response(wqe.opcode)) {
                if (!send_request(host, wqe, window)) { break; }
                ++sent;
            } else if (!run_local(host, wqe)) {
                break;
            }
        }
        if (!timer_.running() && sent != 0 && in_flight()) { timer_.start(host.now(), host.settings().ack_timeout); }
        return sent;
    }

    void receive(H& host, const Packet& packet) noexcept {
        const Sequence psn{packet.sequence()};
        if (psn - oldest_.psn < 0 || frontier_ - psn <= 0) { return host.count(Counter::rx_drop_stale_response); }

        // Any response acknowledges all before it, but no ACK can stand in for the data of a READ or an atomic.
        const std::uint32_t aeth = packet.operation() == Operation::ack ? +packet.extension<Aeth>().word : 0;
        const bool plain_ack = packet.operation() == Operation::ack && Aeth::kind.get(aeth) == Aeth::ack;
        if (!retire_before(host, plain_ack ? psn + 1 : psn)) { return recover(host, Counter::retry_missing_response); }

        if (packet.operation() != Operation::ack) { return take_response(host, packet); }
        if (!plain_ack) [[unlikely]] { take_nak(host, aeth); }
    }

    void slow_down(H& host) noexcept { window_.on_congestion(frontier_ - oldest_.psn, host.window_share()); }

    void expire(H& host) noexcept {
        if (host.now() >= resume_at_) { resume_at_ = never; }
        const RetryTimer::Expiry expiry = timer_.check(host.now(), host.settings().ack_timeout);
        if (expiry == RetryTimer::Expiry::none) { return; }
        if (expiry == RetryTimer::Expiry::timeout && !spend_retry(host)) { return; }
        host.count(expiry == RetryTimer::Expiry::probe ? Counter::retry_probe : Counter::retry_timeout);
        // One silence is more often a peer that was not polling than a congested path.
        if (probing_) { slow_down(host); }
        rewind();
        probing_ = true;
    }

private:
    using Sequence = Psn<H::psn_bits>;

    struct Cursor {
        std::uint32_t wqe = 0;
        std::uint32_t offset = 0;
        Sequence psn{};

        void pass(const Segment& segment, std::uint32_t packets) noexcept {
            psn += packets;
            offset = segment.last ? 0 : segment.offset + segment.size;
            wqe += segment.last ? 1 : 0;
        }
    };

    /// ACKs are asked for this often within a long message, so that the window keeps moving.
    static constexpr std::uint32_t ack_interval = 16;
    static constexpr std::uint8_t retry_forever = 7;
    static constexpr std::uint8_t max_reads = 16;

    [[nodiscard]] std::uint32_t limit(H& host) const noexcept {
        return host.settings().draining ? started_ : host.sends().submitted();
    }

    [[nodiscard]] bool in_flight() const noexcept { return frontier_ != oldest_.psn; }
    [[nodiscard]] std::uint32_t unacknowledged() const noexcept { return next_.psn - oldest_.psn; }

    /// The PSN after the responses to a READ part or an atomic, counting from the oldest in flight.
    Sequence& end_of_part(unsigned nth) noexcept { return part_ends_[(oldest_part_ + nth) % max_reads]; }

    // ---- Sending. Each step returns false if the queue must wait, or has failed.

    bool send_data(H& host, const SendWqe& wqe, const Segment& segment, std::uint32_t window) noexcept {
        // A window that has shrunk must not close behind packets for which no ACK will come.
        if (unacknowledged() >= window && ack_requested_) { return false; }
        const bool ack_request = segment.last || unacknowledged() + 1 >= window || next_.psn.wire() % ack_interval == 0;
        if (!send_segment<Service::rc>(host, wqe, segment, next_.psn.wire(), ack_request)) [[unlikely]] {
            return fail_in_turn(host, IBV_WC_LOC_PROT_ERR);
        }
        note_sent(host, segment, 1, ack_request);
        return true;
    }

    bool send_request(H& host, const SendWqe& wqe, std::uint32_t window) noexcept {
        const Settings& settings = host.settings();
        if (settings.max_reads_out == 0) { return fail_in_turn(host, IBV_WC_LOC_QP_OP_ERR); }
        if (reads_in_flight_ >= std::min(settings.max_reads_out, max_reads)) { return false; }

        // READ responses have no flow control of their own, so a long READ is asked for in parts that fit the window.
        // A part that is resent keeps its end, or the responder would not know it for a duplicate.
        const std::uint32_t rest = wqe.length - next_.offset;
        const std::uint32_t packets = next_.psn != frontier_
                                          ? end_of_part(reads_in_flight_) - next_.psn
                                          : std::min({settings.packets_in(rest), window, longest_read_part});
        const std::uint32_t size = std::min(rest, packets * settings.mtu);
        if (unacknowledged() != 0 && unacknowledged() + packets > window) { return false; }

        const std::uint32_t psn = next_.psn.wire();
        if (wqe.opcode == IBV_WR_RDMA_READ) {
            send_headers(host, read_request, psn, true, Reth{wqe.address + next_.offset, wqe.key, size});
        } else if (!visit_entries(host, KeyUser::qp, wqe.entries().data(), 0, size, access_local_write,
                                  [](MutableBytes) {})) {
            // The peer's memory must not change if the result has nowhere to go.
            return fail_in_turn(host, IBV_WC_LOC_PROT_ERR);
        } else if (wqe.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
            send_headers(host, fetch_add, psn, true, AtomicEth{wqe.address, wqe.key, wqe.atomic.compare_add, 0});
        } else {
            send_headers(host, compare_swap, psn, true,
                         AtomicEth{wqe.address, wqe.key, wqe.atomic.swap, wqe.atomic.compare_add});
        }
        end_of_part(reads_in_flight_++) = next_.psn + packets;
        note_sent(host, {next_.offset, size, next_.offset + size == wqe.length}, packets, true);
        return true;
    }

    /// A request that is carried out so takes no PSN.
    Direct copy_directly(H& host, const SendWqe& wqe) noexcept {
        if (next_.offset != 0 || next_.psn != frontier_) { return Direct::declined; }
        const Direct direct = host.copy_directly(wqe, next_.wqe == oldest_.wqe);
        if (direct >= Direct::begun) { started_ = next_.wqe + 1; }
        if (direct == Direct::done) {
            oldest_.wqe = ++next_.wqe;
            host.complete_send(IBV_WC_SUCCESS);
        }
        return direct;
    }

    bool run_local(H& host, const SendWqe& wqe) noexcept {
        if (next_.wqe == started_) {
            // An earlier request may need the key again, to be resent.
            if (wqe.opcode == IBV_WR_LOCAL_INV && next_.wqe != oldest_.wqe) { return false; }
            if (const ibv_wc_status status = host.execute_locally(wqe); status != IBV_WC_SUCCESS) {
                return fail_in_turn(host, status);
            }
            ++started_;
        }
        ++next_.wqe;
        return retire_before(host, oldest_.psn);
    }

    void note_sent(H& host, const Segment& segment, std::uint32_t packets, bool ack_request) noexcept {
        if (next_.psn != frontier_) [[unlikely]] {
            host.count(Counter::tx_retransmits);
        } else {
            if (ack_request && timed_at_ == never) {
                timed_at_ = host.now();
                timed_psn_ = next_.psn;
            }
            frontier_ += packets;
            started_ = next_.wqe + 1;
        }
        ack_requested_ = ack_request;
        next_.pass(segment, packets);
    }

    /// Completions keep their order, so a request that cannot start is tried again until it is the oldest.
    bool fail_in_turn(H& host, ibv_wc_status status) noexcept {
        if (next_.wqe == oldest_.wqe) { fail(host, status); }
        return false;
    }

    static void fail(H& host, ibv_wc_status status) noexcept {
        host.complete_send(status);
        host.fail(IBV_QPS_ERR);
    }

    // ---- Responses.

    /// Completes what lies wholly before `psn`. False if a READ or an atomic there still lacks its response.
    bool retire_before(H& host, Sequence psn) noexcept {
        const Settings& settings = host.settings();
        const std::uint32_t covered = psn - oldest_.psn;
        std::uint32_t left = covered;
        Cursor at = oldest_;
        for (; at.wqe != started_; at = {at.wqe + 1}) {
            const SendWqe& wqe = host.sends()[at.wqe];
            if (carries_data(wqe.opcode)) [[likely]] {
                const std::uint32_t packets = settings.packets_in(wqe.length - at.offset);
                if (packets > left) {
                    at.offset += std::exchange(left, 0) * settings.mtu;
                    break;
                }
                left -= packets;
            } else if (needs_response(wqe.opcode)) {
                break;
            }
            host.complete_send(IBV_WC_SUCCESS);
        }
        oldest_ = {at.wqe, at.offset, oldest_.psn + (covered - left)};
        if (left != covered) { note_progress(host, covered - left); }
        return left == 0;
    }

    void take_response(H& host, const Packet& packet) noexcept {
        const Settings& settings = host.settings();
        const SendWqe& wqe = host.sends()[oldest_.wqe];
        const bool atomic = packet.operation() == Operation::atomic_ack;
        const std::uint64_t original = atomic ? packet.original_value() : 0;
        const Bytes data = atomic ? bytes_of(original) : packet.payload();

        const Segment segment = Segment::at(wqe, oldest_.offset, settings.mtu);
        if (!(atomic ? is_atomic(wqe.opcode) : wqe.opcode == IBV_WR_RDMA_READ) || data.size() != segment.size ||
            packet.is_last() != (oldest_.psn + 1 == end_of_part(0))) {
            return fail(host, IBV_WC_BAD_RESP_ERR);
        }
        if (!scatter(host, KeyUser::qp, wqe.entries(), oldest_.offset, data)) {
            return fail(host, IBV_WC_LOC_PROT_ERR);
        }

        if (packet.is_last()) {
            ++oldest_part_;
            reads_in_flight_ -= reads_in_flight_ != 0 ? 1 : 0;
        }
        oldest_.pass(segment, 1);
        if (segment.last) {
            host.complete_send(IBV_WC_SUCCESS);
            retire_before(host, oldest_.psn);
        }
        note_progress(host, 1);
    }

    void note_progress(H& host, std::uint32_t packets) noexcept {
        // A late response may overtake a rewind.
        if (next_.psn - oldest_.psn <= 0) { next_ = oldest_; }
        retries_ = rnr_retries_ = 0;
        recovering_ = probing_ = false;
        resume_at_ = never;
        window_.on_acknowledged(packets, host.window_share());
        if (timed_at_ != never && oldest_.psn - timed_psn_ > 0) {
            timer_.on_round_trip(host.now() - std::exchange(timed_at_, never));
        }
        if (in_flight()) {
            timer_.start(host.now(), host.settings().ack_timeout);
        } else {
            timer_.stop();
        }
    }

    void take_nak(H& host, std::uint32_t aeth) noexcept {
        const std::uint32_t code = Aeth::code.get(aeth);
        if (Aeth::kind.get(aeth) == Aeth::rnr_nak) { return wait_for_receiver(host, rnr_delay_of(code)); }
        if (Aeth::kind.get(aeth) != Aeth::nak) { return host.count(Counter::rx_drop_malformed); }
        switch (static_cast<NakCode>(code)) {
            case NakCode::sequence: return recover(host, Counter::retry_sequence_nak);
            case NakCode::invalid_request: return fail(host, IBV_WC_REM_INV_REQ_ERR);
            case NakCode::access: return fail(host, IBV_WC_REM_ACCESS_ERR);
            case NakCode::operational: return fail(host, IBV_WC_REM_OP_ERR);
            default: return host.count(Counter::rx_drop_malformed);
        }
    }

    // ---- Recovery.

    void rewind() noexcept {
        next_ = oldest_;
        reads_in_flight_ = 0;
        recovering_ = true;
        timed_at_ = never;  // The answer could be to either copy (Karn's rule).
    }

    /// One loss shows in many responses, and only the first counts.
    void recover(H& host, Counter cause) noexcept {
        if (recovering_) { return host.count(Counter::rx_drop_out_of_sequence); }
        if (!spend_retry(host)) { return; }
        host.count(cause);
        slow_down(host);
        rewind();
    }

    bool spend_retry(H& host) noexcept {
        if (retries_++ < host.settings().retry_count) { return true; }
        fail(host, IBV_WC_RETRY_EXC_ERR);
        return false;
    }

    void wait_for_receiver(H& host, Duration delay) noexcept {
        if (resume_at_ != never) { return host.count(Counter::rx_drop_stale_response); }
        const std::uint8_t allowed = host.settings().rnr_retry_count;
        if (allowed != retry_forever && rnr_retries_++ >= allowed) { return fail(host, IBV_WC_RNR_RETRY_EXC_ERR); }
        host.count(Counter::retry_rnr);
        rewind();
        probing_ = true;
        retries_ = 0;
        timer_.stop();
        resume_at_ = host.now() + delay;
    }

    Cursor oldest_;
    Cursor next_;
    Sequence frontier_;          ///< The first PSN never sent,
    std::uint32_t started_ = 0;  ///< and the first request never started.
    CongestionWindow window_;
    RetryTimer timer_{H::min_probe};
    Time resume_at_ = never;  ///< Set while the receiver is not ready.
    Time timed_at_ = never;   ///< When timed_psn_ was sent, if a round trip is being measured.
    Sequence timed_psn_;
    std::array<Sequence, max_reads> part_ends_{};
    std::uint8_t oldest_part_ = 0;
    std::uint8_t reads_in_flight_ = 0;  ///< Between the two cursors.
    std::uint8_t retries_ = 0;
    std::uint8_t rnr_retries_ = 0;
    bool ack_requested_ = true;  ///< By the latest packet.
    bool recovering_ = false;    ///< Rewound, with no progress since.
    bool probing_ = false;       ///< Sending one packet, until that is answered.
};

}  // namespace rpdk::ib
