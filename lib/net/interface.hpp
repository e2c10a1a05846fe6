#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "net/frame.hpp"
#include "rdmadev/device_arguments.hpp"

namespace rpdk::net {

struct Subnet {
    IpAddress address;  ///< Our own, within it.
    unsigned prefix_bits = 0;

    /// "192.0.2.1/24"
    static Result<Subnet> parse(std::string_view text);

    [[nodiscard]] bool contains(const IpAddress& other) const noexcept;
};

struct Route {
    IpAddress source;
    IpAddress next_hop;
};

/// A port's addresses and routes, which never change once it is open.
class Interface {
public:
    /// Reads `ip=`, `gateway=` and `vlan=`, and adds the link-local address of `mac`.
    static Result<Interface> configure(const DeviceArguments& arguments, const MacAddress& mac);

    [[nodiscard]] const MacAddress& mac() const noexcept { return mac_; }
    [[nodiscard]] std::uint16_t vlan() const noexcept { return vlan_; }
    [[nodiscard]] std::span<const Subnet> subnets() const noexcept { return subnets_; }

    /// The EUI-64 of its MAC address (RFC 4291, appendix A), in network byte order.
    [[nodiscard]] std::uint64_t guid() const noexcept;

    [[nodiscard]] bool accepts(const Frame& frame) const noexcept {
        return frame.vlan() == vlan_ && (frame.destination() == mac_ || frame.destination().is_multicast());
    }
    [[nodiscard]] bool owns(const IpAddress& address) const noexcept;

    Result<Route> route_to(const IpAddress& destination) const;

    /// Every address as a GID of the preferred RoCE version, and then of the other.
    [[nodiscard]] std::vector<ibv_gid_entry> gid_table(std::uint8_t port, ibv_gid_type preferred) const;

private:
    Result<> add_subnet(std::string_view text);
    Result<> add_gateway(std::string_view text);
    [[nodiscard]] const Subnet* subnet_of(const IpAddress& address) const noexcept;

    MacAddress mac_;
    std::uint16_t vlan_ = 0;
    std::vector<Subnet> subnets_;
    std::vector<IpAddress> gateways_;  ///< At most one for each IP version.
};

}  // namespace rpdk::net
