#pragma once

#include <rpdk/device.hpp>

// Programs written for InfiniBand, such as qperf, exchange only LIDs, and RoCE has none. So a port whose first GID is
// an IPv4 address shows its low 16 bits as a LID, and a LID leads to the address that differs from ours only in those.
namespace rpdk::verbs {

[[nodiscard]] inline bool is_ethernet(const Device& device) {
    return device.query_port().value().link_layer == IBV_LINK_LAYER_ETHERNET;
}

/// Zero if the port's first GID is not IPv4.
[[nodiscard]] std::uint16_t lid_from_address(const Device& device, std::uint8_t port);

/// A program's path, as the device takes it: one that has only such a LID gets a GRH.
[[nodiscard]] ibv_ah_attr native_path(const Device& device, ibv_ah_attr path);

}  // namespace rpdk::verbs
