#pragma once

#include <atomic>

#include <rpdk/clock.hpp>

namespace rpdk {

/// When a polled service next has work. Any thread may bring it forward; checking it is one load.
class Alarm {
public:
    void ring() noexcept { deadline_.exchange(Time::min()); }

    void ring_by(Time deadline) noexcept {
        Time current = deadline_.load();
        while (deadline < current && !deadline_.compare_exchange_weak(current, deadline)) {}
    }

    /// If it is due, clears it: the service then does its work and sets the next deadline.
    [[nodiscard]] bool take(Time now) noexcept {
        if (now < deadline_.load(std::memory_order_relaxed)) { return false; }
        deadline_.exchange(never);
        return true;
    }

    [[nodiscard]] Time deadline() const noexcept { return deadline_.load(); }

private:
    std::atomic<Time> deadline_{Time::min()};
};

}  // namespace rpdk
