// rpdk-line-probe CPU CPU: prints the nanoseconds that a cache line takes from one CPU to the other. Virtual CPUs move
// between cores that share a cache and cores that do not, and this tells which it is at the moment.

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace {

constexpr long trips_per_sample = 1000;
constexpr long samples = 21;

struct alignas(128) Line {
    std::atomic<long> value{0};

    void await(long wanted) const {
        while (value.load(std::memory_order_acquire) != wanted) {}
    }
    void publish(long next) { value.store(next, std::memory_order_release); }
};

void run_on(int cpu) {
    cpu_set_t set{};
    CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set) != 0) {
        std::perror("rpdk-line-probe: cannot run on that CPU");
        std::_Exit(1);
    }
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 3 || std::atoi(argv[1]) == std::atoi(argv[2])) {
        std::fputs("usage: rpdk-line-probe CPU OTHER_CPU\n", stderr);
        return 2;
    }
    Line out;
    Line back;
    const std::jthread echo{[&] {
        run_on(std::atoi(argv[2]));
        for (long trip = 1; trip <= samples * trips_per_sample; ++trip) {
            out.await(trip);
            back.publish(trip);
        }
    }};
    run_on(std::atoi(argv[1]));

    std::array<double, samples> crossing_ns{};
    long trip = 0;
    for (double& sample : crossing_ns) {
        const auto start = std::chrono::steady_clock::now();
        for (long i = 0; i < trips_per_sample; ++i) {
            out.publish(++trip);
            back.await(trip);
        }
        const std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
        sample = elapsed.count() / trips_per_sample / 2;
    }
    std::sort(crossing_ns.begin(), crossing_ns.end());
    std::printf("%.1f\n", crossing_ns[samples / 2]);
}
