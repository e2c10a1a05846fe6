#pragma once

#include <atomic>

namespace rpdk::verbs {

/// A lock whose release is a plain store. A mutex's would wait for the packet just written to reach its cache line.
class SpinLock {
public:
    void lock() noexcept {
        if (waiters_.load(std::memory_order_relaxed) != 0 || !try_lock()) [[unlikely]] { wait_in_line(); }
    }
    [[nodiscard]] bool try_lock() noexcept { return !held_.exchange(true, std::memory_order_acquire); }
    void unlock() noexcept { held_.store(false, std::memory_order_release); }

    [[nodiscard]] bool is_held() const noexcept { return held_.load(std::memory_order_relaxed); }

private:
    void wait_in_line() noexcept;

    std::atomic<bool> held_{false};
    std::atomic<unsigned> waiters_{0};
};

}  // namespace rpdk::verbs
