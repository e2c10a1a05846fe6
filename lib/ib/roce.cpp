#include "ib/roce.hpp"

#include <algorithm>

namespace rpdk::ib {

RoceHeaders::RoceHeaders(Framing framing, net::LinkFields link, net::IpFields ip,
                         std::uint16_t udp_source_port) noexcept
    : framing_{framing} {
    static constexpr std::array ether_types{ether_type_roce, net::ether_type_ipv4, net::ether_type_ipv6};
    link.type = ether_types[static_cast<unsigned>(framing)];
    ip.protocol = framing == Framing::grh ? next_header_bth : net::protocol_udp;

    std::byte* const network = link.write(bytes_.data());
    std::byte* end = framing == Framing::ipv4 ? ip.write_v4(network, 0) : ip.write_v6(network, 0);
    if (framing == Framing::ipv4) { ipv4_sum_ = static_cast<std::uint16_t>(~load<net::Ipv4Header>(network).checksum); }
    // The ICRC covers the packet, so UDP's checksum is zero, over IPv6 too (A17.3.2.4).
    if (framing != Framing::grh) { end = store(end, net::UdpHeader{udp_source_port, roce_udp_port, 0, 0}); }
    size_ = static_cast<std::uint8_t>(end - bytes_.data());
    covered_size_ = static_cast<std::uint8_t>(end - network);
    std::rotate(bytes_.data(), end, bytes_.data() + reach);
}

void RoceHeaders::size_for(std::uint32_t transport_bytes) noexcept {
    sized_for_ = static_cast<std::uint16_t>(transport_bytes);
    std::byte* const network = &bytes_[reach - covered_size_];
    const auto total = static_cast<std::uint16_t>(covered_size_ + transport_bytes + icrc_bytes);
    const auto payload = static_cast<std::uint16_t>(
        total - (framing_ == Framing::ipv4 ? sizeof(net::Ipv4Header) : sizeof(net::Ipv6Header)));
    if (framing_ == Framing::ipv4) {
        store(network + offsetof(net::Ipv4Header, total_length), Be16{total});
        store(network + offsetof(net::Ipv4Header, checksum), Be16{Checksum{}.add(ipv4_sum_ + payload).value()});
    } else {
        store(network + offsetof(net::Ipv6Header, payload_length), Be16{payload});
    }
    if (framing_ != Framing::grh) {
        store(&bytes_[reach - sizeof(net::UdpHeader) + offsetof(net::UdpHeader, length)], Be16{payload});
    }
}

std::optional<ibv_mtu> roce_mtu_within(std::size_t link_mtu) noexcept {
    for (const ibv_mtu mtu : {IBV_MTU_4096, IBV_MTU_2048, IBV_MTU_1024, IBV_MTU_512, IBV_MTU_256}) {
        if (mtu_bytes(mtu) + roce_overhead <= link_mtu) { return mtu; }
    }
    return std::nullopt;
}

}  // namespace rpdk::ib
