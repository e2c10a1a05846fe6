#pragma once

#include "ib/connection_manager.hpp"

// Between a session and the messages that carry its terms. The ids are left to the caller.

namespace rpdk::ib::cm {

[[nodiscard]] Request write_request(const Session& session, const ConnectionManager::Port& port, Bytes data) noexcept;
[[nodiscard]] Reply write_reply(const Session& session, const ConnectionManager::Port& port, Bytes data) noexcept;

/// Fills in a new session from a request that came by `path`, or says why it must be rejected.
[[nodiscard]] Reason read_request(const Request& request, const ibv_ah_attr& path, const ConnectionManager::Port& port,
                                  Session& session);
void read_reply(const Reply& reply, Session& session);

[[nodiscard]] LookupRequest write_lookup(const Session& session, Bytes data) noexcept;
[[nodiscard]] LookupReply write_lookup_reply(const Session& session, LookupStatus status, Bytes data) noexcept;

/// False if it names no port that we could serve.
[[nodiscard]] bool read_lookup(const LookupRequest& request, const ibv_ah_attr& path, Session& session);
void read_lookup_reply(const LookupReply& reply, Session& session);

}  // namespace rpdk::ib::cm
