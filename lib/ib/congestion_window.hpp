#pragma once

#include <algorithm>
#include <cstdint>

namespace rpdk::ib {

/// How many packets a QP may have in flight: TCP's slow start, additive increase and halving (RFC 5681), driven by
/// loss and by congestion notifications. It is what lets RoCE run on a network that drops.
class CongestionWindow {
public:
    [[nodiscard]] std::uint32_t packets() const noexcept { return packets_; }

    /// `ceiling` keeps it from growing past what could ever be used.
    void on_acknowledged(std::uint32_t count, std::uint32_t ceiling) noexcept {
        deaf_for_ -= std::min(deaf_for_, count);
        if (packets_ >= ceiling) { return; }
        if (slow_start_) {
            packets_ = std::min(packets_ + count, ceiling);
        } else if ((credit_ += count) >= packets_) {
            credit_ = 0;
            ++packets_;
        }
    }

    /// Signals about the packets now in flight count as one.
    void on_congestion(std::uint32_t in_flight, std::uint32_t ceiling) noexcept {
        if (deaf_for_ != 0) { return; }
        packets_ = std::max(std::min(packets_, ceiling) / 2, least);
        slow_start_ = false;
        deaf_for_ = in_flight;
    }

private:
    static constexpr std::uint32_t least = 2;

    std::uint32_t packets_ = 64;
    std::uint32_t credit_ = 0;
    std::uint32_t deaf_for_ = 0;
    bool slow_start_ = true;
};

}  // namespace rpdk::ib
