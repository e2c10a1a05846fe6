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
                   load<net::UdpHeader>(&frame.payload[header_bytes]).destination_port == roce_udp_port;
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

    [[nodiscard]] bool intact(IcrcFunction* icrc) const noexcept {
        const std::byte* const end = transport.data() + transport.size();
        return icrc(framing, {header.bytes().data(), end}) == load<std::uint32_t>(end);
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
                                    : load<net::UdpHeader>(payload.data()).length != payload.size()) {
            return std::nullopt;
        }
        return RoceFrame{framing, datagram->header,
                         payload.subspan(udp_bytes, payload.size() - udp_bytes - icrc_bytes)};
    }
};

/// The headers before the BTH, made once for each path, so that a packet costs a copy and a few lengths.
class RoceHeaders {
public:
    RoceHeaders() = default;

    /// `link` gives all but the type; `ip` all but the protocol.
    RoceHeaders(Framing framing, net::Frame link, net::IpFields ip, std::uint16_t udp_source_port) noexcept;

    [[nodiscard]] Framing framing() const noexcept { return framing_; }

    /// Returns where the BTH goes. It may write a little further, so write the packet afterwards.
    std::byte* write(std::byte* frame, const net::MacAddress& destination) const noexcept {
        store(frame, bytes_);
        store(frame, destination);
        return frame + size_;
    }

    /// Sets the lengths, and returns what the ICRC covers and follows.
    MutableBytes finish(std::byte* frame, std::size_t transport_bytes) const noexcept {
        std::byte* const network = frame + link_bytes_;
        std::byte* const bth = frame + size_;
        const auto sealed = static_cast<std::uint16_t>(transport_bytes + icrc_bytes);
        const auto with_udp = static_cast<std::uint16_t>(sealed + sizeof(net::UdpHeader));
        if (framing_ == Framing::ipv4) {
            const auto total = static_cast<std::uint16_t>(with_udp + sizeof(net::Ipv4Header));
            store(network + offsetof(net::Ipv4Header, total_length), Be16{total});
            store(network + offsetof(net::Ipv4Header, checksum), Be16{Checksum{}.add(ipv4_sum_).add(with_udp).value()});
        } else {
            store(network + offsetof(net::Ipv6Header, payload_length),
                  Be16{framing_ == Framing::grh ? sealed : with_udp});
        }
        if (framing_ != Framing::grh) {
            store(bth - sizeof(net::UdpHeader) + offsetof(net::UdpHeader, length), Be16{with_udp});
        }
        return {network, bth + transport_bytes};
    }

private:
    std::array<std::byte, 80> bytes_{};
    std::uint16_t ipv4_sum_ = 0;  ///< Of a header with no payload.
    std::uint8_t link_bytes_ = 0;
    std::uint8_t size_ = 0;
    Framing framing_{};
};

/// The largest MTU whose packets fit a link's; nothing if none does.
[[nodiscard]] std::optional<ibv_mtu> roce_mtu_within(std::size_t link_mtu) noexcept;

}  // namespace rpdk::ib
