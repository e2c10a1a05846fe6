#pragma once

#include <sched.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <rpdk/error.hpp>

namespace rpdk::verbs {

/// What RPDK_EAL_ARGS asks for.
struct StartUp {
    /// Starts an EAL only if a device needs one, and leaves the calling thread, and getopt(), as they were.
    /// `forked_from_eal` says that one was running when this process was forked.
    static Result<StartUp> from_environment(bool forked_from_eal);

    std::vector<std::string> devices;
    std::optional<cpu_set_t> cpus;    ///< For our threads.
    std::shared_ptr<const void> eal;  ///< Or null.
};

}  // namespace rpdk::verbs
