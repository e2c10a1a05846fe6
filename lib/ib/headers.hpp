#pragma once

#include <cstdint>

#include "base/bytes.hpp"

// The transport headers of IBTA volume 1, 9.2 and 9.3.

namespace rpdk::ib {

/// Base transport header.
struct Bth {
    static constexpr Bits<31, 24> opcode{};
    static constexpr Bits<23, 23> solicited{};
    static constexpr Bits<22, 22> migrated{};
    static constexpr Bits<21, 20> pad{};
    static constexpr Bits<19, 16> version{};
    static constexpr Bits<15, 0> pkey{};
    Be32 first;

    static constexpr Bits<30, 30> backward_congestion{};
    static constexpr Bits<23, 0> qp{};
    Be32 destination;

    static constexpr Bits<31, 31> ack_request{};
    Be32 sequence;
};

/// RDMA extended transport header.
struct Reth {
    Be64 address;
    Be32 key;
    Be32 length;
};

struct AtomicEth {
    Be64 address;
    Be32 key;
    Be64 swap_or_add;
    Be64 compare;
};

/// Datagram extended transport header.
struct Deth {
    Be32 qkey;
    Be32 source;  ///< Laid out as Bth::qp.
};

/// ACK extended transport header.
struct Aeth {
    static constexpr Bits<31, 29> kind{};
    static constexpr Bits<28, 24> code{};  ///< Credits, an RNR delay or a NakCode.
    static constexpr Bits<23, 0> msn{};
    Be32 word;

    static constexpr std::uint32_t ack = 0;
    static constexpr std::uint32_t rnr_nak = 1;
    static constexpr std::uint32_t nak = 3;
    static constexpr std::uint32_t no_credit_count = 31;
};

enum class NakCode : std::uint8_t { sequence, invalid_request, access, operational };

static_assert(sizeof(Bth) == 12 && sizeof(Reth) == 16 && sizeof(AtomicEth) == 28);

/// Partitions match if their low 15 bits do, and one side is a full member (10.9.3).
[[nodiscard]] constexpr bool pkeys_match(std::uint16_t a, std::uint16_t b) noexcept {
    return ((a ^ b) & 0x7fff) == 0 && ((a | b) & 0x8000) != 0;
}

}  // namespace rpdk::ib
