#include "rdmadev/events.hpp"

#include <bit>

namespace rpdk {

EventSource::~EventSource() {
    const std::lock_guard lock{queue_.mutex_};
    queue_.collect();
    node_.unlink();
}

void EventSource::raise(ibv_event_type type) noexcept {
    latest_.store(type, std::memory_order_relaxed);
    if (pending_.fetch_or(1U << type) != 0) { return; }
    raised_before_ = queue_.raised_.load();
    while (!queue_.raised_.compare_exchange_weak(raised_before_, this)) {}
}

void EventQueue::collect() noexcept {
    collected_ = true;
    EventSource* oldest = nullptr;
    for (EventSource* source = raised_.exchange(nullptr); source != nullptr;) {
        oldest = std::exchange(source, std::exchange(source->raised_before_, oldest));
    }
    for (; oldest != nullptr; oldest = oldest->raised_before_) { waiting_.push_back(oldest->node_); }
}

std::optional<Event> EventQueue::next() {
    const std::lock_guard lock{mutex_};
    if (waiting_.empty()) { collect(); }
    collected_ = !waiting_.empty();
    if (waiting_.empty()) { return std::nullopt; }

    EventSource& source = waiting_.front();
    const std::uint32_t pending = source.pending_.load();
    const std::uint32_t earlier = pending & ~(1U << source.latest_.load(std::memory_order_relaxed));
    const int type = std::countr_zero(earlier != 0 ? earlier : pending);
    if (source.pending_.fetch_and(~(1U << type)) == 1U << type) { source.node_.unlink(); }
    return Event{static_cast<ibv_event_type>(type), source.number_, source.context_.load(std::memory_order_relaxed)};
}

}  // namespace rpdk
