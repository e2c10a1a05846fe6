#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>

#include <rpdk/connection.hpp>

namespace rpdk {

/// How a driver's IP endpoints are claimed and found. On RoCE an address is a GID, and names a port. In shared memory
/// all ports have the host's addresses, and only the whole endpoint tells which is meant. Any thread may call it.
class Locator {
public:
    /// It lasts until this is destroyed. It may be null.
    using Claim = std::shared_ptr<const void>;

    struct Location {
        ibv_ah_attr path{};
        IpAddress source{};  ///< Our own address on that path.
    };

    /// Takes an endpoint, whose address may be unspecified, against all other devices. It fails with EADDRNOTAVAIL or
    /// EADDRINUSE. Conflicts within this device are the caller's to find.
    virtual Result<Claim> claim(ServiceSpace space, const Endpoint& local) = 0;

    /// The path to the device that has claimed `peer`, or to a multicast group. If none has, it is a path on which
    /// a request will be rejected. Ask again for each connection, since the answer changes as processes come and go.
    virtual Result<Location> locate(ServiceSpace space, const Endpoint& peer) = 0;

protected:
    ~Locator() = default;
};

}  // namespace rpdk
