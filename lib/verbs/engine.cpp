#include "verbs/engine.hpp"

#include <rte_lcore.h>
#include <sys/eventfd.h>

#include "verbs/progress.hpp"
#include "verbs/threads.hpp"

namespace rpdk::verbs {

using namespace std::chrono_literals;

Engine::Engine(Device opened, std::optional<unsigned> lcore, const std::optional<cpu_set_t>& cpus,
               Subscriber& port_events)
    : device{std::move(opened)},
      worker{device.worker(0).value()},
      lcore_{lcore},
      cpus_{cpus},
      port_events_{port_events} {}

Result<> Engine::start() {
    if (bell_) { return {}; }
    bell_ = Descriptor{[] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }};
    if (!bell_) { return system_failure(errno, "cannot make an eventfd"); }
    Result<std::thread> thread = start_thread("rpdk-progress", cpus_, [this] {
        RTE_PER_LCORE(_lcore_id) = lcore_.value_or(LCORE_ID_ANY);
        Progress{*this}.run();
    });
    if (!thread) { bell_ = {}; }
    RPDK_TRY(std::move(thread)).detach();
    return {};
}

Result<> Engine::check_own() const {
    if (!inherited_) { return {}; }
    return fail(std::errc::io_error, "the object belongs to the process that this one was forked from",
                "open the device again in the child");
}

void Engine::expect_wait() noexcept {
    ++waits_;
    if (sleep_ == Sleep::standing_down) { wake(); }
}

void Engine::poll_before_waiting(const std::function<bool()>& done) {
    // A program may arm a few times for each wait that finds no event there already.
    constexpr unsigned armings_per_wait = 4;
    const Time start = Clock::now();
    for (bool first = true;; first = false) {
        const Turn turn{*this};
        if (first) { waiters_spin_.renew(); }
        const Duration waited = Clock::now() - start;
        if (waited > waiters_spin_.time()) {
            trusted_armings_ = 0;
            waiters_spin_.missed();
            return expect_wait();
        }
        if (done()) {
            trusted_armings_ = armings_per_wait;
            return waiters_spin_.caught_after(waited);
        }
        note_poll();
        worker.poll();
    }
}

/// exit() may come from a signal handler, with the engine held by this very thread; so it does not wait for long.
void Engine::settle(const std::function<void()>& last_words) {
    const Uncancellable uncancellable;
    const Time deadline = Clock::now() + 50ms;
    while (!lock_.try_lock()) {
        if (Clock::now() > deadline) { return; }
        sched_yield();
    }
    if (last_words) { last_words(); }
    for (unsigned idle_turns = 0; idle_turns < 2 && Clock::now() < deadline;) {
        idle_turns = worker.poll() ? 0 : idle_turns + 1;
    }
    lock_.unlock();
}

/// DPDK caches a pool's buffers by lcore, and without that cache a port runs at half its speed. So whoever holds the
/// engine stands in for one. And kernel-backed ports make system calls, at which a thread could be cancelled.
void Engine::enter_eal() noexcept {
    holders_lcore_ = std::exchange(RTE_PER_LCORE(_lcore_id), *lcore_);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &holders_cancel_state_);
}

void Engine::leave_eal() const noexcept {
    RTE_PER_LCORE(_lcore_id) = holders_lcore_;
    pthread_setcancelstate(holders_cancel_state_, nullptr);
}

void Engine::deliver_events() noexcept {
    while (const std::optional<Event> event = device.next_event()) {
        if (event->context != nullptr) {
            static_cast<Subscriber*>(event->context)->on_event(*event);
        } else if (event->type < event_completion) {
            port_events_.on_event(*event);
        }
        // Its subscriber may have answered the peer.
        if (event->type == event_connection) { worker.poll(); }
    }
}

void Engine::wake() noexcept {
    const Uncancellable uncancellable;
    sleep_ = Sleep::none;
    eventfd_write(bell_.get(), 1);
}

}  // namespace rpdk::verbs
