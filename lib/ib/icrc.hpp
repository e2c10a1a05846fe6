#pragma once

#include <cstdint>

#include "base/bytes.hpp"

namespace rpdk::ib {

/// What stands between Ethernet and the BTH.
enum class Framing : std::uint8_t { grh, ipv4, ipv6 };

inline constexpr std::size_t icrc_bytes = 4;

/// Packets of one framing and one length, since a burst often has them and their CRCs then overlap each other.
struct IcrcBatch {
    Framing framing;

    /// From the network header to the end of the padding: a multiple of 4, and at least to the end of the BTH.
    std::uint32_t length;
    std::span<const std::byte* const> packets;

    /// The work is all arithmetic, so meanwhile as many bytes may be fetched from here into the cache. It is only a
    /// hint: any address will do.
    const std::byte* upcoming = nullptr;
};

/// Gives the invariant CRC of each packet (IBTA volume 1, 7.8.1, annexes A16 and A17.3.3), to be stored little-endian.
using IcrcFunction = void(const IcrcBatch& batch, std::uint32_t* crcs) noexcept;

/// The fastest that this processor can run.
[[nodiscard]] IcrcFunction* best_icrc() noexcept;

/// On any processor, by ISA-L.
IcrcFunction portable_icrc;

}  // namespace rpdk::ib
