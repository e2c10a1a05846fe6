#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include <rpdk/error.hpp>

namespace rpdk {

/// An IPv4 or IPv6 address, kept as the GID that RoCE makes of it: IPv4 is ::ffff:a.b.c.d.
struct IpAddress {
    std::array<std::uint8_t, 16> bytes{};

    static Result<IpAddress> parse(std::string_view text);
    static constexpr IpAddress v4(std::array<std::uint8_t, 4> octets) noexcept {
        return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, octets[0], octets[1], octets[2], octets[3]}};
    }
    static IpAddress from_gid(const ibv_gid& gid) noexcept { return std::bit_cast<IpAddress>(gid); }

    [[nodiscard]] ibv_gid gid() const noexcept { return std::bit_cast<ibv_gid>(bytes); }
    [[nodiscard]] std::string str() const;
    [[nodiscard]] constexpr std::array<std::uint8_t, 4> v4_octets() const noexcept {
        return {bytes[12], bytes[13], bytes[14], bytes[15]};
    }

    [[nodiscard]] bool is_v4() const noexcept { return *this == v4(v4_octets()); }
    [[nodiscard]] bool is_unspecified() const noexcept { return *this == IpAddress{} || *this == v4({}); }
    [[nodiscard]] bool is_multicast() const noexcept { return is_v4() ? bytes[12] >> 4 == 0xe : bytes[0] == 0xff; }
    [[nodiscard]] bool is_link_local() const noexcept { return bytes[0] == 0xfe && bytes[1] >> 6 == 2; }

    friend bool operator==(const IpAddress& a, const IpAddress& b) noexcept {
        return __builtin_memcmp(&a, &b, sizeof a) == 0;
    }
    friend bool operator<(const IpAddress& a, const IpAddress& b) noexcept {
        return __builtin_memcmp(&a, &b, sizeof a) < 0;
    }
};

/// One end of a connection. The port is a number like TCP's, not a port of the device.
struct Endpoint {
    IpAddress address{};
    std::uint16_t port = 0;

    [[nodiscard]] std::string str() const;
    friend bool operator==(const Endpoint&, const Endpoint&) = default;
};

}  // namespace rpdk
