#include "verbs/local_paths.hpp"

#include "base/bytes.hpp"
#include "rdmadev/paths.hpp"

namespace rpdk::verbs {
namespace {

constexpr std::size_t lid_offset = 14;

std::optional<ibv_gid> first_gid_if_ipv4(const Device& device, std::uint8_t port) {
    const Result<ibv_gid_entry> first = device.query_gid(port, 0);
    return first && IpAddress::from_gid(first->gid).is_v4() ? std::optional{first->gid} : std::nullopt;
}

}  // namespace

std::uint16_t lid_from_address(const Device& device, std::uint8_t port) {
    const std::optional<ibv_gid> gid = first_gid_if_ipv4(device, port);
    return gid ? load<Be16>(&bytes_of(*gid)[lid_offset]) : Be16{0};
}

ibv_ah_attr native_path(const Device& device, ibv_ah_attr path) {
    path.grh.flow_label &= IB_GRH_FLOWLABEL_MASK;  // UCX sets every bit.
    std::optional<ibv_gid> gid = first_gid_if_ipv4(device, path.port_num);
    if (path.is_global != 0 || path.dlid == 0 || !gid) { return path; }
    store(reinterpret_cast<std::byte*>(&gid->raw[lid_offset]), Be16{path.dlid});
    path.is_global = 1;
    path.grh = {.dgid = *gid, .flow_label = 0, .sgid_index = 0, .hop_limit = default_hop_limit, .traffic_class = 0};
    return path;
}

}  // namespace rpdk::verbs
