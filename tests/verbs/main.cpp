// libibverbs and librdmacm as a program sees them, through their C headers alone, on the device of RPDK_EAL_ARGS.
// Suites named Shm* and Roce* are for one driver.

#include <unistd.h>

#include "process.hpp"

/// Forks start threads here, and TSan's pause of a second at each exit would be most of the run.
extern "C" const char* __tsan_default_options() { return "die_after_fork=0:atexit_sleep_ms=20"; }

int main(int argc, char** argv) {
    using namespace rpdk::verbs_test;
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    if (argc == 2 && std::string_view{argv[1]}.starts_with("role=")) { return Child::play(argv[1] + 5); }

    testing::InitGoogleMock(&argc, argv);
    if (eal_arguments().empty()) {
        // A fabric of its own keeps apart runs that overlap.
        setenv("RPDK_EAL_ARGS", ("--vdev rdma_shm0,fabric=test" + std::to_string(getpid())).c_str(), 1);
    }
    return RUN_ALL_TESTS();
}
