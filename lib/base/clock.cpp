#include <rpdk/clock.hpp>

#include <thread>

namespace rpdk {
namespace {

struct Reading {
    std::chrono::steady_clock::time_point time;
    std::uint64_t ticks = 0;
};

/// Both clocks at one instant: the tightest of several tries, since any one may be interrupted.
Reading read_both() noexcept {
    Reading best;
    std::uint64_t best_gap = UINT64_MAX;
    for (int i = 0; i < 16; ++i) {
        const std::uint64_t before = __builtin_ia32_rdtsc();
        const auto time = std::chrono::steady_clock::now();
        const std::uint64_t gap = __builtin_ia32_rdtsc() - before;
        if (gap < best_gap) {
            best = {time, before + gap / 2};
            best_gap = gap;
        }
    }
    return best;
}

}  // namespace

std::uint64_t Clock::measure_scale() noexcept {
    const Reading start = read_both();
    std::this_thread::sleep_for(std::chrono::milliseconds{2});
    const Reading end = read_both();
    const std::chrono::duration<double, std::nano> elapsed = end.time - start.time;
    return static_cast<std::uint64_t>(elapsed.count() / static_cast<double>(end.ticks - start.ticks) * 0x1p32);
}

}  // namespace rpdk
