// The conformance suite: what every driver owes a program, seen through the public API alone. Expectations come from
// the InfiniBand specification and the verbs manual pages. To add a driver, list a configuration in meson.build and
// its capabilities in capability_test.cpp.

#include <fmt/core.h>
#include <sched.h>
#include <unistd.h>

#include <rpdk/eal.hpp>

#include "fixture.hpp"

namespace rpdk::conformance {
namespace {

const Rig* current_rig = nullptr;

Result<Rig> assemble_rig(const Eal& eal) {
    const auto words = eal.program_arguments().subspan(1);
    if (words.size() != 5) {
        return fail(std::errc::invalid_argument, "the two ends are not named",
                    "give [GTEST_FLAGS] EAL_ARGS -- NEAR_DEVICE NEAR_IP FAR_DEVICE FAR_IP VACANT_IP");
    }
    Rig assembled;
    assembled.near.device = RPDK_TRY(eal.device(words[0]));
    assembled.near.address = RPDK_TRY(IpAddress::parse(words[1]));
    assembled.far.device = RPDK_TRY(eal.device(words[2]));
    assembled.far.address = RPDK_TRY(IpAddress::parse(words[3]));
    assembled.vacant = RPDK_TRY(IpAddress::parse(words[4]));
    return assembled;
}

/// "{pid}" in an argument stands for the process id, which keeps apart the sockets of runs that overlap.
Result<Eal> start_eal(std::span<char*> arguments) {
    std::vector<std::string> command_line;
    for (const char* argument : arguments) {
        command_line.push_back(fmt::format(fmt::runtime(argument), fmt::arg("pid", getpid())));
    }

    // The EAL pins this thread, and the threads of the tests would all inherit its one core.
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    auto eal = Eal::start(command_line);
    sched_setaffinity(0, sizeof cores, &cores);
    return eal;
}

Result<int> run(std::span<char*> arguments) {
    const Eal eal = RPDK_TRY(start_eal(arguments));
    const Rig assembled = RPDK_TRY(assemble_rig(eal));
    current_rig = &assembled;
    const int status = RUN_ALL_TESTS();
    current_rig = nullptr;
    return status;
}

}  // namespace

const Rig& rig() { return *current_rig; }

}  // namespace rpdk::conformance

int main(int argc, char** argv) {
    testing::InitGoogleTest(&argc, argv);
    if (GTEST_FLAG_GET(list_tests)) { return RUN_ALL_TESTS(); }
    const auto status = rpdk::conformance::run({argv, argv + argc});
    if (!status) { fmt::print(stderr, "{}\n", status.error().message()); }
    return status.value_or(2);
}
