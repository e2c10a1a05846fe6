#include "verbs/spin_lock.hpp"

#include <sched.h>

#include <thread>

#include "base/uncancellable.hpp"

namespace rpdk::verbs {

void SpinLock::wait_in_line() noexcept {
    constexpr unsigned spins = 256;
    constexpr unsigned yields = 16;

    // A thread that polls in a tight loop would otherwise win every time.
    for (unsigned i = 0; i < spins / 8 && waiters_.load(std::memory_order_relaxed) != 0; ++i) {
        __builtin_ia32_pause();
    }
    ++waiters_;
    for (unsigned tries = 0; held_.load(std::memory_order_relaxed) || !try_lock(); ++tries) {
        if (tries < spins) {
            __builtin_ia32_pause();
        } else if (tries < spins + yields) {
            sched_yield();
        } else {
            // The holder may need our CPU, which yielding does not give to a thread of lower priority.
            const Uncancellable uncancellable;
            std::this_thread::sleep_for(std::chrono::microseconds{20});
        }
    }
    --waiters_;
}

}  // namespace rpdk::verbs
