#pragma once

#include <sched.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "eal/command_line.hpp"

namespace rpdk::verbs {

/// What RPDK_EAL_ARGS asks for.
class StartUp {
public:
    static Result<StartUp> from_environment();

    [[nodiscard]] const std::vector<std::string>& devices() const noexcept { return line_.devices; }

    /// For our threads. Starting the EAL may set them.
    [[nodiscard]] const std::optional<cpu_set_t>& cpus() const noexcept { return cpus_; }

    /// It leaves the calling thread, and getopt(), as they were. The EAL runs while the result is kept.
    Result<std::shared_ptr<const void>> start_eal();

    /// The main lcore of an EAL that we started, which no thread runs. In the program's own EAL it is LCORE_ID_ANY.
    [[nodiscard]] unsigned lcore() const noexcept { return lcore_; }

private:
    CommandLine line_;
    std::optional<cpu_set_t> cpus_;
    unsigned lcore_ = 0;
};

}  // namespace rpdk::verbs
