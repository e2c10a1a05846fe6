// A link's way out, from a packet to the port. The way in is in link_receive.cpp.

#include "roce/link.hpp"

#include "roce/device.hpp"

namespace rpdk::roce {

/// A port that takes nothing for this long has lost its link or its peer. Its frames are then dropped, so that
/// requests time out instead of waiting for ever.
constexpr Duration stall_limit = std::chrono::milliseconds{100};

Link::Link(Worker& worker, Device& device)
    : worker_{worker},
      device_{device},
      counters_{worker.counters},
      interface_{device.interface()},
      pool_{device.ethdev().pool()},
      port_{device.ethdev().id()},
      queue_index_{static_cast<std::uint16_t>(worker.index)},
      owns_queue_{worker.index < device.ethdev().queues()},
      inbox_{handover_depth} {}

Link::~Link() {
    rte_pktmbuf_free_bulk(frames_.data(), queued_);
    rte_pktmbuf_free_bulk(frames_.data() + queued_ + holes_, burst - queued_ - holes_);
}

void Link::after_turn(Time now) noexcept {
    if (worker_.index != 0) { return; }
    if (!device_.outbox.empty()) [[unlikely]] { relay(); }
    device_.serve(now);
}

bool Link::restock() noexcept {
    if (holes_ != 0 && rte_mempool_get_bulk(pool_, reinterpret_cast<void**>(&frames_[queued_]), holes_) != 0) {
        return false;
    }
    holes_ = 0;
    return true;
}

bool Link::aim_anew(const Route& route) noexcept {
    const net::Neighbour::State next_hop = route.neighbour->state();
    if (run_start_ != queued_) { finish_run(); }
    aimed_ = nullptr;
    if (next_hop.reachability == net::Reachability::resolving || !restock()) [[unlikely]] { return false; }
    aimed_ = &route;
    scope_ = next_hop.reachability == net::Reachability::reachable ? route.scope : Route::Scope::nowhere;
    headers_ = route.headers;
    headers_.address_to(next_hop.mac);
    return true;
}

[[gnu::noinline]] void Link::seal() noexcept {
    const std::span<rte_mbuf*> frames = std::span{frames_}.subspan(sealed_, queued_ - sealed_);
    if (frames.empty()) { return; }
    std::array<const std::byte*, burst> packets;
    std::array<std::uint32_t, burst> crcs;
    const std::uint32_t before_bth = headers_.covered_size();
    const std::uint32_t from_bth = headers_.sized_for();
    for (std::size_t i = 0; i < frames.size(); ++i) { packets[i] = bth_of(frames[i]) - before_bth; }
    icrc_({headers_.framing(), before_bth + from_bth, {packets.data(), frames.size()}, upcoming_}, crcs.data());
    for (std::size_t i = 0; i < frames.size(); ++i) { store(bth_of(frames[i]) + from_bth, crcs[i]); }
    sealed_ = queued_;
}

void Link::finish_run() noexcept {
    seal();
    const std::span<rte_mbuf*> run = std::span{frames_}.subspan(run_start_, queued_ - run_start_);
    if (scope_ == Route::Scope::both) [[unlikely]] {
        has_looped_ = true;
        share_multicast(run, nullptr);
    } else if (scope_ != Route::Scope::wire) [[unlikely]] {
        keep_off_the_wire(run);
    }
    run_start_ = sealed_ = queued_;
}

void Link::keep_off_the_wire(std::span<rte_mbuf*> run) noexcept {
    const auto count = static_cast<unsigned>(run.size());
    if (scope_ == Route::Scope::nowhere) {
        counters_.add(Counter::tx_drop_unreachable, count);
        rte_pktmbuf_free_bulk(run.data(), count);
    } else {
        has_looped_ = true;
        counters_.add(Counter::tx_packets, count);
        counters_.add(Counter::rx_packets, count);
        for (rte_mbuf* const frame : run) {
            const auto* const qp = device_.find_qp(ib::Bth::qp.get(view<ib::Bth>(bth_of(frame)).destination));
            hand_over(frame, qp != nullptr ? inbox_of(*qp) : inbox_);
        }
    }
    looped_ += count;
    queued_ -= count;
    holes_ += count;
}

void Link::send_burst() noexcept {
    if (run_start_ != queued_) { finish_run(); }
    const unsigned sent = device_.port_state.enabled() ? offer({frames_.data(), queued_}) : 0;
    if (sent != 0 || queued_ == 0) [[likely]] {
        stalled_since_ = sent != 0 ? never : stalled_since_;
        return forget_first(sent);
    }
    const Time now = worker_.now();
    stalled_since_ = std::min(stalled_since_, now);
    if (device_.port_state.enabled() && now - stalled_since_ <= stall_limit) { return; }
    counters_.add(device_.port_state.enabled() ? Counter::tx_drop_port_stalled : Counter::drop_port_disabled, queued_);
    rte_pktmbuf_free_bulk(frames_.data(), queued_);
    forget_first(queued_);
}

/// Returns how many were taken.
unsigned Link::offer(std::span<rte_mbuf*> frames) noexcept {
    if (!owns_queue_) { return device_.outbox.put(frames); }
    const unsigned sent =
        rte_eth_tx_burst(port_, queue_index_, frames.data(), static_cast<std::uint16_t>(frames.size()));
    counters_.add(Counter::tx_packets, sent);
    return sent;
}

/// The new buffers are those that the port has just freed, if it frees at once, and so are still in the cache.
void Link::forget_first(unsigned count) noexcept {
    run_start_ = sealed_ = queued_ -= count;
    std::copy_n(frames_.begin() + count, queued_, frames_.begin());
    holes_ += count;
    restock();
}

/// Sends for the workers that have no queue, whose frames take the places of empty buffers.
void Link::relay() noexcept {
    std::array<rte_mbuf*, burst> theirs;
    for (rte_mbuf* const frame : device_.outbox.take(std::span{theirs}.first(restock() ? burst - queued_ : 0))) {
        rte_pktmbuf_free(std::exchange(frames_[queued_++], frame));
    }
    run_start_ = sealed_ = queued_;
    flush();
}

void Link::send_control(Bytes bytes) noexcept {
    if (queued_ == burst) { flush(); }
    if (queued_ == burst || !restock() || RTE_PKTMBUF_HEADROOM + bytes.size() > frames_[queued_]->buf_len) {
        return counters_.add(Counter::tx_drop_management);
    }
    rte_mbuf* const frame = frames_[queued_];
    describe(frame, RTE_PKTMBUF_HEADROOM, bytes.size());
    copy_bytes(data_of(frame), bytes);
    run_start_ = sealed_ = ++queued_;
}

}  // namespace rpdk::roce
