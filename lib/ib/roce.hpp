#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <optional>

#include "ib/icrc.hpp"
#include "ib/packet.hpp"
#include "net/frame.hpp"
#include "rdmadev/paths.hpp"

// RoCEv1 (IBTA volume 1, annex A16) and RoCEv2 (annex A17).

namespace rpdk::ib {

inline constexpr std::uint16_t ether_type_roce = 0x8915;
inline constexpr std::uint16_t roce_udp_port = 4791;

/// What a link must carry beside a full payload, in the worst case.
inline constexpr std::size_t roce_overhead =
    sizeof(net::Ipv6Header) + sizeof(net::UdpHeader) + max_payload_header + icrc_bytes;

/// A frame that holds a well-formed RoCE packet, whose ICRC has yet to be checked.
struct RoceFrame {
    Framing framing;
    net::IpHeader header;
    Bytes transport;  ///< From the BTH to the end of the padding.

    /// Whether the frame is meant as RoCE, well-formed or not.
    [[nodiscard]] static bool is_meant(const net::Frame& frame) noexcept {
        const auto to_roce_port = [&](std::size_t header_bytes) {
            return frame.payload.size() >= header_bytes + sizeof(net::UdpHeader) &&
                   net::IpHeader{frame.payload.first(header_bytes)}.protocol() == net::protocol_udp &&
                   view<net::UdpHeader>(&frame.payload[header_bytes]).destination_port == roce_udp_port;
        };
        if (frame.type == net::ether_type_ipv4) { return to_roce_port(sizeof(net::Ipv4Header)); }
        return frame.type == net::ether_type_ipv6 ? to_roce_port(sizeof(net::Ipv6Header))
                                                  : frame.type == ether_type_roce;
    }

    /// For a frame that is_meant().
    [[nodiscard]] static std::optional<RoceFrame> parse(const net::Frame& frame) noexcept {
        if (frame.type == net::ether_type_ipv4) {
            return unwrap(Framing::ipv4, net::Datagram::parse_v4(frame.payload));
        }
        return unwrap(frame.type == ether_type_roce ? Framing::grh : Framing::ipv6,
                      net::Datagram::parse_v6(frame.payload));
    }

    /// What the ICRC covers, and follows.
    [[nodiscard]] Bytes covered() const noexcept {
        return {header.bytes().data(), transport.data() + transport.size()};
    }

    [[nodiscard]] std::uint32_t destination_qp() const noexcept {
        return Bth::qp.get(view<Bth>(transport.data()).destination);
    }

    [[nodiscard]] bool congested() const noexcept {
        return framing != Framing::grh && (header.traffic_class() & net::ecn_mask) == net::ecn_congested;
    }

private:
    static std::optional<RoceFrame> unwrap(Framing framing, const std::optional<net::Datagram>& datagram) noexcept {
        const std::size_t udp_bytes = framing == Framing::grh ? 0 : sizeof(net::UdpHeader);
        if (!datagram || datagram->payload.size() < udp_bytes + sizeof(Bth) + icrc_bytes ||
            datagram->payload.size() % 4 != 0) {
            return std::nullopt;
        }
        const Bytes payload = datagram->payload;
        if (framing == Framing::grh ? datagram->header.protocol() != next_header_bth
                                    : view<net::UdpHeader>(payload.data()).length != payload.size()) {
            return std::nullopt;
        }
        return RoceFrame{framing, datagram->header,
                         payload.subspan(udp_bytes, payload.size() - udp_bytes - icrc_bytes)};
    }
};

/// The headers before the BTH, made once for each path, so that a packet costs one copy.
class RoceHeaders {
public:
    /// write() changes up to this many bytes before the BTH, of which the frame is only the last size().
    static constexpr std::size_t reach = 80;

    RoceHeaders() = default;

    /// `link` gives all but the type; `ip` all but the protocol.
    RoceHeaders(Framing framing, net::LinkFields link, net::IpFields ip, std::uint16_t udp_source_port) noexcept;

    [[nodiscard]] Framing framing() const noexcept { return framing_; }
    [[nodiscard]] std::uint32_t size() const noexcept { return size_; }

    /// From the network header on, which is where the ICRC starts.
    [[nodiscard]] std::uint32_t covered_size() const noexcept { return covered_size_; }

    void address_to(const net::MacAddress& destination) noexcept { store(&bytes_[reach - size_], destination); }

    /// Sets the lengths, for packets of that many bytes from their BTH to the end of their padding.
    void size_for(std::uint32_t transport_bytes) noexcept;
    [[nodiscard]] std::uint32_t sized_for() const noexcept { return sized_for_; }

    void write(std::byte* bth) const noexcept {
        constexpr std::size_t enough_for_ipv4 = 48;
        std::memcpy(bth - enough_for_ipv4, &bytes_[reach - enough_for_ipv4], enough_for_ipv4);
        if (size_ > enough_for_ipv4) { std::memcpy(bth - reach, bytes_.data(), reach - enough_for_ipv4); }
    }

private:
    std::array<std::byte, reach> bytes_{};
    std::uint16_t sized_for_ = 0;
    std::uint16_t ipv4_sum_ = 0;  ///< Of a header with no payload.
    std::uint8_t size_ = 0;
    std::uint8_t covered_size_ = 0;
    Framing framing_{};
};

/// The largest MTU whose packets fit a link's; nothing if none does.
[[nodiscard]] std::optional<ibv_mtu> roce_mtu_within(std::size_t link_mtu) noexcept;

}  // namespace rpdk::ib
