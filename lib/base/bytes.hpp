#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

namespace rpdk {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

/// An integer in network byte order, at any alignment. A layout made of these has no padding.
template <std::unsigned_integral T>
class [[gnu::packed]] BigEndian {
public:
    BigEndian() = default;
    constexpr BigEndian(T value) noexcept : raw_{swap(value)} {}
    constexpr operator T() const noexcept { return swap(raw_); }

private:
    static constexpr T swap(T value) noexcept {
        static_assert(std::endian::native == std::endian::little);
        if constexpr (sizeof(T) == 2) { return __builtin_bswap16(value); }
        if constexpr (sizeof(T) == 4) { return __builtin_bswap32(value); }
        return static_cast<T>(__builtin_bswap64(value));
    }

    T raw_;
};

using Be16 = BigEndian<std::uint16_t>;
using Be32 = BigEndian<std::uint32_t>;
using Be64 = BigEndian<std::uint64_t>;

/// Bits Hi..Lo of a word, numbered as manuals print them.
template <unsigned Hi, unsigned Lo>
struct Bits {
    static_assert(Lo <= Hi && Hi < 32);
    static constexpr std::uint32_t mask = ~std::uint32_t{0} >> (31 - (Hi - Lo));

    [[nodiscard]] constexpr std::uint32_t get(std::uint32_t word) const noexcept { return (word >> Lo) & mask; }
    [[nodiscard]] constexpr std::uint32_t operator()(std::uint32_t value) const noexcept {
        return (value & mask) << Lo;
    }
};

/// Copies a layout out of a packet whose length has been checked.
template <class Layout>
[[nodiscard]] inline Layout load(const std::byte* from) noexcept {
    static_assert(std::is_trivially_copyable_v<Layout>);
    Layout layout;
    std::memcpy(static_cast<void*>(&layout), from, sizeof layout);
    return layout;
}

/// The same without the copy, for the data path: GCC passes a copied struct through the stack, and stalls on it.
/// The bytes must not change meanwhile.
template <class Layout>
[[nodiscard]] inline const Layout& view(const std::byte* at) noexcept {
    static_assert(alignof(Layout) == 1 && std::is_trivially_copyable_v<Layout>);
    return *reinterpret_cast<const Layout*>(at);
}

/// Returns the byte after the layout.
template <class Layout>
inline std::byte* store(std::byte* to, const Layout& layout) noexcept {
    static_assert(std::has_unique_object_representations_v<Layout>);
    std::memcpy(to, &layout, sizeof layout);
    return to + sizeof layout;
}

void copy_in_pieces(std::byte* to, Bytes from) noexcept;

/// memcpy() for payloads: a word or two need no call, and an empty span no address. Returns the end of the copy.
inline std::byte* copy_bytes(std::byte* to, Bytes from) noexcept {
    const std::size_t size = from.size();
    if (size >= 8 && size <= 16) {
        std::memcpy(to, from.data(), 8);
        std::memcpy(to + size - 8, from.data() + size - 8, 8);
    } else if (size != 0) {
        copy_in_pieces(to, from);
    }
    return to + size;
}

template <class Layout>
[[nodiscard]] inline Bytes bytes_of(const Layout& layout) noexcept {
    return std::as_bytes(std::span{&layout, 1});
}

}  // namespace rpdk
