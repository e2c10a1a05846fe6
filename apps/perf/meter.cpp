#include "meter.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cmath>
#include <numeric>

#include "print.hpp"

namespace rpdk::perf {
namespace {

using namespace std::chrono_literals;

constexpr Duration look_period = 10ms;
constexpr Duration progress_period = 1s;
constexpr auto erase_line = "\r\033[K";

/// How long traffic may show no progress: a while, and the time for a whole window at 10 MB/s.
Duration patience(const Plan& plan, std::uint32_t size) {
    return 15s + 100ns * static_cast<std::int64_t>(plan.window(size).messages()) * size;
}

}  // namespace

Duration Histogram::quantile(double fraction) const noexcept {
    const auto total = static_cast<double>(std::accumulate(counts_.begin(), counts_.end(), std::uint64_t{0}));
    const auto rank = static_cast<std::uint64_t>(std::max(1.0, std::ceil(fraction * total)));
    std::uint64_t seen = 0;
    for (std::uint64_t bucket = 0; bucket < counts_.size(); ++bucket) {
        seen += counts_[bucket];
        if (seen < rank) { continue; }
        const std::uint64_t shift = std::max<std::uint64_t>(bucket >> precision_bits, 1) - 1;
        const std::uint64_t lowest = (bucket - (shift << precision_bits)) << shift;
        return Duration{lowest + (std::uint64_t{1} << shift) / 2};
    }
    return {};
}

Meter::Meter(Session& session, const Run& run, Duration duration)
    : session_{&session},
      duration_{duration},
      patience_{patience(session.plan(), run.size)},
      so_far_{.size = run.size},
      on_terminal_{isatty(STDERR_FILENO) != 0} {
    session.expect_progress_by(Clock::now() + patience_);
}

void Meter::start(Time now) noexcept { start_ = last_ = next_look_ = now; }

void Meter::look_up() {
    so_far_.elapsed = last_ - start_;
    session_->expect_progress_by(last_ + patience_);
    next_look_ = std::min(last_ + look_period, start_ + duration_);
    if (running_ && (so_far_.elapsed >= duration_ || session_->stopping())) {
        so_far_.cut_short = so_far_.elapsed < duration_ ? 1 : 0;
        running_ = false;
    }
    if (on_terminal_ && running_ && so_far_.elapsed >= shown_.elapsed + progress_period) { show_progress(); }
}

void Meter::show_progress() {
    const Measurement lately{.size = so_far_.size,
                             .messages = so_far_.messages - shown_.messages,
                             .elapsed = so_far_.elapsed - shown_.elapsed};
    print(stderr, "{}{:>10}  {:.0f} s of {:g}: {:.3f} Mmsg/s, {:.2f} Gbit/s", erase_line, format_size(lately.size),
          so_far_.seconds(), std::chrono::duration<double>{duration_}.count(), lately.mmsg_per_s(),
          lately.gbit_per_s());
    shown_ = so_far_;
}

Measurement Meter::finish() {
    if (shown_.messages != 0) { print(stderr, "{}", erase_line); }
    so_far_.elapsed = last_ - start_;
    so_far_.min = histogram_.quantile(0);
    so_far_.p50 = histogram_.quantile(0.5);
    so_far_.p99 = histogram_.quantile(0.99);
    so_far_.p999 = histogram_.quantile(0.999);
    so_far_.max = histogram_.quantile(1);
    return so_far_;
}

}  // namespace rpdk::perf
