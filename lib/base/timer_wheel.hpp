#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include <rpdk/clock.hpp>

#include "base/list.hpp"

namespace rpdk {

/// Timers that cost nothing while idle and next to nothing to push back, as every ACK does. The price is that one
/// may fire early: its owner checks the real deadline, and sets the timer again.
template <class Owner>
class TimerWheel {
public:
    class Timer {
    public:
        explicit Timer(Owner* owner) noexcept : node_{owner} {}

    private:
        friend class TimerWheel;
        ListNode<Owner> node_;
        std::int64_t tick_ = 0;
    };

    /// The timer will fire no later than the first tick after `deadline`.
    void set(Timer& timer, Time deadline) noexcept {
        if (deadline == never) { return; }
        const std::int64_t due = tick_of(deadline) + 1;
        if (timer.node_.linked() && timer.tick_ <= due) { return; }
        timer.node_.unlink();
        timer.tick_ = std::clamp(due, tick_ + 1, tick_ + slot_count - 1);
        slots_[timer.tick_ % slot_count].push_back(timer.node_);
    }

    template <class Fire>
    void advance(Time now, Fire fire) noexcept {
        const std::int64_t target = tick_of(now);
        if (target <= tick_) { return; }
        // After a long pause, one lap visits every timer.
        tick_ = std::max(tick_, target - slot_count);
        while (tick_ < target) {
            List<Owner>& slot = slots_[++tick_ % slot_count];
            while (!slot.empty()) { fire(slot.pop_front()); }
        }
    }

    /// When advance() next has a timer to fire. It looks at every slot, so it is for the way to sleep.
    [[nodiscard]] Time next_due() const noexcept {
        for (std::int64_t tick = tick_ + 1; tick < tick_ + slot_count; ++tick) {
            if (!slots_[tick % slot_count].empty()) { return Time{Duration{tick << tick_shift}}; }
        }
        return never;
    }

private:
    static constexpr std::int64_t slot_count = 1024;
    static constexpr unsigned tick_shift = 13;  // A tick is 8 µs, and a lap 8 ms.

    static std::int64_t tick_of(Time time) noexcept { return time.time_since_epoch().count() >> tick_shift; }

    std::int64_t tick_ = 0;
    std::array<List<Owner>, slot_count> slots_;
};

}  // namespace rpdk
