#pragma once

#include <cstdint>
#include <string>

#include <rpdk/error.hpp>

struct rte_eth_dev_info;

// Where DPDK's virtual ports do not behave as the ethdev API says.

namespace rpdk::roce {

[[nodiscard]] bool is_virtual(const rte_eth_dev_info& info);

/// Refuses an MTU that the port would accept, and then cut or drop frames of.
Result<> check_virtual_mtu(const rte_eth_dev_info& info, std::uint32_t mtu);

/// What to try if the port does not start.
[[nodiscard]] std::string start_remedy(std::uint16_t port);

/// When one end of a memif stops, the other's rings are unmapped under its poller, which may crash. So an end that has
/// stopped polling waits here before it stops the port: the client briefly, and the server until the client has gone.
void let_peer_stop_polling(std::uint16_t port);

}  // namespace rpdk::roce
