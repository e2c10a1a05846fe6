#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include <rpdk/error.hpp>
#include <rpdk/owner.hpp>

namespace rpdk {

namespace driver {
class MadAgent;
}  // namespace driver

inline constexpr std::size_t mad_bytes = 256;

/// A management datagram, header included, with the path to the port that it came from or goes to.
struct Mad {
    ibv_ah_attr path{};
    std::array<std::byte, mad_bytes> bytes{};
};

/// Sends and receives the datagrams of one management class on a port's QP1, while worker 0 is polled. It may be used
/// from any thread. Delivery is unreliable, and at most 256 datagrams wait to be received.
class MadAgent : public internal::Owner<driver::MadAgent> {
public:
    /// The header must carry base version 1 and the agent's class.
    Result<> send(const Mad& mad);
    std::optional<Mad> receive();
};

}  // namespace rpdk
