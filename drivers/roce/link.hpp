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
class Link {
public:
    using Route = roce::Route;
    using Worker = IbWorker<Link>;
    static constexpr unsigned psn_bits = 24;

    Link(Worker& worker, Device& device);
    Link(const Link&) = delete;
    Link& operator=(const Link&) = delete;
    ~Link();

    [[nodiscard]] static Time now() noexcept { return Clock::now(); }

    [[nodiscard]] unsigned room() noexcept {
        if (spare_count_ < burst && !restock()) [[unlikely]] { return 0; }
        // What we loop back to ourselves is held up here, rather than lost.
        if (looped_back_ && inbox_.room() < burst) [[unlikely]] { return 0; }
        return burst - queued_ - looped_;
    }

    [[nodiscard]] std::byte* start_packet(const Route& route) noexcept {
        next_hop_ = route.neighbour->state();
        return route.headers.write(data_of(spares_[spare_count_ - 1]), next_hop_.mac);
    }

    void send_packet(const Route& route, std::uint32_t bytes) noexcept {
        if (next_hop_.reachability != net::Reachability::reachable) [[unlikely]] {
            return counters_.add(Counter::tx_drop_unreachable);
        }
        rte_mbuf* const frame = spares_[--spare_count_];
        const MutableBytes covered = route.headers.finish(data_of(frame), bytes);
        std::byte* const end = covered.data() + covered.size();
        frame->pkt_len = frame->data_len = static_cast<std::uint16_t>(end + ib::icrc_bytes - data_of(frame));
        const Unsealed unsealed{covered, route.headers.framing()};
        if (route.scope != Route::Scope::wire) [[unlikely]] {
            return loop_back(frame, unsealed, end - bytes, route.scope);
        }
        unsealed_[unsealed_count_++] = unsealed;
        queue_[queued_++] = frame;
    }

    void flush(Time now) noexcept {
        looped_ = 0;
        if (queued_ != 0) { send_burst(now); }
    }

    void receive() noexcept;
    void after_turn(Time now) noexcept;

    /// Queues a frame that is not RoCE.
    void send_control(Bytes bytes, Time now) noexcept;

    [[nodiscard]] static Bytes bytes_in(const rte_mbuf* frame) noexcept { return {data_of(frame), frame->data_len}; }

private:
    static constexpr unsigned burst = 32;

    /// ICRCs are taken for a whole burst at once: by then its stores have landed, and the CRCs overlap each other.
    struct Unsealed {
        MutableBytes covered;
        ib::Framing framing;
    };

    static std::byte* data_of(const rte_mbuf* frame) noexcept {
        return static_cast<std::byte*>(frame->buf_addr) + frame->data_off;
    }

    bool restock() noexcept;
    void seal(const Unsealed& packet) const noexcept;
    void send_burst(Time now) noexcept;
    void relay() noexcept;
    void loop_back(rte_mbuf* frame, const Unsealed& packet, const std::byte* bth, Route::Scope scope) noexcept;

    void take_burst(std::span<rte_mbuf*> frames, bool from_port) noexcept;
    bool take(rte_mbuf* buffer, bool from_port) noexcept;
    void hand_over(rte_mbuf* frame, FrameRing& ring) noexcept;
    bool share_multicast(rte_mbuf* frame, const Worker* except) noexcept;

    Worker& worker_;
    Device& device_;
    Counters& counters_;
    const net::Interface& interface_;
    ib::IcrcFunction* const icrc_ = ib::best_icrc();
    rte_mempool* const pool_;
    const std::uint16_t port_;
    const std::uint16_t queue_index_;
    const bool owns_queue_;
    bool looped_back_ = false;
    net::Neighbour::State next_hop_;

    unsigned spare_count_ = 0;
    unsigned queued_ = 0;
    unsigned looped_ = 0;  ///< Since the last flush; they count towards the burst, which keeps a turn bounded.
    unsigned unsealed_count_ = 0;
    Time stalled_since_ = never;
    std::array<rte_mbuf*, 2 * burst> spares_{};
    std::array<rte_mbuf*, burst> queue_{};
    std::array<Unsealed, burst> unsealed_{};

    FrameRing inbox_;  ///< Packets for this worker's QPs, from other workers and from itself.
};

}  // namespace rpdk::roce
