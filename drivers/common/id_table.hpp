#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "base/failures.hpp"

namespace rpdk {

/// Finds an object by a random id in one load, with no lock. Ids are drawn until one falls on a free slot, so nothing
/// about them is predictable and there are no collisions to resolve.
template <class Object>
class IdTable {
public:
    /// Bits `shift` and up of an id choose its slot. `kind` names the objects in errors.
    IdTable(std::string_view kind, std::uint32_t capacity, unsigned shift)
        : kind_{kind},
          shift_{shift},
          mask_{2 * std::bit_ceil(capacity) - 1},
          // Pages of the table that are never written are never resident.
          slots_{static_cast<Object**>(std::calloc(mask_ + 1, sizeof(void*))), std::free},
          taken_(mask_ + 1),
          room_{capacity},
          capacity_{capacity} {
        if (slots_ == nullptr) { throw std::bad_alloc{}; }
    }

    /// The object that may have this id: the caller compares. Use it only inside a Quiescence::Section.
    [[nodiscard]] Object* find(std::uint32_t id) const noexcept { return slot(id).load(std::memory_order_acquire); }

    /// Takes an id from `draw`, for the caller to give to its object before publish().
    template <class Draw>
    Result<std::uint32_t> reserve(Draw draw) {
        const std::lock_guard lock{mutex_};
        // `draw` may reach only some of the slots, so it can run out before the table does.
        for (unsigned misses = 0; room_ != 0 && (misses < patience || !resting_.empty()); ++misses) {
            const std::uint32_t id = draw();
            if (!taken_[index(id)]) {
                taken_[index(id)] = true;
                --room_;
                return id;
            }
            if (misses >= patience / 16 && !resting_.empty()) { wake_oldest(); }
        }
        return fail(std::errc::not_enough_memory,
                    room_ == 0 ? fmt::format("the device has its limit of {} {}", capacity_, kind_)
                               : fmt::format("this worker has no numbers left for {}", kind_),
                    "destroy some");
    }

    void publish(std::uint32_t id, Object* object) noexcept { slot(id).store(object, std::memory_order_release); }

    /// The slot rests before it is used again, so that a late packet or a stale key finds nothing.
    void release(std::uint32_t id) {
        publish(id, nullptr);
        const std::lock_guard lock{mutex_};
        ++room_;
        resting_.push_back(index(id));
        if (resting_.size() > capacity_ / 4) { wake_oldest(); }
    }

private:
    static constexpr unsigned patience = 1024;

    void wake_oldest() {
        taken_[resting_.front()] = false;
        resting_.pop_front();
    }
    [[nodiscard]] std::uint32_t index(std::uint32_t id) const noexcept { return id >> shift_ & mask_; }
    [[nodiscard]] std::atomic_ref<Object*> slot(std::uint32_t id) const noexcept {
        return std::atomic_ref{slots_[index(id)]};
    }

    std::string_view kind_;
    unsigned shift_;
    std::uint32_t mask_;
    std::unique_ptr<Object*[], void (*)(void*)> slots_;

    std::mutex mutex_;
    std::vector<bool> taken_;
    std::deque<std::uint32_t> resting_;
    std::uint32_t room_;
    std::uint32_t capacity_;
};

}  // namespace rpdk
