#pragma once

#include <rte_ethdev.h>

#include <array>

#include "common/ib_worker.hpp"
#include "roce/frame_ring.hpp"
#include "roce/route.hpp"

namespace rpdk::roce {

class Device;

/// One worker's bursts in and out of a DPDK port. A worker whose index is below the port's number of queues owns that
/// pair; the others send and receive through worker 0.
class Link : public LinkDefaults {
public:
    using Route = roce::Route;
    using Worker = IbWorker<Link>;
    using Qp = IbQp<Link>;

    Link(Worker& worker, Device& device);
    Link(const Link&) = delete;
    Link& operator=(const Link&) = delete;
    ~Link();

    [[nodiscard]] static Time now() noexcept { return Clock::now(); }

    [[nodiscard]] unsigned room() noexcept {
        if (holes_ != 0 && !restock()) [[unlikely]] { return 0; }
        // What we loop back to ourselves is held up here, rather than lost.
        if (has_looped_ && inbox_.room() < burst) [[unlikely]] { return 0; }
        return burst - queued_ - looped_;
    }

    [[nodiscard]] unsigned aim(const Route& route, std::uint32_t /*qp*/) noexcept {
        return &route == aimed_ || aim_anew(route) ? burst : 0;
    }

    [[nodiscard]] std::byte* start_packet(std::uint32_t /*bytes*/) const noexcept { return bth_of(frames_[queued_]); }

    void send_packet(std::uint32_t bytes) noexcept {
        if (bytes != headers_.sized_for()) [[unlikely]] {
            seal();
            headers_.size_for(bytes);
        }
        rte_mbuf* const frame = frames_[queued_++];
        describe(frame, bth_offset - headers_.size(), headers_.size() + bytes + ib::icrc_bytes);
        headers_.write(bth_of(frame));
        if (bytes > long_packet) { seal(); }
    }

    void flush() noexcept {
        aimed_ = nullptr;
        if (queued_ != 0) { send_burst(); }
        looped_ = 0;
    }

    void touched_until(const std::byte* end) noexcept { upcoming_ = end; }

    bool receive() noexcept;
    void after_turn(Time now) noexcept;

    /// Queues a frame that is not RoCE.
    void send_control(Bytes bytes) noexcept;

    [[nodiscard]] static Bytes bytes_in(const rte_mbuf* frame) noexcept { return {data_of(frame), frame->data_len}; }

private:
    static constexpr unsigned burst = 64;

    /// The BTH has a fixed place in a buffer, which puts the payload of a long message on a cache line.
    static constexpr std::uint16_t bth_offset = RTE_PKTMBUF_HEADROOM + 2 * RTE_CACHE_LINE_SIZE - sizeof(ib::Bth);

    /// The ICRC of a long packet is taken while it is in the nearest cache. That of a short one waits for others
    /// of its length.
    static constexpr std::uint32_t long_packet = 512;

    /// Our pool has no private area, so a buffer follows its mbuf.
    static std::byte* bth_of(rte_mbuf* frame) noexcept { return reinterpret_cast<std::byte*>(frame + 1) + bth_offset; }

    static std::byte* data_of(const rte_mbuf* frame) noexcept {
        return static_cast<std::byte*>(frame->buf_addr) + frame->data_off;
    }

    /// Sets all that a driver reads of an mbuf fresh from the pool, apart from what the pool guarantees.
    static void describe(rte_mbuf* frame, std::size_t offset, std::size_t length) noexcept {
        frame->data_off = static_cast<std::uint16_t>(offset);
        frame->ol_flags = 0;
        frame->pkt_len = static_cast<std::uint32_t>(length);
        frame->data_len = static_cast<std::uint16_t>(length);
    }

    bool restock() noexcept;
    bool aim_anew(const Route& route) noexcept;
    void seal() noexcept;
    void finish_run() noexcept;
    void keep_off_the_wire(std::span<rte_mbuf*> run) noexcept;
    void send_burst() noexcept;
    unsigned offer(std::span<rte_mbuf*> frames) noexcept;
    void forget_first(unsigned count) noexcept;
    void relay() noexcept;

    void take_burst(std::span<rte_mbuf*> frames, bool from_port) noexcept;
    void release(std::span<rte_mbuf*> frames) noexcept;
    std::size_t take_run(std::span<rte_mbuf*> frames, bool from_port) noexcept;
    static std::size_t count_alike(std::span<rte_mbuf* const> frames, const ib::RoceFrame& first) noexcept;
    void deliver(std::span<rte_mbuf* const> run, const ib::RoceFrame& first, std::uint8_t priority, Qp* qp) noexcept;
    static FrameRing& inbox_of(const Qp& qp) noexcept;
    void hand_over(rte_mbuf* frame, FrameRing& ring) noexcept;
    bool share_multicast(std::span<rte_mbuf* const> frames, const Worker* except) noexcept;

    Worker& worker_;
    Device& device_;
    Counters& counters_;
    const net::Interface& interface_;
    ib::IcrcFunction* const icrc_ = ib::best_icrc();
    rte_mempool* const pool_;
    const std::uint16_t port_;
    const std::uint16_t queue_index_;
    const bool owns_queue_;
    const std::byte* upcoming_ = nullptr;

    // The route of the latest run of packets.
    const Route* aimed_ = nullptr;
    ib::RoceHeaders headers_;
    Route::Scope scope_ = Route::Scope::wire;

    /// First those that wait for the port, then holes where some have left, then empty buffers.
    std::array<rte_mbuf*, burst> frames_{};
    unsigned run_start_ = 0;
    unsigned sealed_ = 0;
    unsigned queued_ = 0;
    unsigned holes_ = burst;
    unsigned looped_ = 0;  ///< Since the last flush; they count towards the burst, which keeps a turn bounded.
    bool has_looped_ = false;
    Time stalled_since_ = never;

    FrameRing inbox_;  ///< Packets for this worker's QPs, from other workers and from itself.
};

}  // namespace rpdk::roce
