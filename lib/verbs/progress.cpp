#include "verbs/progress.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

namespace rpdk::verbs {
namespace {

using namespace std::chrono_literals;

/// The longest that work waits when the program stops polling, or leaves some behind in a call.
constexpr Duration nap = 1ms;
constexpr std::uint32_t polls_per_nap = 16;

constexpr Duration look_period = 20us;
constexpr unsigned least_patience = 2;
constexpr unsigned most_patience = 1024;

/// A short slice lets a waking thread preempt a program that spins on its CPU (Linux 6.12; older ones ignore it).
void ask_for_prompt_wakeups() {
    prctl(PR_SET_TIMERSLACK, 1000);
    struct {
        std::uint32_t size, policy;
        std::uint64_t flags;
        std::int32_t nice;
        std::uint32_t priority;
        std::uint64_t runtime, deadline, period;
    } attributes{};  // sched_setattr(2), which glibc does not declare
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) == 0 && attributes.policy == SCHED_OTHER) {
        attributes.runtime = Duration{100us}.count();
        syscall(SYS_sched_setattr, 0, &attributes, 0);
    }
}

}  // namespace

void Progress::run() {
    ask_for_prompt_wakeups();
    for (;;) {
        work();
        program_has_taken_over() ? stand_down() : doze();
    }
}

bool Progress::turn() {
    const std::lock_guard lock{engine_.lock_};
    const bool busy = engine_.worker.poll();
    if (engine_.device.has_events()) { engine_.deliver_events(); }
    return busy;
}

void Progress::work() {
    if (!turn()) { return; }
    spin_.renew();
    busy_at_ = Clock::now();
    Time idle_at = busy_at_;
    for (Time next_look = busy_at_ + look_period; !program_has_taken_over();) {
        const bool busy = turn();
        const Time now = Clock::now();
        if (busy) {
            spin_.caught_after(idle_at - busy_at_);
            busy_at_ = now;
        } else if (now - busy_at_ > spin_.time()) {
            return spin_.missed();
        }
        idle_at = now;
        if (now >= next_look) {
            next_look = now + look_period;
            // To see none proves nothing here, since the program may be waiting for this CPU.
            sightings_ += take_polls() != 0 ? 1 : 0;
        }
    }
}

void Progress::doze() {
    std::unique_lock lock{engine_.lock_};
    Time deadline = engine_.worker.doze();
    // A program that is making calls would otherwise have to wake us with each.
    const bool light = std::exchange(engine_.called_, false);
    engine_.sleep_ = light ? Engine::Sleep::light : Engine::Sleep::deep;
    lock.unlock();

    const Time now = Clock::now();
    const int descriptor = engine_.worker.descriptor();
    if (light) { deadline = std::min(deadline, now + nap); }
    if (descriptor < 0) { deadline = std::min(deadline, now + std::clamp((now - busy_at_) / 4, look_period, nap)); }
    sleep_until(deadline, descriptor);
    engine_.sleep_ = Engine::Sleep::none;
    if (deadline > now) { sightings_ = take_polls() != 0 ? sightings_ + 1 : 0; }
}

/// Some programs poll for their own completion and then spin on memory. Each time that leaves work waiting, the
/// program must be seen polling for longer before it is trusted again.
void Progress::stand_down() {
    engine_.sleep_ = Engine::Sleep::standing_down;
    const std::uint32_t waits = waits_seen_;
    while (engine_.waits_ == waits) {
        sleep_until(Clock::now() + nap, -1);
        // Polls are few, too, when each moves much data.
        if (take_polls() < (engine_.lock_.is_held() ? 1 : polls_per_nap)) { break; }
        patience_ = std::max(patience_ - patience_ / 16 - 1, least_patience);
    }
    engine_.sleep_ = Engine::Sleep::none;
    sightings_ = 0;
    if (engine_.waits_ == waits && turn()) { patience_ = std::min(8 * patience_, most_patience); }
}

void Progress::sleep_until(Time deadline, int descriptor) {
    const Time now = Clock::now();
    if (deadline <= now) { return; }
    const std::int64_t left = (deadline - now).count();
    const timespec timeout{left / std::nano::den, left % std::nano::den};
    std::array<pollfd, 2> watched{{{engine_.bell_.get(), POLLIN, 0}, {descriptor, POLLIN, 0}}};
    ppoll(watched.data(), watched.size(), deadline == never ? nullptr : &timeout, nullptr);
    if (eventfd_t rings = 0; watched[0].revents != 0) { eventfd_read(watched[0].fd, &rings); }
}

std::uint32_t Progress::take_polls() {
    const std::uint32_t polls = engine_.polls_.load(std::memory_order_relaxed);
    const std::uint32_t waits = engine_.waits_;
    const std::uint32_t count = polls - std::exchange(polls_seen_, polls);
    return std::exchange(waits_seen_, waits) == waits ? count : 0;
}

}  // namespace rpdk::verbs
