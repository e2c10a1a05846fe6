// Event channels, and the way of an event from its id to the program and back.

#include <algorithm>

#include "verbs/cm/id.hpp"

namespace rpdk::verbs::cm {
namespace {

using namespace std::chrono_literals;

/// Does what the event calls for. False if it is no longer of use.
bool prepare(Notice& notice, bool for_program) {
    Id& id = *notice.subject;
    if (&id.library != Library::current()) { return false; }
    const Uncancellable uncancellable;
    const std::lock_guard lock{id.library.mutex};
    if (id.stage == Id::Stage::destroyed) { return false; }
    switch (notice.event) {
        case RDMA_CM_EVENT_CONNECT_REQUEST:
            if (status_of("rdma_get_cm_event", [&] { return id.take_request(notice); }) != 0) { return false; }
            break;
        case RDMA_CM_EVENT_CONNECT_RESPONSE: id.take_response(notice); break;
        case RDMA_CM_EVENT_MULTICAST_JOIN: id.take_join(notice); break;
        case RDMA_CM_EVENT_REJECTED: id.flush_qp(); break;
        case RDMA_CM_EVENT_DISCONNECTED: id.disconnect_taken = true; break;
        default: break;
    }
    if (for_program) { id.hold(notice); }
    return true;
}

/// Null, with errno set, if the wait fails.
Notice* next_notice(Channel& channel, bool for_program) {
    if (status_of("rdma_get_cm_event", [&] { return channel.claim(); }) != 0) { return nullptr; }
    if (Library* const library = Library::current()) {
        for (Adapter& adapter : library->adapters) { adapter.engine.expect_wait(); }
    }
    while (auto notice = channel.notices.take([](const auto&) {})) {
        if (prepare(**notice, for_program)) { return notice->release(); }
    }
    return nullptr;
}

}  // namespace

Result<std::shared_ptr<Channel>> Channel::create() {
    auto channel = std::make_shared<Channel>();
    channel->fd = channel->notices.descriptor();
    if (channel->fd < 0) { return system_failure(errno, "an event channel needs a descriptor", "raise ulimit -n"); }
    return channel;
}

Result<> Channel::claim() {
    const auto ours = static_cast<int>(fork_generation());
    if (int first = -1; owner.compare_exchange_strong(first, ours) || first == ours) { return {}; }
    return fail(std::errc::io_error, "the channel belongs to the process that this one was forked from",
                "create another");
}

/// The two kinds of parameters start alike.
void Notice::carry(std::span<const std::byte> private_data) {
    data.assign(private_data.begin(), private_data.end());
    param.conn.private_data = data.data();
    param.conn.private_data_len = static_cast<std::uint8_t>(std::min<std::size_t>(data.size(), UINT8_MAX));
}

std::unique_ptr<Notice> Id::notice(rdma_cm_event_type type, int status) {
    auto made = std::make_unique<Notice>();
    made->id = this;
    made->event = type;
    made->status = status;
    made->subject = shared_from_this();
    return made;
}

void Id::post(std::unique_ptr<Notice> notice) {
    const std::lock_guard lock{mail_mutex_};
    // Nothing that a synchronous id calls waits for this one.
    if (notice->event == RDMA_CM_EVENT_TIMEWAIT_EXIT && synchronous) { return; }
    mail_->notices.put(std::move(notice));
}

Result<> Id::move_to(rdma_event_channel* next) {
    std::shared_ptr<Channel> target =
        next != nullptr ? static_cast<Channel*>(next)->shared_from_this() : RPDK_TRY(Channel::create());
    RPDK_TRY(target->claim());
    const std::lock_guard lock{mail_mutex_};
    if (mail_ != nullptr) {
        for (auto& waiting : mail_->notices.withdraw([&](const auto& each) { return each->subject.get() == this; })) {
            target->notices.put(std::move(waiting));
        }
    }
    mail_ = std::move(target);
    channel = mail_.get();
    synchronous = next == nullptr;
    return {};
}

void Id::drop_events(const std::function<bool(const Notice&)>& matches) {
    mail_->notices.withdraw([&](const auto& each) { return each->subject.get() == this && matches(*each); });
}

void Id::hold(Notice& taken) {
    const std::lock_guard lock{mail_mutex_};
    holders_.push_back(taken.holder = std::this_thread::get_id());
}

void Id::release(const Notice& acknowledged) {
    const std::lock_guard lock{mail_mutex_};
    if (const auto held = std::ranges::find(holders_, acknowledged.holder); held != holders_.end()) {
        holders_.erase(held);
    }
}

/// It polls, since a wake-up could let this thread destroy the channel before the other is back to waiting on it.
void Id::await_acknowledgements() {
    const Uncancellable uncancellable;
    const auto others_hold = [&] {
        const std::lock_guard lock{mail_mutex_};
        return std::ranges::any_of(holders_,
                                   [](std::thread::id holder) { return holder != std::this_thread::get_id(); });
    };
    for (const Time deadline = Clock::now() + 1s; others_hold() && Clock::now() < deadline;) {
        std::this_thread::sleep_for(200us);
    }
}

int await_event(Id& id, Channel& channel) {
    if (id.event != nullptr) { rdma_ack_cm_event(std::exchange(id.event, nullptr)); }
    id.event = next_notice(channel, false);
    if (id.event == nullptr) { return -1; }
    if (id.event->status == 0) { return 0; }
    errno = id.event->status < 0 ? -id.event->status : ECONNREFUSED;
    return -1;
}

extern "C" {

rdma_event_channel* rdma_create_event_channel() {
    return pointer_from(__func__, []() -> Result<rdma_event_channel*> {
        const std::shared_ptr<Channel> channel = RPDK_TRY(Channel::create());
        channel->programs_share = channel;
        return channel.get();
    });
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
    if (channel != nullptr) { std::exchange(static_cast<Channel*>(channel)->programs_share, nullptr); }
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
    if (channel == nullptr || event == nullptr) {
        errno = EINVAL;
        return -1;
    }
    Notice* const notice = next_notice(*static_cast<Channel*>(channel)->shared_from_this(), true);
    if (notice == nullptr) { return -1; }
    *event = notice;
    return 0;
}

int rdma_ack_cm_event(rdma_cm_event* event) {
    if (event == nullptr) {
        errno = EINVAL;
        return -1;
    }
    const std::unique_ptr<Notice> notice{static_cast<Notice*>(event)};
    notice->subject->release(*notice);
    return 0;
}

int rdma_migrate_id(rdma_cm_id* id, rdma_event_channel* channel) {
    const int sign = call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        if (self.synchronous && channel == nullptr) { return invalid("the id is synchronous already"); }
        if (self.event != nullptr) { rdma_ack_cm_event(std::exchange(self.event, nullptr)); }
        RPDK_TRY(self.move_to(channel));
        return Outcome::finished;
    });
    if (sign == 0) { static_cast<Id*>(id)->await_acknowledgements(); }
    return sign;
}

const char* rdma_event_str(rdma_cm_event_type event) {
    static constexpr std::array names{
        "RDMA_CM_EVENT_ADDR_RESOLVED",  "RDMA_CM_EVENT_ADDR_ERROR",      "RDMA_CM_EVENT_ROUTE_RESOLVED",
        "RDMA_CM_EVENT_ROUTE_ERROR",    "RDMA_CM_EVENT_CONNECT_REQUEST", "RDMA_CM_EVENT_CONNECT_RESPONSE",
        "RDMA_CM_EVENT_CONNECT_ERROR",  "RDMA_CM_EVENT_UNREACHABLE",     "RDMA_CM_EVENT_REJECTED",
        "RDMA_CM_EVENT_ESTABLISHED",    "RDMA_CM_EVENT_DISCONNECTED",    "RDMA_CM_EVENT_DEVICE_REMOVAL",
        "RDMA_CM_EVENT_MULTICAST_JOIN", "RDMA_CM_EVENT_MULTICAST_ERROR", "RDMA_CM_EVENT_ADDR_CHANGE",
        "RDMA_CM_EVENT_TIMEWAIT_EXIT"};
    // A C caller may pass any number, which C++ does not let an enum hold.
    const auto index = std::bit_cast<unsigned>(event);
    return index < names.size() ? names[index] : "UNKNOWN EVENT";
}

}  // extern "C"

}  // namespace rpdk::verbs::cm
