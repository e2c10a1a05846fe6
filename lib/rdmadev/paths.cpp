#include "rdmadev/paths.hpp"

#include "base/checksum.hpp"
#include "base/failures.hpp"

namespace rpdk {
namespace {

constexpr Bits<27, 20> grh_traffic_class;
constexpr Bits<19, 0> grh_flow_label;

struct Envelope {
    IpAddress source;
    IpAddress destination;
    bool roce_v2 = true;
    std::uint8_t traffic_class = 0;
    std::uint32_t flow_label = 0;
};

/// An adapter leaves the bytes before an IPv4 header undefined, so only its checksum tells it from the end of a GRH.
Envelope read_envelope(std::span<const std::byte, grh_bytes> bytes) {
    using Octets = std::array<std::uint8_t, 4>;
    const auto grh = load<ibv_grh>(bytes.data());
    const std::uint32_t first_word = be32toh(grh.version_tclass_flow);
    const Bytes ipv4 = bytes.last(20);
    if (first_word >> 28 != 6 || (ipv4[0] == std::byte{0x45} && Checksum{}.add(ipv4).value() == 0)) {
        return {.source = IpAddress::v4(load<Octets>(&ipv4[12])),
                .destination = IpAddress::v4(load<Octets>(&ipv4[16])),
                .traffic_class = std::to_integer<std::uint8_t>(ipv4[1])};
    }
    return {.source = IpAddress::from_gid(grh.sgid),
            .destination = IpAddress::from_gid(grh.dgid),
            .roce_v2 = grh.next_hdr != next_header_bth,
            .traffic_class = static_cast<std::uint8_t>(grh_traffic_class.get(first_word)),
            .flow_label = grh_flow_label.get(first_word)};
}

}  // namespace

Result<> check_port(const driver::Device& device, std::uint8_t port) {
    return check_range("the port number", port, 1, device.info.attributes.phys_port_cnt);
}

Result<> check_path(driver::Device& device, const ibv_ah_attr& path) {
    RPDK_TRY(check_port(device, path.port_num));
    RPDK_TRY(check_limit("sl", path.sl, 15));
    if (path.is_global == 0) {
        if (device.query_port(path.port_num).link_layer != IBV_LINK_LAYER_ETHERNET) { return {}; }
        return invalid("a path over Ethernet needs a GID", "set is_global and grh.dgid, or use Device::path_to()");
    }
    RPDK_TRY(check_limit("sgid_index", path.grh.sgid_index, device.gids(path.port_num).size() - 1));
    RPDK_TRY(check_limit("flow_label", path.grh.flow_label, grh_flow_label.mask));
    if (IpAddress::from_gid(path.grh.dgid).is_unspecified()) {
        return invalid("the path has no destination", "set grh.dgid to the peer's GID");
    }
    return {};
}

ibv_ah_attr global_path(const ibv_gid_entry& source, const IpAddress& destination) noexcept {
    ibv_ah_attr path{};
    path.is_global = 1;
    path.port_num = static_cast<std::uint8_t>(source.port_num);
    path.grh.sgid_index = static_cast<std::uint8_t>(source.gid_index);
    path.grh.dgid = destination.gid();
    path.grh.hop_limit = default_hop_limit;
    return path;
}

Result<ibv_ah_attr> reply_path(const driver::Device& device, std::uint8_t port, const ibv_wc& completion,
                               std::span<const std::byte, grh_bytes> grh) {
    ibv_ah_attr path{};
    path.port_num = port;
    if ((completion.wc_flags & IBV_WC_GRH) != 0) {
        const Envelope envelope = read_envelope(grh);
        IpAddress ours = envelope.destination;
        if (ours.is_multicast()) {
            const ibv_ah_attr unicast = RPDK_TRY(device.path_to(envelope.source));
            ours = IpAddress::from_gid(device.gids(unicast.port_num)[unicast.grh.sgid_index].gid);
        }
        const auto gids = device.gids(port);
        const auto source = std::find_if(gids.begin(), gids.end(), [&](const ibv_gid_entry& entry) {
            return IpAddress::from_gid(entry.gid) == ours &&
                   (entry.gid_type == IBV_GID_TYPE_ROCE_V2) == envelope.roce_v2;
        });
        if (source == gids.end()) {
            return invalid(fmt::format("the datagram went to {}, which is no GID of port {}", ours.str(), port),
                           "pass the start of the buffer that the completion names");
        }
        path = global_path(*source, envelope.source);
        path.grh.traffic_class = envelope.traffic_class;
        path.grh.flow_label = envelope.flow_label;
    }
    path.dlid = completion.slid;
    path.sl = completion.sl;
    path.src_path_bits = completion.dlid_path_bits;
    return path;
}

}  // namespace rpdk
