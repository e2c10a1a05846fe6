#include "shm/filler.hpp"

#include <emmintrin.h>

#include <algorithm>

namespace rpdk::shm {
namespace {

void stream(std::byte* to, Bytes from) noexcept {
    constexpr std::size_t line = 64;
    std::size_t at = -reinterpret_cast<std::uintptr_t>(to) % line;
    copy_bytes(to, from.first(at));
    for (; at + line <= from.size(); at += line) {
#pragma GCC unroll 4
        for (std::size_t part = 0; part < line; part += sizeof(__m128i)) {
            _mm_stream_si128(reinterpret_cast<__m128i*>(to + at + part),
                             _mm_loadu_si128(reinterpret_cast<const __m128i*>(&from[at + part])));
        }
    }
    copy_bytes(to + at, from.subspan(at));
}

/// Since any one sample may have been interrupted.
Duration median(std::span<Duration> costs) noexcept {
    std::ranges::sort(costs);
    return costs[costs.size() / 2];
}

}  // namespace

bool Filler::copy(std::byte* to, Bytes from) noexcept {
    // Last in each period, so that the reader has been through the ring before the first.
    if (const unsigned left = period - 1 - copies_++ % period; left < costs_.size()) [[unlikely]] {
        sample(costs_.size() - 1 - left, to, from);
        return false;
    }
    streams_ ? stream(to, from) : void(copy_bytes(to, from));
    return streams_;
}

void Filler::sample(unsigned number, std::byte* to, Bytes from) noexcept {
    _mm_mfence();
    const Time start = Clock::now();
    number >= samples ? stream(to, from) : void(copy_bytes(to, from));
    _mm_mfence();
    _mm_lfence();
    costs_[number] = (Clock::now() - start) * least_bytes / from.size();
    if (number + 1 != costs_.size()) { return; }
    // The reader, too, pays for the way through memory.
    streams_ = median(std::span{costs_}.last(samples)) * 5 < median(std::span{costs_}.first(samples)) * 4;
}

}  // namespace rpdk::shm
