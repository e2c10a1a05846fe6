#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>

#include <rpdk/clock.hpp>

#include "net/headers.hpp"
#include "rdmadev/driver.hpp"

namespace rpdk::net {

using driver::Reachability;

/// What is known of a next hop. Workers read it for each packet, so they follow a change of address at once.
class Neighbour {
public:
    struct alignas(8) State {
        MacAddress mac{};
        Reachability reachability = Reachability::resolving;
        std::uint8_t unused = 0;
    };

    Neighbour() noexcept : state_{State{}} {}
    explicit Neighbour(const MacAddress& mac) noexcept : state_{State{mac, Reachability::reachable}} {}

    [[nodiscard]] State state() const noexcept { return state_.load(std::memory_order_relaxed); }
    void set(State state) noexcept { state_.store(state, std::memory_order_relaxed); }

private:
    std::atomic<State> state_;
};

/// The table of next hops, and when to ask for each. It is not thread-safe.
class Neighbours {
public:
    static constexpr std::size_t max_entries = 16384;
    static constexpr Duration patience = std::chrono::seconds{3};

    /// An address stays resolved for as long as the result is held.
    Result<std::shared_ptr<const Neighbour>> resolve(const IpAddress& address, Time now);

    /// An address that is not in the table is added only if `wanted`, and only while there is ample room.
    void learn(const IpAddress& address, const MacAddress& mac, bool wanted, Time now);

    /// Asks for every address again, since the link may now lead elsewhere.
    void refresh(Time now) noexcept;

    /// Calls `solicit` for each address that is due, and returns when to call again.
    Time poll(Time now, const std::function<void(const IpAddress&)>& solicit);

private:
    struct Entry {
        std::shared_ptr<Neighbour> neighbour = std::make_shared<Neighbour>();
        Time confirmed_at{};
        Time asking_since{};
        Time ask_at{};

        [[nodiscard]] bool in_use() const noexcept { return neighbour.use_count() > 1; }
    };

    void start_asking(Entry& entry, Time now) noexcept;

    std::map<IpAddress, Entry> entries_;
    Time deadline_ = never;
};

}  // namespace rpdk::net
