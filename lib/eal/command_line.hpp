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

    /// Rewrites the EAL's part to run on ordinary pages. False if the user has chosen the memory, which then stands.
    bool avoid_hugepages();
};

}  // namespace rpdk
