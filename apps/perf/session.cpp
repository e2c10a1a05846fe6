#include "session.hpp"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>

namespace rpdk::perf {
namespace {

using namespace std::chrono_literals;

constexpr unsigned polls_per_tick = 256;
constexpr Duration watch_period = 10ms;

// A heartbeat that goes unacknowledged fails like any other request, which is how an end with nothing to send learns
// that its peer is dead. The limit on silence is for a peer whose device outlives it.
constexpr Duration heartbeat_period = 500ms;
constexpr std::chrono::seconds silence_limit = 10s;
constexpr Duration farewell_limit = 5s;

// Past this, the extra copy costs more than the fetch that it saves.
constexpr std::uint32_t worth_inlining = 128;

Error explain(ibv_wc_status status, const std::string& peer) {
    switch (status) {
        case IBV_WC_RETRY_EXC_ERR:
            return {std::errc::timed_out, peer + " stopped answering",
                    "check that it still runs, and that the link carries frames as large as the device's mtu="};
        case IBV_WC_WR_FLUSH_ERR:
            return {std::errc::connection_reset, "the connection to " + peer + " broke", "see what that end printed"};
        default:
            return {std::errc::io_error,
                    fmt::format("a request failed with ibv_wc_status {}", static_cast<int>(status)),
                    fmt::format("see what {} printed, and the counters of both ends", peer)};
    }
}

}  // namespace

std::string printable(std::span<const std::byte> text) {
    std::string result;
    for (const std::byte byte : text) {
        const auto c = static_cast<char>(byte);
        if (c == '\0') { break; }
        result += c >= ' ' && c <= '~' ? c : '?';
    }
    return result;
}

Session::Session(const Plan& plan, const Options& options) noexcept
    : plan_{plan},
      server_{options.server},
      share_cpu_{options.share_cpu},
      peer_{options.server ? "the client" : "the server"} {}

Result<Session> Session::create(const Device& device, const Plan& plan, const Options& options) {
    RPDK_TRY(plan.check(device.info()));
    Session session{plan, options};
    const ProtectionDomain pd = RPDK_TRY(device.create_pd());

    // On iWARP even the sink of a READ needs the right to be written remotely.
    const unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                            (plan.is_atomic() ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    if (options.heap) {
        session.heap_.resize(plan.memory_bytes());
    } else {
        session.buffer_ = RPDK_TRY(Buffer::allocate(plan.memory_bytes(), device.info().numa_node));
    }
    session.memory_ = options.heap ? session.heap_ : session.buffer_.bytes();
    session.region_ = RPDK_TRY(pd.register_memory(session.memory_, access));

    session.messages_.resize(2 * control_depth + 1);
    session.messages_region_ =
        RPDK_TRY(pd.register_memory(std::as_writable_bytes(std::span{session.messages_}), IBV_ACCESS_LOCAL_WRITE));

    RPDK_TRY(session.create_queues(device, pd));
    return session;
}

Result<> Session::create_queues(const Device& device, const ProtectionDomain& pd) {
    // Room for a flush of every queue, as far as the device has it.
    const std::uint64_t requests =
        std::uint64_t{plan_.qps} * (plan_.send_depth() + plan_.receive_depth()) + messages_.size();
    worker_ = RPDK_TRY(device.worker());
    cq_ = RPDK_TRY(worker_.create_cq(std::min<std::uint64_t>(requests, device.info().attributes.max_cqe)));

    control_.qp =
        RPDK_TRY(pd.create_qp({.send_cq = &cq_, .send_depth = control_depth, .receive_depth = control_depth}));
    RPDK_TRY(control_.qp.initialize());
    for (std::uint32_t index = 0; index < control_depth; ++index) { post_control_receive(index); }

    const ibv_wr_opcode opcode = plan_.test().opcode;
    if (opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE) {
        inline_limit_ = std::min({worth_inlining, device.info().max_inline, plan_.largest});
    }
    lanes_.resize(plan_.qps);
    for (Lane& lane : lanes_) {
        lane.qp = RPDK_TRY(pd.create_qp({.send_cq = &cq_,
                                         .send_depth = plan_.send_depth(),
                                         .receive_depth = plan_.receive_depth(),
                                         .max_inline = inline_limit_}));
    }
    return outcome_;
}

void Session::meet(RemoteMemory peer_memory) noexcept {
    peer_memory_ = peer_memory;
    next_watch_ = last_heard_ = Clock::now();
    if (!server_) { next_heartbeat_ = last_heard_; }  // iWARP wants the connecting end to speak first.
}

SendRequest Session::request(std::uint64_t local, std::uint64_t remote, std::uint32_t size) const noexcept {
    return {.opcode = plan_.test().opcode,
            .flags = size <= inline_limit_ ? unsigned{IBV_SEND_INLINE} : 0,
            .local = region_.slice(local, size),
            .remote = peer_memory_ + remote};
}

void Session::send(Say what, std::span<const std::byte> body) {
    if (messages_sent_ - messages_delivered_ == control_depth) { return fail(explain(IBV_WC_RETRY_EXC_ERR, peer_)); }
    const std::uint64_t index = control_depth + messages_sent_++ % control_depth;
    messages_[index].what = what;
    std::copy(body.begin(), body.end(), messages_[index].body.begin());
    check(control_.qp.post(
        {.id = control_id + index, .flags = IBV_SEND_SIGNALED, .local = slot(index, header_bytes + body.size())}));
}

void Session::post_control_receive(std::uint64_t index) {
    check(control_.qp.post_receive({.id = control_id + index, .local = slot(index, sizeof(Message))}));
}

void Session::handle(const ibv_wc& completion) {
    if (completion.status != IBV_WC_SUCCESS) {
        if (alive_) { fail(explain(completion.status, peer_)); }
        return;
    }
    const std::uint64_t index = completion.wr_id - control_id;
    if (index >= control_depth) {
        ++messages_delivered_;
        return;
    }
    receive(messages_[index], completion.byte_len);
    post_control_receive(index);
}

void Session::receive(const Message& message, std::uint32_t length) {
    if (length < header_bytes || message.what > Say::interrupt) {
        return fail({std::errc::protocol_error, peer_ + " talks nonsense", "run the same rpdk-perf at both ends"});
    }
    heard_[static_cast<std::size_t>(message.what)] = {.unread = true, .body = message.body};
    last_heard_ = Clock::now();
    next_heartbeat_ = std::min(next_heartbeat_, last_heard_ + heartbeat_period);
    if (message.what != Say::farewell) { return; }

    const std::string reason = printable(std::span{message.body}.first(length - header_bytes));
    if (!reason.empty()) { fail({std::errc::connection_aborted, fmt::format("{} failed: {}", peer_, reason), {}}); }
    peer_left_ = true;
    alive_ = false;
}

void Session::await_ready() {
    while (alive_ && !hear(Say::ready)) { poll(); }
}

void Session::keep_alive() {
    worker_.poll();
    tick();
}

void Session::tick() {
    polls_until_tick_ = share_cpu_ ? 1 : polls_per_tick;
    if (share_cpu_) { sched_yield(); }
    const Time now = Clock::now();
    if (now >= next_watch_ && alive_) { watch_peer(now); }
}

void Session::watch_peer(Time now) {
    next_watch_ = now + watch_period;
    if (control_.connection.update() != ConnectionState::established) {
        return fail(explain(IBV_WC_WR_FLUSH_ERR, peer_));
    }
    if (now > last_heard_ + silence_limit) {
        return fail({std::errc::timed_out, fmt::format("{} has been silent for {} s", peer_, silence_limit.count()),
                     "check that it still runs"});
    }
    if (now > stall_deadline_) {
        return fail({std::errc::timed_out, fmt::format("the traffic has stalled, though {} is alive", peer_),
                     "look for drops in the counters of both ends"});
    }
    if (next_heartbeat_ == never) { return; }
    if (server_ && interrupted && !std::exchange(interrupt_passed_on_, true)) { say(Say::interrupt); }
    if (now >= next_heartbeat_) {
        next_heartbeat_ = now + heartbeat_period;
        say(Say::heartbeat);
    }
}

bool Session::stopping() const noexcept {
    return interrupted || heard_[static_cast<std::size_t>(Say::interrupt)].unread;
}

void Session::fail(Error error) {
    if (alive_) { outcome_ = Failure{std::move(error)}; }
    alive_ = false;
}

bool Session::lanes_disconnected() {
    bool all = true;
    for (Lane& lane : lanes_) {
        if (lane.connection && lane.connection.update() == ConnectionState::disconnecting) { all = false; }
    }
    return all;
}

// The control connection goes last, so that both ends know when to stop polling: DPDK's memif can crash a poller whose
// peer closes. A disconnect has a deadline of its own, and one that is refused was not needed.
void Session::hang_up() {
    for (Lane& lane : lanes_) {
        if (lane.connection) { static_cast<void>(lane.connection.disconnect()); }
    }
    while (!lanes_disconnected()) { poll(); }
    static_cast<void>(control_.connection.disconnect());
    while (control_.connection.update() == ConnectionState::disconnecting) { poll(); }
}

Result<> Session::close() {
    alive_ = false;
    const auto connected = [&] {
        return control_.connection.update() == ConnectionState::established && control_.qp.state() == IBV_QPS_RTS;
    };
    if (!peer_left_ && connected()) {
        const std::string reason = outcome_ ? "" : outcome_.error().message().substr(0, sizeof(Message::body));
        send(Say::farewell, std::as_bytes(std::span{reason}));
        for (const Time limit = Clock::now() + farewell_limit; !peer_left_ && connected() && Clock::now() < limit;) {
            poll();
            lanes_disconnected();  // Answers the peer's disconnects.
        }
    }
    if (peer_left_) { hang_up(); }
    return outcome_;
}

}  // namespace rpdk::perf
