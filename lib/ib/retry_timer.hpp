#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include <rpdk/clock.hpp>

namespace rpdk::ib {

/// The unit of ACK and connection timeouts is 4.096 µs × 2^exponent.
[[nodiscard]] constexpr Duration timeout_of(unsigned exponent) noexcept {
    return Duration{std::int64_t{4096} << exponent};
}

/// The wait that an RNR NAK asks for (IBTA volume 1, 9.7.5.2.8): from 10 µs up by steps of 1.5 and 4/3, with 0 the
/// longest.
[[nodiscard]] constexpr Duration rnr_delay_of(unsigned code) noexcept {
    const unsigned step = code == 0 ? 32 : code;
    return std::chrono::microseconds{step == 1 ? 10 : (step % 2 == 0 ? 10 : 15) << (step / 2)};
}

/// The two timers of an RC requester. The ACK timeout is the specification's, and spends a retry. Long before it, a
/// probe timed by the measured round trip resends for free, since otherwise one lost NAK costs a whole timeout.
class RetryTimer {
public:
    enum class Expiry : std::uint8_t { none, probe, timeout };

    explicit RetryTimer(Duration min_probe) noexcept : min_probe_{min_probe} {}

    [[nodiscard]] Time deadline() const noexcept { return std::min(probe_at_, timeout_at_); }
    [[nodiscard]] bool running() const noexcept { return probe_at_ != never; }

    /// An exponent of zero means no timeout.
    void start(Time now, unsigned exponent) noexcept {
        timeout_at_ = exponent == 0 ? never : now + timeout_of(exponent);
        probe_at_ = now + probe_interval(exponent);
    }

    void stop() noexcept { probe_at_ = timeout_at_ = never; }

    /// RFC 6298, 2. Only a clean sample ends a backoff, or a path slower than the first probe would never give one.
    void on_round_trip(Duration sample) noexcept {
        const bool first = smoothed_ == Duration{};
        variation_ = first ? sample / 2 : (3 * variation_ + std::chrono::abs(smoothed_ - sample)) / 4;
        smoothed_ = first ? sample : (7 * smoothed_ + sample) / 8;
        backoff_ = 0;
    }

    Expiry check(Time now, unsigned exponent) noexcept {
        if (now < deadline()) { return Expiry::none; }
        backoff_ += backoff_ < max_backoff ? 1 : 0;
        if (now >= timeout_at_) {
            start(now, exponent);
            return Expiry::timeout;
        }
        probe_at_ = now + probe_interval(exponent);
        return Expiry::probe;
    }

private:
    static constexpr std::uint8_t max_backoff = 16;

    static constexpr Duration max_probe = std::chrono::milliseconds{100};

    /// Backing off stops at a fraction of the timeout, so that heavy loss gets many tries for each retry.
    [[nodiscard]] Duration probe_interval(unsigned exponent) const noexcept {
        const Duration expected = std::max(2 * smoothed_ + 4 * variation_, min_probe_);
        const Duration ceiling = exponent == 0 ? max_probe : std::min(timeout_of(exponent) / 8, max_probe);
        return std::max(expected, std::min(std::min(expected, ceiling) * (1 << backoff_), ceiling));
    }

    Time probe_at_ = never;
    Time timeout_at_ = never;
    Duration smoothed_{};
    Duration variation_{};
    Duration min_probe_;
    std::uint8_t backoff_ = 0;
};

}  // namespace rpdk::ib
