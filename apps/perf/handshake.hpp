#pragma once

#include <optional>

#include <rpdk/device.hpp>

#include "options.hpp"
#include "session.hpp"

// Once its control connection stands a session comes back, even if it has failed since, so that it can be closed.

namespace rpdk::perf {

Result<Session> connect_to_server(const Device& device, const Options& options);

/// Nothing comes back if Ctrl-C comes before a client.
Result<std::optional<Session>> wait_for_client(const Device& device, Listener listener, const Options& options);

}  // namespace rpdk::perf
