#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include <rpdk/device_info.hpp>
#include <rpdk/error.hpp>

namespace rpdk::perf {

struct Test {
    std::string_view name;
    ibv_wr_opcode opcode;
    bool latency;  ///< One message at a time, rather than a stream.
};

inline constexpr std::array tests{
    Test{"send_lat", IBV_WR_SEND, true},      Test{"write_lat", IBV_WR_RDMA_WRITE, true},
    Test{"read_lat", IBV_WR_RDMA_READ, true}, Test{"atomic_lat", IBV_WR_ATOMIC_FETCH_AND_ADD, true},
    Test{"send_bw", IBV_WR_SEND, false},      Test{"write_bw", IBV_WR_RDMA_WRITE, false},
    Test{"read_bw", IBV_WR_RDMA_READ, false},
};

inline constexpr std::uint32_t max_qps = 1 << 16;
inline constexpr std::uint32_t max_depth = 1 << 16;
inline constexpr std::uint32_t max_burst = 64;

/// A latency test asks for one completion in this many sends.
inline constexpr std::uint32_t signal_period = 32;

/// The receives that send_lat keeps on each QP, so that reposting one can wait until the answer is out.
inline constexpr std::uint32_t standing_receives = 2;

/// What a stream keeps in flight: `bursts` of `burst` messages, dealt to the QPs in turn.
struct Window {
    std::uint32_t burst = 1;
    std::uint32_t bursts = 1;

    [[nodiscard]] std::uint32_t messages() const noexcept { return burst * bursts; }
};

/// What the client asks of the server. It travels as it is, so both ends derive the same windows and layout from it.
struct Plan {
    std::uint32_t test_index = 0;
    std::uint32_t verify = 0;
    std::uint32_t qps = 1;
    std::uint32_t depth = 0;    ///< Messages in flight; zero picks by size.
    std::uint32_t largest = 0;  ///< Of the sizes to come.

    /// Whether this device can run it. The other functions need a plan that has passed.
    [[nodiscard]] Result<> check(const DeviceInfo& device) const;

    [[nodiscard]] const Test& test() const noexcept { return tests[test_index]; }
    [[nodiscard]] bool is_atomic() const noexcept { return test().opcode == IBV_WR_ATOMIC_FETCH_AND_ADD; }

    /// Whether the server answers each message with one of its own.
    [[nodiscard]] bool is_ping_pong() const noexcept {
        return test().latency && !is_atomic() && test().opcode != IBV_WR_RDMA_READ;
    }

    [[nodiscard]] Window window(std::uint32_t size) const noexcept;
    [[nodiscard]] std::uint32_t send_depth() const noexcept;
    [[nodiscard]] std::uint32_t receive_depth() const noexcept;

    /// Where a ping-pong builds what it sends. All other traffic comes from and goes to the start of the memory.
    [[nodiscard]] std::uint64_t outbox() const noexcept;
    [[nodiscard]] std::uint64_t memory_bytes() const noexcept;
};

/// One size of a sweep. Run 0 is the warm-up.
struct Run {
    std::uint32_t index = 0;
    std::uint32_t size = 0;
};

[[nodiscard]] inline Failure invalid(std::string cause, std::string remedy) {
    return fail(std::errc::invalid_argument, std::move(cause), std::move(remedy));
}

/// "100 B", "4 KiB": in the largest unit that loses nothing.
[[nodiscard]] std::string format_size(std::uint64_t bytes);

}  // namespace rpdk::perf
