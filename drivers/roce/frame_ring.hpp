#pragma once

#include <rte_mbuf.h>
#include <rte_ring.h>

#include <memory>
#include <span>

namespace rpdk::roce {

/// Frames on their way from any worker to one.
class FrameRing {
public:
    /// `depth` is a power of two.
    explicit FrameRing(unsigned depth)
        : ring_{static_cast<rte_ring*>(std::aligned_alloc(RTE_CACHE_LINE_SIZE, rte_ring_get_memsize(depth))),
                std::free} {
        if (ring_ == nullptr) { throw std::bad_alloc{}; }
        rte_ring_init(ring_.get(), "rpdk", depth, RING_F_SC_DEQ);
    }

    ~FrameRing() {
        for (rte_mbuf* frame = nullptr; !take({&frame, 1}).empty();) { rte_pktmbuf_free(frame); }
    }

    [[nodiscard]] bool empty() const noexcept { return rte_ring_empty(ring_.get()) != 0; }
    [[nodiscard]] unsigned room() const noexcept { return rte_ring_free_count(ring_.get()); }

    /// Returns how many, from the front, it has taken over.
    unsigned put(std::span<rte_mbuf* const> frames) noexcept {
        return rte_ring_mp_enqueue_burst(ring_.get(), reinterpret_cast<void* const*>(frames.data()),
                                         static_cast<unsigned>(frames.size()), nullptr);
    }

    std::span<rte_mbuf*> take(std::span<rte_mbuf*> out) noexcept {
        return out.first(rte_ring_sc_dequeue_burst(ring_.get(), reinterpret_cast<void**>(out.data()),
                                                   static_cast<unsigned>(out.size()), nullptr));
    }

private:
    std::unique_ptr<rte_ring, void (*)(void*)> ring_;
};

}  // namespace rpdk::roce
