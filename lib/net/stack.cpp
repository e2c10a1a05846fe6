#include "net/stack.hpp"

#include <algorithm>

#include "base/log.hpp"

namespace rpdk::net {
namespace {

/// RFC 826, for IPv4 on Ethernet.
struct Arp {
    static constexpr std::uint16_t request = 1;
    static constexpr std::uint16_t reply = 2;

    std::array<std::uint8_t, 6> kinds{0, 1, 8, 0, 6, 4};
    Be16 operation{};
    MacAddress sender_mac{};
    Ipv4Octets sender{};
    MacAddress target_mac{};
    Ipv4Octets target{};
};

/// RFC 792 and RFC 4443.
struct Icmp {
    static constexpr std::uint8_t echo_reply_v4 = 0;
    static constexpr std::uint8_t echo_request_v4 = 8;
    static constexpr std::uint8_t echo_request_v6 = 128;
    static constexpr std::uint8_t echo_reply_v6 = 129;
    static constexpr std::uint8_t solicitation = 135;
    static constexpr std::uint8_t advertisement = 136;

    std::uint8_t type = 0;
    std::uint8_t code = 0;
    Be16 checksum{};
    Be32 word{};
};

/// A neighbour solicitation or advertisement (RFC 4861, 4.3 and 4.4). Options follow.
struct Discovery {
    static constexpr std::uint32_t solicited = 1U << 30;
    static constexpr std::uint32_t override_cache = 1U << 29;
    static constexpr std::uint8_t hop_limit = 255;  ///< Which proves that no router has forwarded it.

    Icmp icmp;
    IpAddress target;
};

struct LinkAddressOption {
    static constexpr std::uint8_t of_source = 1;
    static constexpr std::uint8_t of_target = 2;

    std::uint8_t type = 0;
    std::uint8_t length = 1;  ///< In units of 8 bytes.
    MacAddress mac{};
};

struct DiscoveryWithAddress {
    Discovery discovery;
    LinkAddressOption option;
};

constexpr IpAddress all_nodes{{0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};

/// RFC 4291, 2.7.1.
IpAddress solicited_node(const IpAddress& address) {
    return {{0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, address.bytes[13], address.bytes[14], address.bytes[15]}};
}

/// ICMPv6 covers a pseudo-header as well (RFC 8200, 8.1).
std::uint16_t icmp_checksum(bool v4, const IpAddress& source, const IpAddress& destination, Bytes message) {
    Checksum sum;
    if (!v4) {
        sum.add(bytes_of(source)).add(bytes_of(destination));
        sum.add(static_cast<std::uint32_t>(message.size())).add(protocol_icmpv6);
    }
    return sum.add(message).value();
}

/// The address in the option of that type, else `fallback`; nothing if the options are malformed.
std::optional<MacAddress> find_link_address(Bytes options, std::uint8_t type, MacAddress fallback) {
    while (options.size() >= sizeof(LinkAddressOption)) {
        const auto option = load<LinkAddressOption>(options.data());
        if (option.length == 0 || option.length * 8U > options.size()) { return std::nullopt; }
        if (option.type == type) { fallback = option.mac; }
        options = options.subspan(option.length * 8U);
    }
    return options.empty() && !fallback.is_multicast() ? std::optional{fallback} : std::nullopt;
}

}  // namespace

Stack::Drop Stack::receive(const Frame& frame, Time now) {
    if (frame.source().is_multicast()) { return Counter::rx_drop_malformed; }
    switch (frame.type) {
        case ether_type_arp: return receive_arp(frame, now);
        case ether_type_ipv4: return receive_icmp(frame, Datagram::parse_v4(frame.payload), now);
        case ether_type_ipv6: return receive_icmp(frame, Datagram::parse_v6(frame.payload), now);
        default: return Counter::rx_drop_not_ours;
    }
}

Stack::Drop Stack::receive_arp(const Frame& frame, Time now) {
    if (frame.payload.size() < sizeof(Arp)) { return Counter::rx_drop_malformed; }
    const auto arp = load<Arp>(frame.payload.data());
    if (arp.kinds != Arp{}.kinds || arp.sender_mac.is_multicast()) { return Counter::rx_drop_malformed; }

    const IpAddress sender = IpAddress::v4(arp.sender);
    const IpAddress target = IpAddress::v4(arp.target);
    const bool for_us = interface_.owns(target);
    if (!sender.is_unspecified()) { learn(sender, arp.sender_mac, for_us, now); }
    if (!for_us) { return Counter::rx_drop_not_ours; }
    if (arp.operation == Arp::request) { send_arp(Arp::reply, target, sender, arp.sender_mac); }
    return std::nullopt;
}

Stack::Drop Stack::receive_icmp(const Frame& frame, const std::optional<Datagram>& datagram, Time now) {
    if (!datagram) { return Counter::rx_drop_malformed; }
    const bool v4 = datagram->header.is_v4();
    const IpAddress source = datagram->header.source();
    const IpAddress destination = datagram->header.destination();
    if (datagram->header.protocol() != (v4 ? protocol_icmp : protocol_icmpv6)) { return Counter::rx_drop_not_ours; }
    if (datagram->payload.size() < sizeof(Icmp) || source.is_multicast() || source.is_v4() != v4 ||
        destination.is_v4() != v4 || icmp_checksum(v4, source, destination, datagram->payload) != 0) {
        return Counter::rx_drop_malformed;
    }

    const std::uint8_t type = load<Icmp>(datagram->payload.data()).type;
    if (!v4 && (type == Icmp::solicitation || type == Icmp::advertisement)) {
        return receive_discovery(frame, *datagram, now);
    }
    if (type != (v4 ? Icmp::echo_request_v4 : Icmp::echo_request_v6) || !interface_.owns(destination)) {
        return Counter::rx_drop_not_ours;
    }
    std::vector<std::byte> reply(datagram->payload.begin(), datagram->payload.end());
    reply.front() = std::byte{v4 ? Icmp::echo_reply_v4 : Icmp::echo_reply_v6};
    send_icmp({.source = destination, .destination = source}, frame.source(), reply);
    return std::nullopt;
}

Stack::Drop Stack::receive_discovery(const Frame& frame, const Datagram& datagram, Time now) {
    if (datagram.payload.size() < sizeof(Discovery) || datagram.header.hop_limit() != Discovery::hop_limit) {
        return Counter::rx_drop_malformed;
    }
    const auto message = load<Discovery>(datagram.payload.data());
    const bool asks = message.icmp.type == Icmp::solicitation;
    const std::optional<MacAddress> mac =
        find_link_address(datagram.payload.subspan(sizeof message),
                          asks ? LinkAddressOption::of_source : LinkAddressOption::of_target, frame.source());
    if (!mac || message.icmp.code != 0 || message.target.is_v4()) { return Counter::rx_drop_malformed; }

    const IpAddress source = datagram.header.source();
    if (!asks) {
        learn(message.target, *mac, false, now);
    } else if (!interface_.owns(message.target)) {
        return Counter::rx_drop_not_ours;
    } else if (source.is_unspecified()) {
        // The sender is checking that the address is free (RFC 4862, 5.4).
        advertise(message.target, all_nodes, multicast_mac(all_nodes));
    } else {
        learn(source, *mac, true, now);
        advertise(message.target, source, *mac);
    }
    return std::nullopt;
}

void Stack::learn(const IpAddress& address, const MacAddress& mac, bool wanted, Time now) {
    if (!interface_.owns(address)) { return neighbours_.learn(address, mac, wanted, now); }
    if (mac != interface_.mac() && !std::exchange(conflict_reported_, true)) {
        log_notice("another host on the link has our address " + address.str() + "; give each its own ip=");
    }
}

Time Stack::poll(Time now) {
    return neighbours_.poll(now, [this](const IpAddress& target) { solicit(target); });
}

void Stack::announce(Time now) {
    for (const Subnet& subnet : interface_.subnets()) {
        if (subnet.address.is_v4()) {
            send_arp(Arp::request, subnet.address, subnet.address, broadcast_mac);
        } else {
            advertise(subnet.address, all_nodes, multicast_mac(all_nodes));
        }
    }
    neighbours_.refresh(now);
}

void Stack::solicit(const IpAddress& target) {
    const Result<Route> route = interface_.route_to(target);
    if (!route) { return; }
    if (target.is_v4()) { return send_arp(Arp::request, route->source, target, broadcast_mac); }
    const DiscoveryWithAddress message{{{.type = Icmp::solicitation}, target},
                                       {.type = LinkAddressOption::of_source, .mac = interface_.mac()}};
    const IpAddress group = solicited_node(target);
    send_icmp({.source = route->source, .destination = group, .hop_limit = Discovery::hop_limit}, multicast_mac(group),
              bytes_of(message));
}

void Stack::send_arp(std::uint16_t operation, const IpAddress& ours, const IpAddress& target, const MacAddress& to) {
    const Arp arp{.operation = operation,
                  .sender_mac = interface_.mac(),
                  .sender = ours.v4_octets(),
                  .target_mac = operation == Arp::reply ? to : MacAddress{},
                  .target = target.v4_octets()};
    send_frame(store(start_frame(to, ether_type_arp, sizeof arp), arp));
}

void Stack::advertise(const IpAddress& ours, const IpAddress& destination, const MacAddress& to) {
    const std::uint32_t flags = Discovery::override_cache | (destination.is_multicast() ? 0 : Discovery::solicited);
    const DiscoveryWithAddress message{{{.type = Icmp::advertisement, .word = flags}, ours},
                                       {.type = LinkAddressOption::of_target, .mac = interface_.mac()}};
    send_icmp({.source = ours, .destination = destination, .hop_limit = Discovery::hop_limit}, to, bytes_of(message));
}

void Stack::send_icmp(IpFields ip, const MacAddress& to, Bytes message) {
    const bool v4 = ip.source.is_v4();
    ip.protocol = v4 ? protocol_icmp : protocol_icmpv6;
    std::byte* const header =
        start_frame(to, v4 ? ether_type_ipv4 : ether_type_ipv6, sizeof(Ipv6Header) + message.size());
    std::byte* const body = v4 ? ip.write_v4(header, message.size()) : ip.write_v6(header, message.size());
    const std::byte* const end = copy_bytes(body, message);
    store(body + offsetof(Icmp, checksum), Be16{0});
    store(body + offsetof(Icmp, checksum), Be16{icmp_checksum(v4, ip.source, ip.destination, {body, end})});
    send_frame(end);
}

std::byte* Stack::start_frame(const MacAddress& to, std::uint16_t type, std::size_t payload_bytes) {
    frame_.assign(std::max(min_frame, max_link_header + payload_bytes), std::byte{0});
    return LinkFields{.destination = to, .source = interface_.mac(), .vlan = interface_.vlan(), .type = type}.write(
        frame_.data());
}

void Stack::send_frame(const std::byte* end) {
    send_({frame_.data(), std::max<std::size_t>(min_frame, end - frame_.data())});
}

}  // namespace rpdk::net
