#pragma once

#include <cstdint>

#include "base/bytes.hpp"

namespace rpdk {

/// The Internet checksum (RFC 1071). Only the last piece added may have an odd length.
class Checksum {
public:
    Checksum& add(std::uint32_t word) noexcept {
        sum_ += word;
        return *this;
    }

    Checksum& add(Bytes bytes) noexcept {
        for (; bytes.size() >= 4; bytes = bytes.subspan(4)) { add(load<Be32>(bytes.data())); }
        for (unsigned i = 0; i < bytes.size(); ++i) { add(std::to_integer<std::uint32_t>(bytes[i]) << (24 - 8 * i)); }
        return *this;
    }

    /// What belongs in the checksum field; zero if a right field was among the bytes.
    [[nodiscard]] std::uint16_t value() const noexcept {
        // Adding a word to its own rotation leaves the end-around sum of its halves in the upper one.
        const auto word = static_cast<std::uint32_t>((sum_ + std::rotl(sum_, 32)) >> 32);
        return static_cast<std::uint16_t>(~(word + std::rotl(word, 16)) >> 16);
    }

private:
    std::uint64_t sum_ = 0;
};

}  // namespace rpdk
