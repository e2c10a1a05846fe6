#pragma once

#include <cstdint>

#include "base/bytes.hpp"

namespace rpdk::ib {

/// What stands between Ethernet and the BTH.
enum class Framing : std::uint8_t { grh, ipv4, ipv6 };

inline constexpr std::size_t icrc_bytes = 4;

/// The invariant CRC of a RoCE packet (IBTA volume 1, 7.8.1, annexes A16 and A17.3.3), to be stored little-endian.
/// `packet` runs from the network header to the end of the padding, a multiple of 4 bytes and at least to the end of
/// the BTH. The 12 bytes before it, which are the Ethernet header's, are read and ignored.
using IcrcFunction = std::uint32_t(Framing framing, Bytes packet) noexcept;

/// The fastest that this processor can run.
[[nodiscard]] IcrcFunction* best_icrc() noexcept;

/// On any processor, by ISA-L.
IcrcFunction portable_icrc;

}  // namespace rpdk::ib
