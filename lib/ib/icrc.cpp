#include "ib/icrc.hpp"

#include <immintrin.h>
#include <isa-l/crc.h>

#include <array>

// ISA-L has two gaps that matter here: a small packet costs it two calls and a copy, and below AVX-512 it multiplies
// 128 bits at a time. So there is also a kernel of our own, by the method of Gopal et al., "Fast CRC Computation for
// Generic Polynomials Using PCLMULQDQ Instruction" (Intel, 2009).

namespace rpdk::ib {
namespace {

constexpr std::size_t block = 16;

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

/// Leading zeros leave a CRC of zero alone, so a packet is widened at its front to whole blocks. `(byte & keep) ^ flip`
/// then does three things at once: it clears what was added, sets the variant fields, and brings in the initial state.
struct HeadMask {
    static constexpr std::size_t blocks = 5;
    std::array<std::uint8_t, (blocks + 1) * block> keep{};
    std::array<std::uint8_t, (blocks + 1) * block> flip{};
};

consteval HeadMask head_mask_of(const VariantFields& fields) {
    HeadMask mask;
    for (std::size_t i = 0; i < HeadMask::blocks * block; ++i) {
        const std::uint8_t ones = i < fields.size ? fields.ones[i] : 0;
        mask.keep[block + i] = static_cast<std::uint8_t>(~ones);
        mask.flip[block + i] = static_cast<std::uint8_t>(ones ^ (i < 4 ? state_after_lrh >> (8 * i) : 0));
    }
    return mask;
}

constexpr std::array head_masks{head_mask_of(variant_fields[0]), head_mask_of(variant_fields[1]),
                                head_mask_of(variant_fields[2])};

/// x^n mod P, bit-reflected and shifted up by one, as the carry-less multiplier wants it.
consteval long long x_to_the(unsigned n) {
    std::uint32_t remainder = 1U << 31;
    for (; n != 0; --n) { remainder = remainder >> 1 ^ ((remainder & 1) != 0 ? 0xedb88320 : 0); }
    return static_cast<long long>(remainder) << 1;
}

/// The pair that carries a block `Bytes` further along the message.
template <unsigned Distance>
constexpr __m128i carry{x_to_the(8 * Distance + 32), x_to_the(8 * Distance - 32)};

#define RPDK_WIDE [[gnu::target("avx2,pclmul,vpclmulqdq")]]

RPDK_WIDE inline __m128i load_block(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
RPDK_WIDE inline __m256i load_pair(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

template <unsigned Distance>
RPDK_WIDE inline __m128i fold(__m128i sum, __m128i next) {
    return _mm_clmulepi64_si128(sum, carry<Distance>, 0x00) ^ _mm_clmulepi64_si128(sum, carry<Distance>, 0x11) ^ next;
}

template <unsigned Distance>
RPDK_WIDE inline __m256i fold(__m256i sum, __m256i next) {
    const __m256i both = _mm256_broadcastsi128_si256(carry<Distance>);
    return _mm256_clmulepi64_epi128(sum, both, 0x00) ^ _mm256_clmulepi64_epi128(sum, both, 0x11) ^ next;
}

/// From 128 bits to 96, to 64, and by Barrett's reduction to the CRC.
RPDK_WIDE inline std::uint32_t finish(__m128i sum) {
    constexpr __m128i low_word{0xffffffff, 0};
    constexpr __m128i narrow{x_to_the(96), x_to_the(64)};
    constexpr __m128i barrett{0x1f7011641, 0x1db710641};  // x^64 / P, and P.
    sum = _mm_clmulepi64_si128(sum, narrow, 0x00) ^ _mm_srli_si128(sum, 8);
    sum = _mm_clmulepi64_si128(sum & low_word, narrow, 0x10) ^ _mm_srli_si128(sum, 4);
    const __m128i quotient = _mm_clmulepi64_si128(sum & low_word, barrett, 0x00) & low_word;
    return ~static_cast<std::uint32_t>(_mm_extract_epi32(_mm_clmulepi64_si128(quotient, barrett, 0x10) ^ sum, 1));
}

constexpr std::ptrdiff_t stride = 128;

/// Folds in as many whole strides as there are, one at least, in four chains so that the multiplier never waits.
RPDK_WIDE inline __m128i fold_strides(__m128i sum, const std::byte*& at, const std::byte* end) {
    __m256i a = _mm256_zextsi128_si256(fold<block>(sum, __m128i{})) ^ load_pair(at);
    __m256i b = load_pair(at + 32);
    __m256i c = load_pair(at + 64);
    __m256i d = load_pair(at + 96);
    for (at += stride; end - at >= stride; at += stride) {
        a = fold<stride>(a, load_pair(at));
        b = fold<stride>(b, load_pair(at + 32));
        c = fold<stride>(c, load_pair(at + 64));
        d = fold<stride>(d, load_pair(at + 96));
    }
    const __m256i all = fold<96>(a, fold<64>(b, fold<32>(c, d)));
    return fold<block>(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
}

/// Packets longer than `LeaveFrom` have their bodies left to ISA-L.
template <std::size_t LeaveFrom>
RPDK_WIDE std::uint32_t folded_icrc(Framing framing, Bytes packet) noexcept {
    const HeadMask& mask = head_masks[static_cast<unsigned>(framing)];
    const std::size_t lead = -packet.size() % block;
    const std::byte* at = packet.data() - lead;
    const std::byte* const end = packet.data() + packet.size();

    std::size_t offset = block - lead;
    __m128i sum = (load_block(at) & load_block(&mask.keep[offset])) ^ load_block(&mask.flip[offset]);
    for (at += block; at != end && (offset += block) <= HeadMask::blocks * block; at += block) {
        sum = fold<block>(sum, (load_block(at) & load_block(&mask.keep[offset])) ^ load_block(&mask.flip[offset]));
    }
    if (packet.size() > LeaveFrom) {
        return crc32_gzip_refl(finish(sum), reinterpret_cast<const unsigned char*>(at), end - at);
    }
    if (end - at >= stride) { sum = fold_strides(sum, at, end); }
    for (; at != end; at += block) { sum = fold<block>(sum, load_block(at)); }
    return finish(sum);
}

}  // namespace

std::uint32_t portable_icrc(Framing framing, Bytes packet) noexcept {
    const VariantFields& fields = variant_fields[static_cast<unsigned>(framing)];
    const auto* const bytes = reinterpret_cast<const unsigned char*>(packet.data());
    auto head = fields.ones;
    for (std::size_t i = 0; i < fields.size; ++i) { head[i] |= bytes[i]; }
    const std::uint32_t crc = crc32_gzip_refl(~state_after_lrh, head.data(), fields.size);
    return crc32_gzip_refl(crc, bytes + fields.size, packet.size() - fields.size);
}

IcrcFunction* best_icrc() noexcept {
    if (!__builtin_cpu_supports("vpclmulqdq") || !__builtin_cpu_supports("avx2")) { return portable_icrc; }
    return __builtin_cpu_supports("avx512vbmi2") ? folded_icrc<1024> : folded_icrc<SIZE_MAX>;
}

}  // namespace rpdk::ib
