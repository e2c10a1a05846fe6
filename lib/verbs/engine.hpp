#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>
#include <optional>

#include <rpdk/device.hpp>

#include "base/descriptor.hpp"
#include "base/uncancellable.hpp"
#include "verbs/spin_budget.hpp"
#include "verbs/spin_lock.hpp"

namespace rpdk::verbs {

/// The context of every native object that the shim makes is one of these, or null.
class Subscriber {
public:
    /// Called with the engine held, on any thread. It may use native objects, but no verb that holds the engine.
    virtual void on_event(const Event& event) = 0;

protected:
    ~Subscriber() = default;
};

/// A device as libibverbs promises it: any thread may use it, and it makes progress unasked. All its queues share
/// worker 0, which a thread has to itself by holding a Turn or a Control. An engine lasts as long as the process.
class Engine {
public:
    class Turn;
    class Control;

    /// `lcore` is there if the device runs on an EAL: see StartUp. `cpus` are for its progress thread; by default it
    /// has those of the thread that starts it.
    Engine(Device opened, std::optional<unsigned> lcore, const std::optional<cpu_set_t>& cpus, Subscriber& port_events);

    const Device device;
    const Worker worker;

    /// With the engine held: starts the progress thread, unless it runs already.
    Result<> start();

    /// Whether it came to us through fork(). It is then the parent's, and nothing of it may be used or destroyed.
    [[nodiscard]] bool inherited() const noexcept { return inherited_; }
    Result<> check_own() const;
    void disown() noexcept { inherited_ = true; }

    /// In a Turn that polls a CQ: while these keep coming, the progress thread stands down.
    void note_poll() noexcept { bump(polls_); }

    /// The program is about to wait for an event, so the progress thread must take over now.
    void expect_wait() noexcept;

    /// For a thread that would block: it first polls in the progress thread's place, until `done` or for a short while.
    void poll_before_waiting(const std::function<bool()>& done);

    /// In a Turn that arms a CQ. The program may now wait where we cannot see it, unless its habit is the call above.
    void note_arming() noexcept {
        if (trusted_armings_ == 0) { return expect_wait(); }
        --trusted_armings_;
    }

    /// At exit: runs `last_words` with the engine held, and sends what is still owed to peers.
    void settle(const std::function<void()>& last_words = {});

private:
    friend class Progress;

    enum class Sleep : std::uint8_t { none, standing_down, light, deep };

    static void bump(std::atomic<std::uint32_t>& count) noexcept {
        count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    }

    void enter() noexcept {
        lock_.lock();
        if (lcore_) { enter_eal(); }
    }

    void leave() noexcept {
        called_ = true;
        if (device.has_events()) [[unlikely]] { deliver_events(); }
        if (sleep_.load(std::memory_order_relaxed) == Sleep::deep) [[unlikely]] { wake(); }
        if (lcore_) { leave_eal(); }
        lock_.unlock();
    }

    void enter_eal() noexcept;
    void leave_eal() const noexcept;
    void deliver_events() noexcept;
    void wake() noexcept;

    SpinLock lock_;
    const std::optional<unsigned> lcore_;
    bool inherited_ = false;
    bool called_ = false;  ///< By the program, since the progress thread last dozed.
    int holders_cancel_state_ = 0;
    unsigned holders_lcore_ = 0;
    unsigned trusted_armings_ = 0;
    SpinBudget waiters_spin_;
    std::atomic<Sleep> sleep_{Sleep::none};
    std::atomic<std::uint32_t> polls_{0};
    std::atomic<std::uint32_t> waits_{0};
    Descriptor bell_;  ///< Wakes the progress thread.
    const std::optional<cpu_set_t> cpus_;
    Subscriber& port_events_;
};

/// Holds the engine to post or poll. At its end, subscribers get the events that have come. It does not nest.
class Engine::Turn {
public:
    explicit Turn(Engine& engine) noexcept : engine_{engine} { engine_.enter(); }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { engine_.leave(); }

private:
    Engine& engine_;
};

/// Holds the engine for anything else, and at its end polls the worker, so that what was asked for starts at once.
class Engine::Control {
public:
    explicit Control(Engine& engine) noexcept : engine_{engine}, turn_{engine} {}
    ~Control() { engine_.worker.poll(); }

private:
    Engine& engine_;
    Uncancellable uncancellable_;
    Turn turn_;
};

}  // namespace rpdk::verbs
