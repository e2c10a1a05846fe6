#pragma once

#include <cstddef>
#include <optional>

#include "base/checksum.hpp"
#include "net/headers.hpp"

namespace rpdk::net {

/// A view of an Ethernet frame whose header is whole.
struct Frame {
    const EthernetHeader* header;
    std::uint16_t tag;  ///< VlanTag::control, or zero if there is none.
    std::uint16_t type;
    Bytes payload;

    [[nodiscard]] static std::optional<Frame> parse(Bytes bytes) noexcept {
        if (bytes.size() < max_link_header) { return std::nullopt; }
        const auto& header = view<EthernetHeader>(bytes.data());
        if (header.type != ether_type_vlan) { return Frame{&header, 0, header.type, bytes.subspan(sizeof header)}; }
        const auto& tag = view<VlanTag>(&bytes[sizeof header]);
        return Frame{&header, tag.control, tag.type, bytes.subspan(max_link_header)};
    }

    [[nodiscard]] const MacAddress& destination() const noexcept { return header->destination; }
    [[nodiscard]] const MacAddress& source() const noexcept { return header->source; }
    [[nodiscard]] std::uint16_t vlan() const noexcept { return static_cast<std::uint16_t>(VlanTag::id.get(tag)); }
    [[nodiscard]] std::uint8_t priority() const noexcept {
        return static_cast<std::uint8_t>(VlanTag::priority.get(tag));
    }
};

/// An Ethernet header to be written.
struct LinkFields {
    MacAddress destination{};
    MacAddress source{};
    std::uint16_t vlan = 0;  ///< Zero for no tag.
    std::uint8_t priority = 0;
    std::uint16_t type = 0;

    /// Returns where the payload goes.
    std::byte* write(std::byte* to) const noexcept {
        if (vlan == 0) { return store(to, EthernetHeader{destination, source, type}); }
        const auto control = static_cast<std::uint16_t>(VlanTag::priority(priority) | VlanTag::id(vlan));
        return store(store(to, EthernetHeader{destination, source, ether_type_vlan}), VlanTag{control, type});
    }
};

/// A view of an IPv4 header, an IPv6 header or a GRH.
class IpHeader {
public:
    IpHeader() = default;
    explicit IpHeader(Bytes bytes) noexcept : bytes_{bytes} {}

    [[nodiscard]] Bytes bytes() const noexcept { return bytes_; }
    [[nodiscard]] bool is_v4() const noexcept { return bytes_.size() == sizeof(Ipv4Header); }

    [[nodiscard]] IpAddress source() const noexcept { return is_v4() ? IpAddress::v4(v4().source) : v6().source; }
    [[nodiscard]] IpAddress destination() const noexcept {
        return is_v4() ? IpAddress::v4(v4().destination) : v6().destination;
    }
    [[nodiscard]] std::uint8_t protocol() const noexcept { return is_v4() ? v4().protocol : v6().protocol; }
    [[nodiscard]] std::uint8_t hop_limit() const noexcept { return is_v4() ? v4().hop_limit : v6().hop_limit; }
    [[nodiscard]] std::uint8_t traffic_class() const noexcept {
        return is_v4() ? v4().traffic_class : static_cast<std::uint8_t>(Ipv6Header::traffic_class.get(v6().first_word));
    }

    /// Whether it goes from `from` to `to`, which are of its own version.
    [[nodiscard]] bool joins(const IpAddress& from, const IpAddress& to) const noexcept {
        if (is_v4()) {
            return holds<4>(offsetof(Ipv4Header, source), from) && holds<4>(offsetof(Ipv4Header, destination), to);
        }
        return holds<16>(offsetof(Ipv6Header, source), from) && holds<16>(offsetof(Ipv6Header, destination), to);
    }

private:
    [[nodiscard]] const Ipv4Header& v4() const noexcept { return view<Ipv4Header>(bytes_.data()); }
    [[nodiscard]] const Ipv6Header& v6() const noexcept { return view<Ipv6Header>(bytes_.data()); }

    template <std::size_t Size>
    [[nodiscard]] bool holds(std::size_t offset, const IpAddress& address) const noexcept {
        return std::memcmp(&bytes_[offset], &address.bytes[16 - Size], Size) == 0;
    }

    Bytes bytes_;
};

/// A whole, unfragmented IP packet without options. The link's padding is not part of the payload.
struct Datagram {
    IpHeader header;
    Bytes payload;

    [[nodiscard]] static std::optional<Datagram> parse_v4(Bytes bytes) noexcept {
        if (bytes.size() < sizeof(Ipv4Header)) { return std::nullopt; }
        const auto& header = view<Ipv4Header>(bytes.data());
        if (header.version_and_length != Ipv4Header::plain || (header.fragment & Ipv4Header::fragment_bits) != 0 ||
            header.total_length < sizeof header || header.total_length > bytes.size() ||
            Checksum{}.add(bytes.first(sizeof header)).value() != 0) {
            return std::nullopt;
        }
        return Datagram{IpHeader{bytes.first(sizeof header)}, bytes.first(header.total_length).subspan(sizeof header)};
    }

    [[nodiscard]] static std::optional<Datagram> parse_v6(Bytes bytes) noexcept {
        if (bytes.size() < sizeof(Ipv6Header)) { return std::nullopt; }
        const auto& header = view<Ipv6Header>(bytes.data());
        if (Ipv6Header::version.get(header.first_word) != 6 || header.payload_length > bytes.size() - sizeof header) {
            return std::nullopt;
        }
        return Datagram{IpHeader{bytes.first(sizeof header)}, bytes.subspan(sizeof header, header.payload_length)};
    }
};

/// An IP header to be written.
struct IpFields {
    IpAddress source{};
    IpAddress destination{};
    std::uint8_t protocol = 0;
    std::uint8_t hop_limit = 64;
    std::uint8_t traffic_class = 0;
    std::uint32_t flow_label = 0;

    /// Each returns where the payload goes. A packet that is never fragmented needs no id (RFC 6864, 4.1).
    std::byte* write_v4(std::byte* to, std::size_t payload_bytes) const noexcept {
        Ipv4Header header{Ipv4Header::plain,
                          traffic_class,
                          static_cast<std::uint16_t>(sizeof(Ipv4Header) + payload_bytes),
                          0,
                          Ipv4Header::dont_fragment,
                          hop_limit,
                          protocol,
                          0,
                          source.v4_octets(),
                          destination.v4_octets()};
        header.checksum = Checksum{}.add(bytes_of(header)).value();
        return store(to, header);
    }

    std::byte* write_v6(std::byte* to, std::size_t payload_bytes) const noexcept {
        const std::uint32_t first_word =
            Ipv6Header::version(6) | Ipv6Header::traffic_class(traffic_class) | Ipv6Header::flow_label(flow_label);
        return store(to, Ipv6Header{first_word, static_cast<std::uint16_t>(payload_bytes), protocol, hop_limit, source,
                                    destination});
    }
};

}  // namespace rpdk::net
