#pragma once

#include <pthread.h>
#include <sched.h>

#include <csignal>
#include <optional>
#include <thread>

#include "base/failures.hpp"

namespace rpdk::verbs {

/// A thread that takes none of the program's signals, and nor do those that it starts. `cpus` must be usable.
template <class Body>
Result<std::thread> start_thread(const char* name, const std::optional<cpu_set_t>& cpus, Body body) {
    sigset_t all;
    sigset_t programs;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &programs);
    Result<std::thread> thread;
    try {
        thread = std::thread{[=] {
            if (cpus) { sched_setaffinity(0, sizeof *cpus, &*cpus); }
            pthread_setname_np(pthread_self(), name);
            body();
        }};
    } catch (const std::system_error& error) { thread = system_failure(error.code().value(), "cannot start a thread"); }
    pthread_sigmask(SIG_SETMASK, &programs, nullptr);
    return thread;
}

}  // namespace rpdk::verbs
