#pragma once

#include <optional>

#include "ib/connection_manager.hpp"

// Between a session and the two messages that carry its terms. The ids are left to the caller.

namespace rpdk::ib::cm {

[[nodiscard]] Request write_request(const Session& session, const ConnectionManager::Port& port, Bytes data) noexcept;
[[nodiscard]] Reply write_reply(const Session& session, const ConnectionManager::Port& port, Bytes data) noexcept;

/// Fills in a new session from a request that came by `path`, or says why it must be rejected.
[[nodiscard]] Reason read_request(const Request& request, const ibv_ah_attr& path, const ConnectionManager::Port& port,
                                  Session& session);
void read_reply(const Reply& reply, Session& session);

}  // namespace rpdk::ib::cm
