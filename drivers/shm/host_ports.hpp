#pragma once

#include "common/locator.hpp"
#include "shm/directory.hpp"

namespace rpdk::shm {

/// The host's IP addresses belong to all its shm devices alike, as they do to all its sockets: an endpoint leads to
/// whichever device has claimed it. A GID leads to its own device.
class HostPorts final : public Locator {
public:
    HostPorts(std::shared_ptr<Directory> directory, std::uint16_t lid) : directory_{std::move(directory)}, lid_{lid} {}

    Result<Claim> claim(ServiceSpace space, const Endpoint& local) override;
    Result<Location> locate(ServiceSpace space, const Endpoint& peer) override;

    /// With no port to go by, an address of the host leads to this device.
    Result<ibv_ah_attr> path_to(const IpAddress& destination) const;

private:
    [[nodiscard]] bool another_has(std::string_view topic) const;

    std::shared_ptr<Directory> directory_;
    std::uint16_t lid_;
};

}  // namespace rpdk::shm
