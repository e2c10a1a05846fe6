#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include <rpdk/clock.hpp>

#include "plan.hpp"
#include "session.hpp"

namespace rpdk::perf {

/// The result of one run. It travels to the server as it is.
struct Measurement {
    std::uint32_t size = 0;
    std::uint32_t cut_short = 0;  ///< By Ctrl-C.
    std::uint64_t messages = 0;
    Duration elapsed{};
    Duration min{}, p50{}, p99{}, p999{}, max{};  ///< Of a round trip; in a stream, that of a burst.

    [[nodiscard]] double seconds() const noexcept { return std::chrono::duration<double>{elapsed}.count(); }
    [[nodiscard]] double mmsg_per_s() const noexcept { return static_cast<double>(messages) / seconds() / 1e6; }
    [[nodiscard]] double gbit_per_s() const noexcept { return mmsg_per_s() * size * 8 / 1e3; }
};

/// Counts any number of durations in fixed space: exactly below 512 ns, and within 0.4% above.
class Histogram {
public:
    void add(Duration duration) noexcept {
        const auto ns = static_cast<std::uint64_t>(std::max(duration, Duration::zero()).count());
        const unsigned shift = std::bit_width(ns >> (precision_bits + 1));
        ++counts_[(shift << precision_bits) + (ns >> shift)];
    }

    /// The least duration that this fraction of all do not exceed.
    [[nodiscard]] Duration quantile(double fraction) const noexcept;

private:
    static constexpr unsigned precision_bits = 8;

    std::vector<std::uint64_t> counts_ = std::vector<std::uint64_t>(64 << precision_bits);
};

/// Times one run at the client: gathers its samples, says when it is over, and shows progress on a terminal.
class Meter {
public:
    Meter(Session& session, const Run& run, Duration duration);

    /// Call it as the first message leaves.
    void start(Time now) noexcept;

    /// Notes a round trip that began at `sent` and has carried so many messages.
    void record(Time sent, Time now, std::uint32_t messages = 1) {
        histogram_.add(now - sent);
        so_far_.messages += messages;
        last_ = now;
        if (now >= next_look_) [[unlikely]] { look_up(); }
    }

    /// Whether to begin more round trips.
    [[nodiscard]] bool running() const noexcept { return running_; }

    Measurement finish();

private:
    void look_up();
    void show_progress();

    Session* session_;
    Duration duration_;
    Duration patience_;
    Histogram histogram_;
    Measurement so_far_;
    Measurement shown_{};
    Time start_{};
    Time last_{};
    Time next_look_{};
    bool running_ = true;
    bool on_terminal_;
};

}  // namespace rpdk::perf
