#pragma once

#include <algorithm>

#include <rpdk/clock.hpp>

namespace rpdk::ib {

/// Spaces out packets that no window bounds: the responses to a peer that asks for a long READ in one request. Each
/// sign of congestion halves the rate, and it then recovers with each packet sent.
class Pacer {
public:
    void on_congestion() noexcept { gap_ = std::clamp(2 * gap_, shortest, longest); }

    /// Whether a packet may go now; if so it is counted.
    [[nodiscard]] bool admit(Time now) noexcept {
        if (gap_ == Duration{}) [[likely]] { return true; }
        if (now < next_at_) { return false; }
        next_at_ = std::max(next_at_, now - burst * gap_) + gap_;
        gap_ -= gap_ / 256 + Duration{1};
        return true;
    }

private:
    static constexpr Duration shortest = std::chrono::nanoseconds{500};
    static constexpr Duration longest = std::chrono::microseconds{100};
    static constexpr int burst = 8;

    Duration gap_{};
    Time next_at_{};
};

}  // namespace rpdk::ib
