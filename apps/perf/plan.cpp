#include "plan.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

namespace rpdk::perf {
namespace {

// By default a stream keeps this much in flight: more than a transport's window, yet quick to drain.
constexpr std::uint64_t default_bytes = 4 << 20;
constexpr std::uint64_t default_messages = 512;
constexpr std::uint64_t fewest_messages = 2;

constexpr std::uint64_t page_bytes = 4096;

std::uint64_t physical_memory() { return static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

}  // namespace

Result<> Plan::check(const DeviceInfo& device) const {
    if (test_index >= tests.size() || qps == 0 || qps > max_qps || depth > max_depth || largest == 0 ||
        (is_atomic() && largest != sizeof(std::uint64_t))) {
        return invalid("the client asked for a test that makes no sense", "run the same rpdk-perf at both ends");
    }
    if (is_atomic() && !device.capabilities.has(Capability::atomics)) {
        return fail(std::errc::operation_not_supported, device.name + " has no atomics", "choose another --test");
    }
    if (largest > device.max_message) {
        return invalid(fmt::format("{} carries messages of at most {}", device.name, format_size(device.max_message)),
                       "lower --size");
    }
    if (qps >= static_cast<std::uint32_t>(device.attributes.max_qp)) {
        return invalid(
            fmt::format("{} has {} QPs, and one is needed for control", device.name, device.attributes.max_qp),
            "lower --qps");
    }
    if (send_depth() > static_cast<std::uint32_t>(device.attributes.max_qp_wr)) {
        return invalid(fmt::format("a queue of {} holds at most {} requests", device.name, device.attributes.max_qp_wr),
                       "lower --depth");
    }
    if (memory_bytes() > physical_memory() / 2) {
        return fail(std::errc::not_enough_memory,
                    fmt::format("the test needs {}, over half of the machine's memory", format_size(memory_bytes())),
                    "lower --size or --depth");
    }
    return {};
}

Window Plan::window(std::uint32_t size) const noexcept {
    if (test().latency) { return {}; }
    const std::uint32_t messages =
        depth != 0 ? depth : std::clamp(default_bytes / size, fewest_messages, default_messages);
    const std::uint32_t burst = std::clamp(messages / 4, 1U, max_burst);
    return {.burst = burst, .bursts = messages / burst};
}

std::uint32_t Plan::send_depth() const noexcept {
    if (test().latency) { return 2 * signal_period; }
    const Window widest = window(1);
    const std::uint32_t bursts_on_one_qp = (widest.bursts + qps - 1) / qps;
    return bursts_on_one_qp * (widest.burst + (verify ? 1 : 0));  // A verified burst may end with a notice.
}

std::uint32_t Plan::receive_depth() const noexcept { return test().latency ? standing_receives : send_depth(); }

std::uint64_t Plan::outbox() const noexcept { return (largest + page_bytes - 1) / page_bytes * page_bytes; }

std::uint64_t Plan::memory_bytes() const noexcept {
    if (is_ping_pong()) { return outbox() + largest; }
    if (test().latency || !verify) { return largest; }

    // Each verified message in flight has a slot of its own.
    if (depth != 0) { return std::uint64_t{depth} * largest; }
    return std::clamp(default_bytes, fewest_messages * largest, default_messages * largest);
}

std::string format_size(std::uint64_t bytes) {
    constexpr std::array units{"B", "KiB", "MiB", "GiB"};
    std::size_t unit = 0;
    for (; unit + 1 < units.size() && bytes != 0 && bytes % 1024 == 0; ++unit) { bytes /= 1024; }
    return fmt::format("{} {}", bytes, units[unit]);
}

}  // namespace rpdk::perf
