#pragma once

#include <cstdint>

#include "base/bytes.hpp"

namespace rpdk {

/// The Internet checksum (RFC 1071). Only the last piece added may have an odd length.
class Checksum {
public:
    Checksum& add(std::uint32_t word) noexcept { return add(bytes_of(Be32{word})); }

    /// The sum is the same in either byte order (RFC 1071, 2B), so words are taken as they lie.
    Checksum& add(Bytes bytes) noexcept {
        const std::size_t words = bytes.size() / 4;
#pragma GCC unroll 5  // An IPv4 header.
        for (std::size_t i = 0; i < words; ++i) { sum_ += load<std::uint32_t>(&bytes[4 * i]); }
        for (std::size_t i = 4 * words; i < bytes.size(); ++i) {
            sum_ += std::to_integer<std::uint32_t>(bytes[i]) << 8 * (i % 4);
        }
        return *this;
    }

    /// What belongs in the checksum field; zero if a right field was among the bytes.
    [[nodiscard]] std::uint16_t value() const noexcept {
        // Adding a word to its own rotation leaves the end-around sum of its halves in the upper one.
        const auto word = static_cast<std::uint32_t>((sum_ + std::rotl(sum_, 32)) >> 32);
        return std::bit_cast<Be16>(static_cast<std::uint16_t>(~(word + std::rotl(word, 16)) >> 16));
    }

private:
    std::uint64_t sum_ = 0;
};

}  // namespace rpdk
