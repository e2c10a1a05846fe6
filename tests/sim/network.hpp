#pragma once

#include <functional>
#include <map>
#include <random>
#include <vector>

#include "ib/packet.hpp"
#include "support/end.hpp"

namespace rpdk::sim {

using namespace std::chrono_literals;

/// The same numbers from a seed with any standard library, which std's distributions do not promise.
class Dice {
public:
    explicit Dice(std::uint64_t seed) : engine_{seed} {}

    std::uint32_t below(std::uint64_t bound) { return static_cast<std::uint32_t>(engine_() % bound); }
    bool chance(double probability) { return below(1'000'000) < probability * 1e6; }

private:
    std::mt19937_64 engine_;
};

struct Faults {
    double loss = 0;
    double duplication = 0;
    double reordering = 0;
};

struct Flight {
    IpAddress from;
    IpAddress to;
    std::vector<std::byte> bytes;
    bool congested = false;

    [[nodiscard]] ib::Packet packet() const { return ib::Packet::parse(bytes).value(); }
};

/// Hosts that run the product's own queues, workers and transport, on a virtual clock and a faulty wire.
class Network {
public:
    static constexpr Duration latency = 5us;

    explicit Network(std::uint64_t seed = 1) : dice{seed} {}

    /// With `long_psns` it has Omni-Path's 31 bits.
    Device add_host(std::uint32_t window = 256, bool long_psns = false);

    [[nodiscard]] Time now() const noexcept { return now_; }

    /// Runs until `done`, which also polls; false if `limit` passes first.
    bool run(const std::function<bool()>& done, Duration limit = 60s);

    void send(Flight flight);
    std::optional<Flight> receive(const IpAddress& at);

    Dice dice;
    Faults faults;

    /// Sees each packet as it is sent, and returns whether to carry it.
    std::function<bool(Flight&)> tap;

private:
    Time now_{1s};
    Time last_activity_ = now_;
    std::uint8_t hosts_ = 0;
    std::map<IpAddress, std::multimap<Time, Flight>> in_flight_;
};

}  // namespace rpdk::sim
