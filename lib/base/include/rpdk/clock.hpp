#pragma once

#include <chrono>
#include <cstdint>

namespace rpdk {

/// A steady clock that costs one read of the time-stamp counter. It needs no EAL.
class Clock {
public:
    using duration = std::chrono::nanoseconds;
    using rep = duration::rep;
    using period = duration::period;
    using time_point = std::chrono::time_point<Clock>;
    static constexpr bool is_steady = true;

    /// The first call in a process takes two milliseconds, to measure the counter's rate.
    static time_point now() noexcept {
        __extension__ using Wide = unsigned __int128;
        static const std::uint64_t scale = measure_scale();
        return time_point{duration{static_cast<rep>((Wide{__builtin_ia32_rdtsc()} * scale) >> 32)}};
    }

private:
    /// Nanoseconds in 2^32 ticks.
    static std::uint64_t measure_scale() noexcept;
};

using Duration = Clock::duration;
using Time = Clock::time_point;

inline constexpr Time never = Time::max();

}  // namespace rpdk
