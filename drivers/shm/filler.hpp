#pragma once

#include <array>
#include <cstdint>

#include <rpdk/clock.hpp>

#include "base/bytes.hpp"

namespace rpdk::shm {

/// Copies long payloads into a ring, by whichever of two ways is quicker just now.
///
/// Ordinary stores must first take each line away from the reader. That is fast within one cache, but between caches
/// it is slower than to go round them through memory. Where the two ends run can change at any time, so both ways are
/// timed every few megabytes.
class Filler {
public:
    static constexpr std::size_t least_bytes = 1024;

    /// Returns whether the stores went round the cache, in which case no later store is ordered behind them.
    [[nodiscard]] bool copy(std::byte* to, Bytes from) noexcept;

private:
    static constexpr unsigned samples = 5;
    static constexpr unsigned period = 1024;

    void sample(unsigned number, std::byte* to, Bytes from) noexcept;

    unsigned copies_ = 0;
    bool streams_ = false;
    std::array<Duration, 2 * samples> costs_{};  ///< Through the cache, and then round it.
};

}  // namespace rpdk::shm
