// The baseline: what a DPDK port does with no protocol at all. Application bytes are copied into frames at one end and
// out of them at the other, as any transport without zero-copy must, and that is all.
//
//   rpdk-bare-port EAL_ARGS -- echo|sink FRAME_BYTES SECONDS     the end that starts first
//   rpdk-bare-port EAL_ARGS -- ping|source FRAME_BYTES SECONDS   the other
//
// ping and sink print a line of JSON, with rpdk-perf's keys.

#include <fmt/core.h>
#include <rte_ethdev.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>
#include <vector>

#include <rpdk/buffer.hpp>
#include <rpdk/clock.hpp>
#include <rpdk/eal.hpp>

#include "roce/virtual_ports.hpp"

namespace rpdk::bench {
namespace {

using namespace std::chrono_literals;
using Seconds = std::chrono::duration<double>;

constexpr std::uint16_t port_id = 0;
constexpr std::uint16_t burst = 32;
constexpr std::uint16_t ring_size = 1024;
constexpr std::uint16_t largest_frame = 4480;
constexpr std::size_t working_set = 1 << 20;
constexpr Duration warm_up = 50ms;

/// IEEE's two EtherTypes for experiments.
enum class Kind : std::uint16_t { data = 0x88b5, stop = 0x88b6 };

/// Frames of one size, to and from a working set that is walked round and round.
class Port {
public:
    static Result<Port> open(std::uint16_t frame_bytes) {
        rte_mempool* pool =
            rte_pktmbuf_pool_create("bare", 8191, 256, 0, RTE_PKTMBUF_HEADROOM + largest_frame, SOCKET_ID_ANY);
        const rte_eth_conf defaults{};
        if (pool == nullptr || rte_eth_dev_configure(port_id, 1, 1, &defaults) != 0 ||
            rte_eth_rx_queue_setup(port_id, 0, ring_size, SOCKET_ID_ANY, nullptr, pool) != 0 ||
            rte_eth_tx_queue_setup(port_id, 0, ring_size, SOCKET_ID_ANY, nullptr) != 0 ||
            rte_eth_dev_start(port_id) != 0) {
            return fail(std::errc::no_such_device, "the port does not start", "give one with --vdev, its server first");
        }
        return Port{pool, frame_bytes, RPDK_TRY(Buffer::allocate(working_set + largest_frame))};
    }

    static void await_link() {
        rte_eth_link link{};
        while (rte_eth_link_get_nowait(port_id, &link) == 0 && link.link_status == RTE_ETH_LINK_DOWN) {
            std::this_thread::sleep_for(1ms);
        }
    }

    static void close() {
        roce::let_peer_stop_polling(port_id);
        rte_eth_dev_stop(port_id);
    }

    void send(std::uint16_t count, Kind kind = Kind::data) {
        std::array<rte_mbuf*, burst> frames;
        while (rte_pktmbuf_alloc_bulk(pool_, frames.data(), count) != 0) {}
        for (rte_mbuf* frame : std::span{frames}.first(count)) {
            frame->pkt_len = frame->data_len = frame_bytes_;
            auto* header = rte_pktmbuf_mtod(frame, rte_ether_hdr*);
            std::memcpy(header, step(send_at_), frame_bytes_);
            std::memset(&header->dst_addr, 0xff, sizeof header->dst_addr);
            header->ether_type = ether_type(kind);
        }
        for (std::uint16_t sent = 0; sent < count;) {
            sent += rte_eth_tx_burst(port_id, 0, &frames[sent], count - sent);
        }
    }

    /// Returns how many frames of data came.
    unsigned receive() {
        std::array<rte_mbuf*, burst> frames;
        const std::uint16_t count = rte_eth_rx_burst(port_id, 0, frames.data(), burst);
        if (count == 0) { return 0; }
        unsigned data = 0;
        for (const rte_mbuf* frame : std::span{frames}.first(count)) {
            const auto* header = rte_pktmbuf_mtod(frame, const rte_ether_hdr*);
            if (header->ether_type == ether_type(Kind::data)) {
                std::memcpy(step(receive_at_), header, frame->data_len);
                ++data;
            } else if (header->ether_type == ether_type(Kind::stop)) {
                stopped_ = true;
            }
        }
        rte_pktmbuf_free_bulk(frames.data(), count);
        return data;
    }

    [[nodiscard]] bool stopped() const noexcept { return stopped_; }
    [[nodiscard]] std::uint16_t frame_bytes() const noexcept { return frame_bytes_; }

private:
    Port(rte_mempool* pool, std::uint16_t frame_bytes, Buffer memory)
        : pool_{pool}, frame_bytes_{frame_bytes}, memory_{std::move(memory)} {}

    static rte_be16_t ether_type(Kind kind) noexcept { return rte_cpu_to_be_16(static_cast<std::uint16_t>(kind)); }

    std::byte* step(std::size_t& at) const noexcept {
        return memory_.data() + std::exchange(at, (at + frame_bytes_) % working_set);
    }

    rte_mempool* pool_;
    std::uint16_t frame_bytes_;
    Buffer memory_;
    std::size_t send_at_ = 0;
    std::size_t receive_at_ = 0;
    bool stopped_ = false;
};

void echo(Port& port, Duration /*duration*/) {
    while (!port.stopped()) {
        if (port.receive() != 0) { port.send(1); }
    }
}

void ping(Port& port, Duration duration) {
    std::vector<Duration> trips(duration / 100ns + 1);  // No port is that fast, so the time runs out first.
    std::size_t count = 0;
    for (const Duration phase : {warm_up, duration}) {
        Time now = Clock::now();
        const Time end = now + phase;
        for (count = 0; now < end && count < trips.size(); ++count) {
            const Time sent = Clock::now();
            port.send(1);
            while (port.receive() == 0) {}
            now = Clock::now();
            trips[count] = now - sent;
        }
    }
    port.send(1, Kind::stop);

    trips.resize(count);
    const auto percentile_us = [&](std::size_t percent) {
        const auto nth = trips.begin() + static_cast<std::ptrdiff_t>(count * percent / 100);
        std::nth_element(trips.begin(), nth, trips.end());
        return Seconds{*nth}.count() * 1e6;
    };
    fmt::print("{{\"rtt_p50_us\": {}, \"rtt_p99_us\": {}}}\n", percentile_us(50), percentile_us(99));
}

void source(Port& port, Duration duration) {
    port.send(burst);
    for (const Time end = Clock::now() + warm_up + duration; Clock::now() < end;) {
        for (int i = 0; i < 64; ++i) { port.send(burst); }
    }
    port.send(1, Kind::stop);
}

void sink(Port& port, Duration /*duration*/) {
    while (port.receive() == 0) {}
    for (const Time warm = Clock::now() + warm_up; Clock::now() < warm && !port.stopped();) { port.receive(); }

    const Time start = Clock::now();
    std::uint64_t frames = 0;
    while (!port.stopped()) { frames += port.receive(); }
    const double rate = static_cast<double>(frames) / Seconds{Clock::now() - start}.count();
    fmt::print("{{\"mmsg_per_s\": {}, \"gbit_per_s\": {}}}\n", rate / 1e6, rate * port.frame_bytes() * 8 / 1e9);
}

struct Role {
    std::string_view name;
    void (*play)(Port&, Duration);
};
constexpr std::array roles{Role{"echo", echo}, Role{"ping", ping}, Role{"source", source}, Role{"sink", sink}};

Result<> run(int argc, char** argv) {
    const Eal eal = RPDK_TRY(Eal::start(argc, argv));  // For the same kind of memory as rpdk-perf gets.
    const std::span<const std::string> arguments = eal.program_arguments();
    const Failure usage = fail(std::errc::invalid_argument, "wrong arguments",
                               "give EAL_ARGS -- echo|ping|sink|source FRAME_BYTES SECONDS, with 60 to 4480 bytes and "
                               "up to 10 seconds");
    if (arguments.size() != 4) { return usage; }
    const auto* role = std::find_if(roles.begin(), roles.end(), [&](const Role& r) { return r.name == arguments[1]; });
    const int frame_bytes = std::atoi(arguments[2].c_str());
    const Seconds duration{std::atof(arguments[3].c_str())};
    if (role == roles.end() || frame_bytes < 60 || frame_bytes > largest_frame || !(duration > 0s && duration <= 10s)) {
        return usage;
    }

    alarm(30);  // The loops have no deadlines of their own, which would slow them.
    Port port = RPDK_TRY(Port::open(frame_bytes));
    fmt::print(stderr, "listening\n");
    Port::await_link();
    role->play(port, std::chrono::duration_cast<Duration>(duration));
    Port::close();
    return {};
}

}  // namespace
}  // namespace rpdk::bench

int main(int argc, char** argv) try {
    const rpdk::Result<> outcome = rpdk::bench::run(argc, argv);
    if (!outcome) { fmt::print(stderr, "rpdk-bare-port: {}\n", outcome.error().message()); }
    return outcome ? 0 : 1;
} catch (const std::exception& error) {
    std::fprintf(stderr, "rpdk-bare-port: %s\n", error.what());
    return 1;
}
