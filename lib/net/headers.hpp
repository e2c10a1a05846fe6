#pragma once

#include <array>
#include <cstdint>

#include <rpdk/address.hpp>

#include "base/bytes.hpp"

namespace rpdk::net {

struct MacAddress {
    std::array<std::uint8_t, 6> bytes{};

    [[nodiscard]] constexpr bool is_multicast() const noexcept { return (bytes[0] & 1) != 0; }

    friend bool operator==(const MacAddress& a, const MacAddress& b) noexcept {
        return __builtin_memcmp(&a, &b, sizeof a) == 0;
    }
};

inline constexpr MacAddress broadcast_mac{{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}};

/// RFC 1112, 6.4, and RFC 2464, 7.
[[nodiscard]] inline MacAddress multicast_mac(const IpAddress& group) noexcept {
    const auto [a, b, c, d] = group.v4_octets();
    if (group.is_v4()) { return {{0x01, 0x00, 0x5e, static_cast<std::uint8_t>(b & 0x7f), c, d}}; }
    return {{0x33, 0x33, a, b, c, d}};
}

inline constexpr std::uint16_t ether_type_ipv4 = 0x0800;
inline constexpr std::uint16_t ether_type_arp = 0x0806;
inline constexpr std::uint16_t ether_type_vlan = 0x8100;
inline constexpr std::uint16_t ether_type_ipv6 = 0x86dd;

inline constexpr std::uint8_t protocol_icmp = 1;
inline constexpr std::uint8_t protocol_udp = 17;
inline constexpr std::uint8_t protocol_icmpv6 = 58;

/// The low two bits of a traffic class (RFC 3168, 5).
inline constexpr std::uint8_t ecn_mask = 3;
inline constexpr std::uint8_t ecn_capable = 2;
inline constexpr std::uint8_t ecn_congested = 3;

struct EthernetHeader {
    MacAddress destination;
    MacAddress source;
    Be16 type;
};

/// What follows a type of ether_type_vlan (IEEE 802.1Q).
struct VlanTag {
    static constexpr Bits<15, 13> priority{};
    static constexpr Bits<11, 0> id{};

    Be16 control;
    Be16 type;
};

inline constexpr std::size_t max_link_header = sizeof(EthernetHeader) + sizeof(VlanTag);
inline constexpr std::size_t min_frame = 60;

using Ipv4Octets = std::array<std::uint8_t, 4>;

/// RFC 791, without options.
struct Ipv4Header {
    static constexpr std::uint8_t plain = 0x45;
    static constexpr std::uint16_t dont_fragment = 0x4000;
    static constexpr std::uint16_t fragment_bits = 0x3fff;

    std::uint8_t version_and_length;
    std::uint8_t traffic_class;
    Be16 total_length;
    Be16 id;
    Be16 fragment;
    std::uint8_t hop_limit;
    std::uint8_t protocol;
    Be16 checksum;
    Ipv4Octets source;
    Ipv4Octets destination;
};

/// RFC 8200. InfiniBand's GRH has the same layout.
struct Ipv6Header {
    static constexpr Bits<31, 28> version{};
    static constexpr Bits<27, 20> traffic_class{};
    static constexpr Bits<19, 0> flow_label{};

    Be32 first_word;
    Be16 payload_length;
    std::uint8_t protocol;
    std::uint8_t hop_limit;
    IpAddress source;
    IpAddress destination;
};

/// RFC 768.
struct UdpHeader {
    Be16 source_port;
    Be16 destination_port;
    Be16 length;
    Be16 checksum;
};

static_assert(sizeof(EthernetHeader) == 14 && sizeof(Ipv4Header) == 20 && sizeof(Ipv6Header) == 40);

}  // namespace rpdk::net
