#include "ib/icrc.hpp"

#include <immintrin.h>
#include <isa-l/crc.h>

#include <array>

// ISA-L has two gaps that matter here: a small packet costs it two calls and a copy, and below AVX-512 it multiplies
// 128 bits at a time. So there is also a kernel of our own, by the method of Gopal et al., "Fast CRC Computation for
// Generic Polynomials Using PCLMULQDQ Instruction" (Intel, 2009).

namespace rpdk::ib {
namespace {

constexpr std::size_t block = 32;

/// The state after the eight bytes of ones that stand in for InfiniBand's local route header.
constexpr std::uint32_t state_after_lrh = 0xdebb20e3;

/// The headers of one framing up to the end of the BTH, with ones in the fields that routers may change.
struct VariantFields {
    std::size_t size = 0;
    std::array<std::uint8_t, 60> ones{};
};

consteval VariantFields variant_fields_of(Framing framing) {
    VariantFields fields;
    if (framing == Framing::ipv4) {
        fields = {20, {0, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0, 0xff, 0xff}};  // Class, TTL, checksum.
    } else {
        fields = {40, {0x0f, 0xff, 0xff, 0xff, 0, 0, 0, 0xff}};  // Class, flow label, hop limit.
    }
    if (framing != Framing::grh) {
        fields.ones[fields.size + 6] = fields.ones[fields.size + 7] = 0xff;  // UDP's checksum.
        fields.size += 8;
    }
    fields.ones[fields.size + 4] = 0xff;  // The BTH's congestion bits.
    fields.size += 12;
    return fields;
}

constexpr std::array variant_fields{variant_fields_of(Framing::grh), variant_fields_of(Framing::ipv4),
                                    variant_fields_of(Framing::ipv6)};

/// Leading zeros leave a CRC of zero alone, so a packet is widened at its front to whole blocks. The tables for that
/// are read at an offset, and start with a block that stands for what was added.
struct Head {
    static constexpr std::size_t size = 4 * block;
    std::array<std::uint8_t, size> keep{};  ///< Clears the variant fields,
    std::array<std::uint8_t, size> flip{};  ///< and this sets them and brings in the initial state.
};

consteval Head head_of(const VariantFields& fields) {
    Head head;
    for (std::size_t i = 0; block + i < Head::size; ++i) {
        const std::uint8_t ones = i < fields.size ? fields.ones[i] : 0;
        head.keep[block + i] = static_cast<std::uint8_t>(~ones);
        head.flip[block + i] = static_cast<std::uint8_t>(ones ^ (i < 4 ? state_after_lrh >> (8 * i) : 0));
    }
    return head;
}

constexpr std::array heads{head_of(variant_fields[0]), head_of(variant_fields[1]), head_of(variant_fields[2])};
constexpr std::array<std::int32_t, 16> present_words{0, 0, 0, 0, 0, 0, 0, 0, -1, -1, -1, -1, -1, -1, -1, -1};

/// x^n mod P, bit-reflected and shifted up by one, as the carry-less multiplier wants it.
consteval long long x_to_the(unsigned n) {
    std::uint32_t remainder = 1U << 31;
    for (; n != 0; --n) { remainder = remainder >> 1 ^ ((remainder & 1) != 0 ? 0xedb88320 : 0); }
    return static_cast<long long>(remainder) << 1;
}

/// What each word of a block weighs in the CRC, when so many blocks follow it.
struct Weights {
    __m256i of_words;
};

consteval std::array<Weights, 7> weigh_blocks() {
    std::array<Weights, 7> table{};
    for (unsigned blocks = 0; blocks < table.size(); ++blocks) {
        const unsigned last = 8 * block * blocks + 32;
        table[blocks] = {__m256i{x_to_the(last + 192), x_to_the(last + 128), x_to_the(last + 64), x_to_the(last)}};
    }
    return table;
}

constexpr std::array weights = weigh_blocks();

/// Four chains, so that the multiplier never waits for itself.
constexpr std::ptrdiff_t stride = 4 * block;
constexpr Weights by_one_stride{__m256i{x_to_the(8 * stride + 32), x_to_the(8 * stride - 32), x_to_the(8 * stride + 32),
                                        x_to_the(8 * stride - 32)}};

#define RPDK_WIDE [[gnu::target("avx2,pclmul,vpclmulqdq")]]

/// Not loadu, which GCC splits in two for the sake of processors that never come here.
RPDK_WIDE inline __m256i load_block(const void* from) { return _mm256_lddqu_si256(static_cast<const __m256i*>(from)); }

RPDK_WIDE inline __m256i times(__m256i words, const Weights& by) {
    return _mm256_clmulepi64_epi128(words, by.of_words, 0x00) ^ _mm256_clmulepi64_epi128(words, by.of_words, 0x11);
}

/// From a sum of weighted words, of 96 bits, to the CRC by Barrett's reduction.
RPDK_WIDE inline std::uint32_t finish(__m256i halves) {
    constexpr __m128i barrett{static_cast<long long>(0xb4e5b025f7011641), 0x1db710641};  // x^95 / P, and P.
    const __m128i sum = _mm256_castsi256_si128(halves) ^ _mm256_extracti128_si256(halves, 1);
    const __m128i quotient = _mm_clmulepi64_si128(sum, barrett, 0x00);
    return ~static_cast<std::uint32_t>(_mm_extract_epi32(_mm_clmulepi64_si128(quotient, barrett, 0x10) ^ sum, 2));
}

RPDK_WIDE inline std::uint32_t wide_icrc(Framing framing, Bytes packet, const std::byte* upcoming) {
    const Head& head = heads[static_cast<unsigned>(framing)];
    const std::size_t lead = -packet.size() % block;
    const std::byte* at = packet.data() - lead;
    const std::uint8_t* const keep = head.keep.data() + block - lead;
    const std::uint8_t* const flip = head.flip.data() + block - lead;

    const __m256i first =
        _mm256_maskload_epi32(reinterpret_cast<const int*>(at), load_block(&present_words[8 - lead / 4]));
    __m256i a = (first & load_block(keep)) ^ load_block(flip);
    __m256i b = (load_block(at + block) & load_block(keep + block)) ^ load_block(flip + block);
    if (packet.size() <= 2 * block) { return finish(times(a, weights[1]) ^ times(b, weights[0])); }
    __m256i c = (load_block(at + 2 * block) & load_block(keep + 2 * block)) ^ load_block(flip + 2 * block);
    if (packet.size() <= 3 * block) {
        return finish(times(a, weights[2]) ^ times(b, weights[1]) ^ times(c, weights[0]));
    }
    __m256i d = load_block(at + 3 * block);
    const std::byte* const end = packet.data() + packet.size();
    auto hint = reinterpret_cast<std::uintptr_t>(upcoming);
    for (at += stride; end - at >= stride; at += stride, hint += stride) {
        __builtin_prefetch(reinterpret_cast<const void*>(hint));
        __builtin_prefetch(reinterpret_cast<const void*>(hint + 64));
        a = times(a, by_one_stride) ^ load_block(at);
        b = times(b, by_one_stride) ^ load_block(at + block);
        c = times(c, by_one_stride) ^ load_block(at + 2 * block);
        d = times(d, by_one_stride) ^ load_block(at + 3 * block);
    }
    const Weights* weight = &weights[(end - at) / block];
    __m256i sum = times(a, weight[3]) ^ times(b, weight[2]) ^ times(c, weight[1]) ^ times(d, weight[0]);
    for (; at != end; at += block) { sum ^= times(load_block(at), *--weight); }
    return finish(sum);
}

/// Packets longer than `LeaveFrom` are left to ISA-L.
template <std::size_t LeaveFrom>
RPDK_WIDE [[gnu::flatten]] void wide_icrcs(const IcrcBatch& batch, std::uint32_t* __restrict crcs) noexcept {
    if (batch.length > LeaveFrom) { return portable_icrc(batch, crcs); }
    for (const std::byte* const packet : batch.packets) {
        *crcs++ = wide_icrc(batch.framing, {packet, batch.length}, batch.upcoming);
    }
}

}  // namespace

[[gnu::noinline]] void portable_icrc(const IcrcBatch& batch, std::uint32_t* crcs) noexcept {
    const VariantFields& fields = variant_fields[static_cast<unsigned>(batch.framing)];
    for (const std::byte* const packet : batch.packets) {
        const auto* const bytes = reinterpret_cast<const unsigned char*>(packet);
        auto head = fields.ones;
        for (std::size_t i = 0; i < fields.size; ++i) { head[i] |= bytes[i]; }
        const std::uint32_t crc = crc32_gzip_refl(~state_after_lrh, head.data(), fields.size);
        *crcs++ = crc32_gzip_refl(crc, bytes + fields.size, batch.length - fields.size);
    }
}

IcrcFunction* best_icrc() noexcept {
    if (!__builtin_cpu_supports("vpclmulqdq") || !__builtin_cpu_supports("avx2")) { return portable_icrc; }
    return __builtin_cpu_supports("avx512vbmi2") ? wide_icrcs<1024> : wide_icrcs<65536>;
}

}  // namespace rpdk::ib
