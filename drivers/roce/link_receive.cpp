// A link's way in, from the port to a QP or to the worker that has it.

#include "roce/device.hpp"
#include "roce/link.hpp"

namespace rpdk::roce {
namespace {

/// For 16 bytes or more, where the call to memcmp() would cost more than the comparing.
inline bool same_headers(const std::byte* a, const std::byte* b, std::size_t size) noexcept {
    const auto same_at = [&](std::size_t at) { return std::memcmp(a + at, b + at, 16) == 0; };
    for (std::size_t at = 0; at + 16 < size; at += 16) {
        if (!same_at(at)) { return false; }
    }
    return same_at(size - 16);
}

}  // namespace

bool Link::receive() noexcept {
    std::array<rte_mbuf*, burst> frames;
    // Some drivers never give more than 32 at once, so any frame at all may have others behind it.
    const unsigned count = owns_queue_ ? rte_eth_rx_burst(port_, queue_index_, frames.data(), burst) : 0;
    if (count != 0) {
        counters_.add(Counter::rx_packets, count);
        take_burst({frames.data(), count}, true);
    }
    if (inbox_.empty()) { return count != 0; }
    take_burst(inbox_.take(frames), false);
    return true;
}

void Link::take_burst(std::span<rte_mbuf*> frames, bool from_port) noexcept {
    if (device_.port_state.enabled()) [[likely]] {
        for (auto rest = frames; !rest.empty();) { rest = rest.subspan(take_run(rest, from_port)); }
    } else {
        counters_.add(Counter::drop_port_disabled, frames.size());
    }
    release(frames);
}

/// Nearly all are plain buffers of our own, which need only be put back. Null stands for none.
void Link::release(std::span<rte_mbuf*> frames) noexcept {
    unsigned plain = 0;
    for (rte_mbuf* const frame : frames) {
        if (frame != nullptr && frame->pool == pool_ && frame->nb_segs == 1 && RTE_MBUF_DIRECT(frame) &&
            rte_mbuf_refcnt_read(frame) == 1) [[likely]] {
            frames[plain++] = frame;
        } else {
            rte_pktmbuf_free(frame);
        }
    }
    rte_mempool_put_bulk(pool_, reinterpret_cast<void**>(frames.data()), plain);
}

/// Takes the first frame, and with it those after it that need not be parsed because their headers are the same.
/// Returns how many. One that is handed over is replaced by null.
std::size_t Link::take_run(std::span<rte_mbuf*> frames, bool from_port) noexcept {
    const auto drop = [this](Counter cause) {
        counters_.add(cause);
        return 1;
    };
    rte_mbuf*& first = frames.front();
    // A buffer holds the largest frame of this MTU.
    if (first->nb_segs != 1) [[unlikely]] { return drop(Counter::rx_drop_too_long); }
    const std::optional<net::Frame> frame = net::Frame::parse(bytes_in(first));
    if (!frame) [[unlikely]] { return drop(Counter::rx_drop_malformed); }
    if (!interface_.accepts(*frame)) [[unlikely]] { return drop(Counter::rx_drop_not_ours); }
    if (!ib::RoceFrame::is_meant(*frame)) [[unlikely]] {
        hand_over(std::exchange(first, nullptr), device_.control);
        device_.alarm.ring();
        return 1;
    }
    const std::optional<ib::RoceFrame> roce = ib::RoceFrame::parse(*frame);
    if (!roce) [[unlikely]] { return drop(Counter::rx_drop_malformed); }

    const std::span<rte_mbuf*> run = frames.first(first->data_len > long_packet ? 1 : count_alike(frames, *roce));
    Qp* const qp = device_.find_qp(roce->destination_qp());
    if (qp != nullptr && &qp->worker() != &worker_) {
        for (rte_mbuf*& each : run) { hand_over(std::exchange(each, nullptr), inbox_of(*qp)); }
        return run.size();
    }
    if (roce->destination_qp() == multicast_qp && from_port) [[unlikely]] {
        if (share_multicast(run, &worker_) && !worker_.groups.any()) { return run.size(); }
    }
    deliver(run, *roce, frame->priority(), qp);
    return run.size();
}

std::size_t Link::count_alike(std::span<rte_mbuf* const> frames, const ib::RoceFrame& first) noexcept {
    const Bytes model = bytes_in(frames.front());
    const auto bth = static_cast<std::size_t>(first.transport.data() - model.data());
    const auto is_alike = [&](const rte_mbuf* frame) {
        const std::byte* const bytes = data_of(frame);
        return frame->data_len == model.size() && same_headers(bytes, model.data(), bth) &&
               ib::Bth::qp.get(view<ib::Bth>(bytes + bth).destination) == first.destination_qp();
    };
    return std::find_if_not(frames.begin() + 1, frames.end(), is_alike) - frames.begin();
}

void Link::deliver(std::span<rte_mbuf* const> run, const ib::RoceFrame& first, std::uint8_t priority, Qp* qp) noexcept {
    const auto length = static_cast<std::uint32_t>(first.covered().size());
    const std::ptrdiff_t offset = first.covered().data() - data_of(run.front());
    const std::size_t from_bth = first.transport.size();
    std::array<const std::byte*, burst> covered;
    std::array<std::uint32_t, burst> crcs;
    for (std::size_t i = 0; i < run.size(); ++i) { covered[i] = data_of(run[i]) + offset; }
    icrc_({first.framing, length, {covered.data(), run.size()}, upcoming_}, crcs.data());

    std::array<ib::Packet, burst> packets;
    std::size_t count = 0;
    for (std::size_t i = 0; i < run.size(); ++i) {
        const std::byte* const end = covered[i] + length;
        if (load<std::uint32_t>(end) != crcs[i]) [[unlikely]] {
            counters_.add(Counter::rx_drop_icrc);
        } else if (packets[count].assign({end - from_bth, from_bth})) [[likely]] {
            ++count;
        } else {
            counters_.add(Counter::rx_drop_malformed);
        }
    }
    if (count != 0) { worker_.deliver(qp, {packets.data(), count}, Arrival{first, priority, interface_}); }
}

FrameRing& Link::inbox_of(const Qp& qp) noexcept { return static_cast<Worker&>(qp.worker()).link.inbox_; }

void Link::hand_over(rte_mbuf* frame, FrameRing& ring) noexcept {
    if (ring.put({&frame, 1}) != 0) { return; }
    counters_.add(Counter::drop_handover_full);
    rte_pktmbuf_free(frame);
}

/// Gives a reference to each worker that has joined any group, and returns whether there was one.
bool Link::share_multicast(std::span<rte_mbuf* const> frames, const Worker* except) noexcept {
    bool shared = false;
    for (unsigned index = 0; index < device_.info.workers; ++index) {
        Worker& other = device_.worker(index);
        if (&other == except || !other.groups.any()) { continue; }
        for (rte_mbuf* const frame : frames) {
            rte_mbuf_refcnt_update(frame, 1);
            hand_over(frame, other.link.inbox_);
        }
        shared = true;
    }
    return shared;
}

}  // namespace rpdk::roce
