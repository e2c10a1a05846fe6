#pragma once

#include <cstdint>

namespace rpdk::ib {

/// A packet sequence number: 24 bits in InfiniBand, 31 in Omni-Path.
template <unsigned Width>
class Psn {
public:
    constexpr Psn() noexcept = default;
    constexpr explicit Psn(std::uint32_t value) noexcept : value_{value} {}

    [[nodiscard]] constexpr std::uint32_t wire() const noexcept { return value_ & (~0U >> spare_bits); }

    constexpr Psn operator+(std::uint32_t packets) const noexcept { return Psn{value_ + packets}; }
    constexpr Psn& operator+=(std::uint32_t packets) noexcept { return *this = *this + packets; }
    [[nodiscard]] constexpr Psn previous() const noexcept { return Psn{value_ - 1}; }

    /// How far `a` is ahead of `b`. Half of the space counts as behind (IBTA volume 1, 9.7.1).
    friend constexpr std::int32_t operator-(Psn a, Psn b) noexcept {
        return static_cast<std::int32_t>((a.value_ - b.value_) << spare_bits) >> spare_bits;
    }
    friend constexpr bool operator==(Psn a, Psn b) noexcept { return a - b == 0; }

private:
    static constexpr unsigned spare_bits = 32 - Width;

    std::uint32_t value_ = 0;
};

}  // namespace rpdk::ib
