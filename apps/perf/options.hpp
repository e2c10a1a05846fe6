#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <rpdk/address.hpp>
#include <rpdk/clock.hpp>
#include <rpdk/error.hpp>

#include "plan.hpp"

namespace rpdk::perf {

struct Options {
    bool server = false;
    Endpoint endpoint{.port = 18515};  ///< Where the server listens.
    std::string device{};
    bool json = false;
    bool share_cpu = false;
    bool heap = false;

    // The client's alone.
    Plan plan{};
    std::vector<std::uint32_t> sizes{};
    Duration duration{};
};

/// Reads what follows "--", or everything if there is none. Nothing comes back if it printed help or the version.
Result<std::optional<Options>> parse_options(std::span<const std::string> command_line);

}  // namespace rpdk::perf
