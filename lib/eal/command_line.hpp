#pragma once

#include <span>
#include <string>
#include <vector>

#include <rpdk/error.hpp>

namespace rpdk {

/// A command line, sorted by who reads each part.
struct CommandLine {
    std::vector<std::string> eal;      ///< Starts with the program's name.
    std::vector<std::string> devices;  ///< Ours: DPDK would refuse them.
    std::vector<std::string> program;  ///< Starts with the program's name.

    static Result<CommandLine> split(std::span<const std::string> words);

    /// Whether an EAL argument starts so.
    [[nodiscard]] bool gives(std::string_view option) const;

    /// Sets the EAL up for ordinary pages if the user asks for them, or asks for nothing and has no hugepages.
    /// Returns whether it has.
    bool choose_memory(bool hugepages_are_free);
};

}  // namespace rpdk
