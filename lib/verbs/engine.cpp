#include "verbs/engine.hpp"

#include <sys/eventfd.h>

#include "verbs/progress.hpp"
#include "verbs/threads.hpp"

namespace rpdk::verbs {

using namespace std::chrono_literals;

Engine::Engine(Device opened, bool on_eal, const std::optional<cpu_set_t>& cpus, Subscriber& port_events)
    : device{std::move(opened)},
      worker{device.worker(0).value()},
      on_eal_{on_eal},
      cpus_{cpus},
      port_events_{port_events} {}

Result<> Engine::start() {
    if (bell_) { return {}; }
    bell_ = Descriptor{[] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }};
    if (!bell_) { return system_failure(errno, "cannot make an eventfd"); }
    Result<std::thread> thread = start_thread("rpdk-progress", cpus_, [this] { Progress{*this}.run(); });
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
