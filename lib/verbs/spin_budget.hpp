#pragma once

#include <algorithm>

#include <rpdk/clock.hpp>

namespace rpdk::verbs {

/// How long to poll before sleeping. That saves a wake-up where each party has a CPU, and delays the very packet that
/// it waits for where they share one. So the time halves whenever it catches nothing, and is tried in full now and
/// then.
class SpinBudget {
public:
    /// At the start of each wait, or run of waits.
    void renew() noexcept {
        if (uses_++ % uses_per_trial == 0) { time_ = longest; }
    }

    [[nodiscard]] Duration time() const noexcept { return std::max(time_, shortest); }

    void caught_after(Duration wait) noexcept { time_ = std::clamp(4 * wait, time_, longest); }
    void missed() noexcept { time_ /= 2; }

private:
    static constexpr Duration shortest = std::chrono::microseconds{2};
    static constexpr Duration longest = std::chrono::microseconds{128};
    static constexpr unsigned uses_per_trial = 64;

    Duration time_{};
    unsigned uses_ = 0;
};

}  // namespace rpdk::verbs
