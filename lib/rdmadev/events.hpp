#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include <rpdk/device.hpp>

#include "base/list.hpp"

namespace rpdk {

class EventQueue;

/// Where an object's events wait. Since the object is its own queue entry, raising one takes no lock and no memory
/// and cannot overflow.
class EventSource {
public:
    EventSource(EventQueue& queue, void* context, std::uint32_t number = 0) noexcept
        : queue_{queue}, context_{context}, number_{number} {}
    EventSource(const EventSource&) = delete;
    EventSource& operator=(const EventSource&) = delete;
    ~EventSource();

    void raise(ibv_event_type type) noexcept;

    void set_context(void* context) noexcept { context_.store(context, std::memory_order_relaxed); }
    void set_number(std::uint32_t number) noexcept { number_ = number; }

private:
    friend class EventQueue;

    EventQueue& queue_;
    std::atomic<void*> context_;
    std::uint32_t number_;
    std::atomic<std::uint32_t> pending_{0};  ///< A bit for each type. It is queued exactly when this is not zero.
    std::atomic<std::uint8_t> latest_{0};    ///< Reported last, so that a port's final event tells its state.
    EventSource* raised_before_ = nullptr;
    ListNode<EventSource> node_{this};
};

class EventQueue {
public:
    std::optional<Event> next();

    [[nodiscard]] bool any() const noexcept {
        return raised_.load(std::memory_order_acquire) != nullptr || collected_.load(std::memory_order_relaxed);
    }

private:
    friend class EventSource;

    void collect() noexcept;

    std::atomic<EventSource*> raised_{nullptr};  ///< A stack, newest first, that workers push on.
    std::atomic<bool> collected_{false};         ///< Set while `waiting_` may have entries.
    std::mutex mutex_;
    List<EventSource> waiting_;
};

}  // namespace rpdk
