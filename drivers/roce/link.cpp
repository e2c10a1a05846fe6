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
    rte_pktmbuf_free_bulk(spares_.data(), spare_count_);
    rte_pktmbuf_free_bulk(queue_.data(), queued_);
}

void Link::after_turn(Time now) noexcept {
    if (worker_.index != 0) { return; }
    if (!device_.outbox.empty()) [[unlikely]] { relay(); }
    device_.serve(now);
}

// ---- Out.

bool Link::restock() noexcept {
    if (rte_pktmbuf_alloc_bulk(pool_, &spares_[spare_count_], burst) != 0) { return false; }
    spare_count_ += burst;
    return true;
}

void Link::seal(const Unsealed& packet) const noexcept {
    store(packet.covered.data() + packet.covered.size(), icrc_(packet.framing, packet.covered));
}

void Link::send_burst(Time now) noexcept {
    for (const Unsealed& packet : std::span{unsealed_}.first(std::exchange(unsealed_count_, 0))) { seal(packet); }

    const auto drop_all = [this](Counter cause) {
        counters_.add(cause, queued_);
        rte_pktmbuf_free_bulk(queue_.data(), std::exchange(queued_, 0));
    };
    if (!device_.port_state.enabled()) [[unlikely]] { return drop_all(Counter::drop_port_disabled); }

    const unsigned sent =
        owns_queue_ ? rte_eth_tx_burst(port_, queue_index_, queue_.data(), static_cast<std::uint16_t>(queued_))
                    : device_.outbox.put({queue_.data(), queued_});
    if (sent == 0) [[unlikely]] {
        stalled_since_ = std::min(stalled_since_, now);
        return now - stalled_since_ > stall_limit ? drop_all(Counter::tx_drop_port_stalled) : void();
    }
    if (owns_queue_) { counters_.add(Counter::tx_packets, sent); }
    stalled_since_ = never;
    queued_ -= sent;
    std::copy_n(queue_.begin() + sent, queued_, queue_.begin());
}

/// Sends for the workers that have no queue.
void Link::relay() noexcept {
    queued_ += static_cast<unsigned>(device_.outbox.take(std::span{queue_}.subspan(queued_)).size());
    flush(worker_.now());
}

void Link::send_control(Bytes bytes, Time now) noexcept {
    if (room() == 0) { flush(now); }
    if (room() == 0 || bytes.size() > rte_pktmbuf_tailroom(spares_[spare_count_ - 1])) {
        return counters_.add(Counter::tx_drop_management);
    }
    rte_mbuf* const frame = spares_[--spare_count_];
    frame->pkt_len = frame->data_len = static_cast<std::uint16_t>(bytes.size());
    copy_bytes(data_of(frame), bytes);
    queue_[queued_++] = frame;
}

void Link::loop_back(rte_mbuf* frame, const Unsealed& packet, const std::byte* bth, Route::Scope scope) noexcept {
    looped_back_ = true;
    seal(packet);
    if (scope == Route::Scope::both) {
        share_multicast(frame, nullptr);
        queue_[queued_++] = frame;
        return;
    }
    ++looped_;
    counters_.add(Counter::tx_packets);
    counters_.add(Counter::rx_packets);
    const auto* const qp = device_.find_qp(ib::Bth::qp.get(load<ib::Bth>(bth).destination));
    hand_over(frame, qp != nullptr ? static_cast<Worker&>(qp->worker()).link.inbox_ : inbox_);
}

// ---- In.

void Link::receive() noexcept {
    std::array<rte_mbuf*, burst> frames;
    if (owns_queue_) {
        const unsigned count = rte_eth_rx_burst(port_, queue_index_, frames.data(), burst);
        if (count != 0) {
            counters_.add(Counter::rx_packets, count);
            take_burst({frames.data(), count}, true);
        }
    }
    if (!inbox_.empty()) { take_burst(inbox_.take(frames), false); }
}

void Link::take_burst(std::span<rte_mbuf*> frames, bool from_port) noexcept {
    std::size_t finished = 0;
    if (device_.port_state.enabled()) [[likely]] {
        for (rte_mbuf* const frame : frames) {
            if (take(frame, from_port)) { frames[finished++] = frame; }
        }
    } else {
        counters_.add(Counter::drop_port_disabled, finished = frames.size());
    }
    rte_pktmbuf_free_bulk(frames.data(), static_cast<unsigned>(finished));
}

/// Returns whether the frame is finished with, rather than handed over.
bool Link::take(rte_mbuf* buffer, bool from_port) noexcept {
    const auto drop = [this](Counter cause) {
        counters_.add(cause);
        return true;
    };
    // A buffer holds the largest frame of this MTU.
    if (buffer->nb_segs != 1) [[unlikely]] { return drop(Counter::rx_drop_too_long); }
    const std::optional<net::Frame> frame = net::Frame::parse(bytes_in(buffer));
    if (!frame) [[unlikely]] { return drop(Counter::rx_drop_malformed); }
    if (!interface_.accepts(*frame)) [[unlikely]] { return drop(Counter::rx_drop_not_ours); }
    if (!ib::RoceFrame::is_meant(*frame)) [[unlikely]] {
        hand_over(buffer, device_.control);
        device_.alarm.ring();
        return false;
    }

    const std::optional<ib::RoceFrame> roce = ib::RoceFrame::parse(*frame);
    if (!roce) [[unlikely]] { return drop(Counter::rx_drop_malformed); }
    const std::uint32_t destination = ib::Bth::qp.get(load<ib::Bth>(roce->transport.data()).destination);
    auto* const qp = device_.find_qp(destination);
    if (qp != nullptr && &qp->worker() != &worker_) {
        hand_over(buffer, static_cast<Worker&>(qp->worker()).link.inbox_);
        return false;
    }
    if (destination == multicast_qp && from_port && share_multicast(buffer, &worker_) && !worker_.groups.any())
        [[unlikely]] {
        return true;
    }

    if (!roce->intact(icrc_)) [[unlikely]] { return drop(Counter::rx_drop_icrc); }
    const std::optional<ib::Packet> packet = ib::Packet::parse(roce->transport);
    if (!packet) [[unlikely]] { return drop(Counter::rx_drop_malformed); }
    worker_.deliver(qp, *packet, Arrival{*roce, frame->priority, interface_});
    return true;
}

void Link::hand_over(rte_mbuf* frame, FrameRing& ring) noexcept {
    if (ring.put({&frame, 1}) != 0) { return; }
    counters_.add(Counter::drop_handover_full);
    rte_pktmbuf_free(frame);
}

/// Gives a reference to each worker that has joined any group, and returns whether there was one.
bool Link::share_multicast(rte_mbuf* frame, const Worker* except) noexcept {
    bool shared = false;
    for (unsigned index = 0; index < device_.info.workers; ++index) {
        Worker& other = device_.worker(index);
        if (&other == except || !other.groups.any()) { continue; }
        rte_mbuf_refcnt_update(frame, 1);
        hand_over(frame, other.link.inbox_);
        shared = true;
    }
    return shared;
}

}  // namespace rpdk::roce
