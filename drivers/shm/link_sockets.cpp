// How a link gains and loses its rings, and how it sleeps.

#include <sys/epoll.h>

#include "base/log.hpp"
#include "base/uncancellable.hpp"
#include "shm/device.hpp"
#include "shm/link.hpp"

namespace rpdk::shm {
namespace {

using namespace std::chrono_literals;

/// A worker that is being polled makes one system call in this time, to learn of new peers and dead ones.
constexpr Duration serving_period = 1ms;

/// Far longer than a store can take to leave a processor.
constexpr Duration store_limit = 1ms;

// An epoll tag is one of these, plus an inlet's socket or an outlet's station.
constexpr std::uint64_t listener_tag = 0;
constexpr std::uint64_t inlet_tag = 1ULL << 32;
constexpr std::uint64_t outlet_tag = 2ULL << 32;

}  // namespace

Link::Link(Worker& worker, Device& device, Descriptor listener, Descriptor poller)
    : worker_{worker},
      device_{device},
      counters_{worker.counters},
      station_{Station::of(device.lid(), worker.index)},
      listener_{std::move(listener)},
      poller_{std::move(poller)} {
    // By edge, so that stations which cannot be accepted just now do not keep us awake.
    if (!watch(listener_, listener_tag, EPOLLIN | EPOLLET)) { throw std::bad_alloc{}; }
}

bool Link::watch(const Descriptor& socket, std::uint64_t tag, std::uint32_t events) noexcept {
    epoll_event event{events, {.u64 = tag}};
    return epoll_ctl(poller_.get(), EPOLL_CTL_ADD, socket.get(), &event) == 0;
}

/// Closing is not enough, since a child on its way to exec() may have a copy.
void Link::unwatch(const Descriptor& socket) noexcept {
    epoll_ctl(poller_.get(), EPOLL_CTL_DEL, socket.get(), nullptr);
}

Outlet* Link::outlet_to(Station station) noexcept {
    if (const auto known = outlets_.find(station.number); known != outlets_.end()) { return known->second.get(); }
    const Uncancellable uncancellable;
    Result<std::unique_ptr<Outlet>> dialled = Outlet::dial(device_.scope(), station_, station);
    if (!dialled) {
        const std::errc code = dialled.error().code;
        if (code != std::errc::connection_refused && code != std::errc::broken_pipe) {
            log_once(dialled.error().message());
        }
        return nullptr;
    }
    if (!watch((*dialled)->socket, outlet_tag + station.number, EPOLLIN)) { return nullptr; }
    return outlets_.emplace(station.number, std::move(*dialled)).first->second.get();
}

void Link::after_turn(Time now) noexcept {
    if (now >= next_serving_) [[unlikely]] { serve_sockets(now); }
    if (worker_.index == 0) { device_.serve(now); }
}

/// A writer puts no fence between its packet and its look at `reader_sleeps`, as that would halve its rate. So one may
/// miss the flag while its packet is not yet visible here, and the first sleep after raising a flag is kept short.
Time Link::doze(Time now) noexcept {
    serve_sockets(now);
    for (Inlet* const inlet : readable_) {
        if (!inlet->ring().reader_sleeps.exchange(true)) { bells_sure_at_ = now + store_limit; }
        if (!inlet->reader.empty()) { return now; }
    }
    if (!successors_.empty()) { return next_serving_; }
    return now < bells_sure_at_ ? bells_sure_at_ : backlogged_ ? now + 100ms : never;
}

void Link::serve_sockets(Time now) {
    const Uncancellable uncancellable;
    next_serving_ = now + serving_period;
    for (Inlet* const inlet : std::exchange(successors_, {})) {
        (is_succeeding(*inlet) || (worker_.index == 0 && device_.has_untold_deaths()) ? successors_ : readable_)
            .push_back(inlet);
    }
    std::array<epoll_event, 64> events;
    const int count = std::max(epoll_wait(poller_.get(), events.data(), events.size(), 0), 0);
    if (count == std::ssize(events)) { next_serving_ = now; }

    std::vector<Station> lost;
    bool knocked = backlogged_;
    for (const epoll_event& event : std::span{events}.first(count)) {
        const auto id = static_cast<std::uint32_t>(event.data.u64);
        if (event.data.u64 >= outlet_tag) {
            if (!outlets_.at(id)->listen()) { lost.push_back({id}); }
        } else if (event.data.u64 >= inlet_tag) {
            listen_to(inlets_.at(static_cast<int>(id)));
        } else {
            knocked = true;
        }
    }
    if (knocked || !lost.empty()) { accept_inlets(); }
    close_ended(lost);

    if (!any_buffers()) { return; }
    for (Inlet* const inlet : readable_) {
        if (!inlet->ring().reader_lends) { inlet->ring().reader_lends = true; }
    }
}

void Link::accept_inlets() {
    for (unsigned i = 0; i < burst; ++i) {
        Descriptor socket = accept_from(listener_);
        if (!socket && errno == EACCES) {
            counters_.add(Counter::rx_drop_not_ours);
        } else if (!socket) {
            backlogged_ = errno != EAGAIN;
            if (backlogged_) { log_once(system_failure(errno, "cannot accept a shm peer").value().message()); }
            return;
        } else if (const int number = socket.get(); watch(socket, inlet_tag + number, EPOLLIN)) {
            listen_to(inlets_[number] = std::make_shared<Inlet>(std::move(socket)));
        }
    }
    backlogged_ = true;
}

bool Link::is_succeeding(const Inlet& inlet) const noexcept {
    return std::ranges::any_of(
        readable_, [&](const Inlet* other) { return other->station == inlet.station && has_hung_up(other->socket); });
}

/// Takes one note; epoll reports the next.
void Link::listen_to(const std::shared_ptr<Inlet>& inlet) {
    Note note;
    Descriptor file;
    const Heard heard = receive_note(inlet->socket, note, file);
    if (heard == Heard::end) { inlet->state = std::max(inlet->state, Inlet::State::ended); }
    if (heard != Heard::note) { return; }

    if (note.kind == Note::Kind::hello && !inlet->has_ring()) {
        const Result<> greeted = inlet->greet(note, file);
        if (!greeted) { return break_off(*inlet, greeted.error().cause); }
        return (is_succeeding(*inlet) ? successors_ : readable_).push_back(inlet.get());
    }
    if (note.kind == Note::Kind::question && inlet->has_ring()) { return answer(inlet, note); }
    if (note.kind != Note::Kind::bell) { break_off(*inlet, "it sent a note out of turn"); }
}

void Link::break_off(Inlet& inlet, std::string_view reason) {
    if (std::exchange(inlet.state, Inlet::State::broken) == Inlet::State::broken) { return; }
    const Uncancellable uncancellable;
    counters_.add(Counter::rx_drop_malformed);
    log_once(fmt::format("a shm peer is cut off: {}", reason));
    next_serving_ = {};
}

/// A device counts as gone only once all that it sent us has been read, since its last words may be a disconnect.
void Link::close_ended(std::span<const Station> lost) {
    leave_outlet();
    std::vector<Station> gone{lost.begin(), lost.end()};
    for (const Station station : lost) { unwatch(outlets_.extract(station.number).mapped()->socket); }
    if (!lost.empty()) { latest_ = nullptr; }

    std::erase_if(inlets_, [&](const auto& pair) {
        Inlet& inlet = *pair.second;
        const bool has_unread = inlet.state == Inlet::State::ended && inlet.has_ring() && !inlet.reader.empty();
        if (inlet.state == Inlet::State::open || has_unread) { return false; }
        unwatch(inlet.socket);
        if (inlet.has_borrowed) { inlet.recall(); }
        if (std::erase(readable_, &inlet) + std::erase(successors_, &inlet) != 0) { gone.push_back(inlet.station); }
        return true;
    });

    for (const Station station : gone) {
        const auto is_from_it = [&](const Inlet* inlet) { return inlet->station.lid() == station.lid(); };
        if (worker_.index == 0 && std::ranges::none_of(readable_, is_from_it)) { device_.note_gone(station.lid()); }
    }
}

}  // namespace rpdk::shm
