// One message at a time, on each lane in turn. SEND and WRITE are answered in kind; READ and atomics answer themselves.

#include <atomic>

#include "pattern.hpp"
#include "traffic.hpp"

namespace rpdk::perf {
namespace {

constexpr std::uint64_t inbox = 0;

/// Either end of an exchange. Message n and its answer travel on lane n % qps.
class Player {
public:
    Player(Session& session, const Run& run, Flow sends, Flow receives)
        : session_{session},
          opcode_{session.plan().test().opcode},
          outbox_{session.plan().is_ping_pong() ? session.plan().outbox() : inbox},
          outgoing_{session, run, sends},
          incoming_{session, run, receives},
          request_{session.request(outbox_, inbox, run.size)},
          receive_{.local = session.region().slice(inbox, session.plan().largest)},
          marker_in_{reinterpret_cast<std::uint8_t&>(session.memory(inbox, run.size).back())},
          marker_out_{reinterpret_cast<std::uint8_t&>(session.memory(outbox_, run.size).back())},
          lane_{session.lanes().data()} {
        marker_in_ = 0;
        if (opcode_ != IBV_WR_SEND || run.index != 0) { return; }
        for (Lane& lane : session.lanes()) {  // They outlast the run.
            for (unsigned i = 0; i < standing_receives; ++i) { session.check(lane.qp.post_receive(receive_)); }
        }
    }

    /// The number of the message in play.
    [[nodiscard]] std::uint64_t message() const noexcept { return message_; }

    /// An atomic adds what turns the pattern of its message into that of the next.
    void compose() {
        if (opcode_ == IBV_WR_RDMA_READ) {
            session_.ask(Say::refill, message_);
        } else if (opcode_ == IBV_WR_ATOMIC_FETCH_AND_ADD) {
            request_.atomic.compare_add = incoming_.first_word(message_ + 1) - incoming_.first_word(message_);
        } else {
            outgoing_.fill(message_, outbox_);
        }
    }

    void send() {
        if (opcode_ == IBV_WR_RDMA_WRITE) { marker_out_ = Pattern::marker(message_); }
        const bool answered_in_kind = opcode_ == IBV_WR_SEND || opcode_ == IBV_WR_RDMA_WRITE;
        const bool signal = !answered_in_kind || ++lane_->unsignalled % signal_period == 0;
        request_.flags = (request_.flags & ~IBV_SEND_SIGNALED) | (signal ? IBV_SEND_SIGNALED : 0);

        PostStatus status = lane_->qp.post(request_);
        while (status == PostStatus::queue_full && session_.alive()) {  // The acknowledgements are late.
            session_.poll();
            status = lane_->qp.post(request_);
        }
        session_.check(status);
    }

    /// Polls once.
    [[nodiscard]] bool arrived() {
        if (opcode_ == IBV_WR_RDMA_WRITE) {
            // Any change will do, so that a corrupt marker is a mismatch and not a wait.
            session_.poll();
            const std::uint8_t marker = std::atomic_ref{marker_in_}.load(std::memory_order_acquire);
            return std::exchange(last_marker_, marker) != marker;
        }
        bool arrived = false;
        session_.poll([&](const ibv_wc& completion) {
            if (completion.opcode == IBV_WC_SEND) { return; }
            arrived = true;
            length_ = completion.byte_len;
        });
        return arrived;
    }

    void await() {
        while (!arrived() && session_.alive()) {}
    }

    void check() const {
        if (opcode_ == IBV_WR_SEND) { incoming_.check_length(message_, length_); }
        incoming_.check(message_, inbox);
    }

    /// Moves on to the next message, and returns the lane of the last.
    Lane& advance() noexcept {
        Lane& used = *lane_;
        ++message_;
        if (++lane_ == std::to_address(session_.lanes().end())) { lane_ = session_.lanes().data(); }
        return used;
    }

    void replace_receive(Lane& lane) {
        if (opcode_ == IBV_WR_SEND) { session_.check(lane.qp.post_receive(receive_)); }
    }

private:
    Session& session_;
    ibv_wr_opcode opcode_;
    std::uint64_t outbox_;
    Pattern outgoing_;
    Pattern incoming_;
    SendRequest request_;
    ReceiveRequest receive_;
    std::uint8_t& marker_in_;
    std::uint8_t& marker_out_;
    std::uint8_t last_marker_ = 0;
    std::uint32_t length_ = 0;
    Lane* lane_;
    std::uint64_t message_ = 0;
};

/// A round trip lasts from one send to the next, so that all bookkeeping is done while a message is under way.
void play_flat_out(Session& session, Player& player, Meter& meter) {
    player.send();
    Time sent = Clock::now();
    meter.start(sent);
    for (bool more = true; more;) {
        player.await();
        if (!session.alive()) { return; }
        Lane& used = player.advance();
        more = meter.running();
        if (more) { player.send(); }
        const Time now = Clock::now();
        meter.record(std::exchange(sent, now), now);
        player.replace_receive(used);
    }
}

/// The client's own work on the pattern is left out of the round trip.
void play_verified(Session& session, Player& player, Meter& meter) {
    meter.start(Clock::now());
    while (meter.running()) {
        player.compose();
        if (!session.alive()) { return; }
        const Time sent = Clock::now();
        player.send();
        player.await();
        const Time now = Clock::now();
        player.check();
        if (!session.alive()) { return; }
        meter.record(sent, now);
        player.replace_receive(player.advance());
    }
}

void answer_in_kind(Session& session, const Run& run) {
    Player player{session, run, Flow::to_client, Flow::to_server};
    const bool verify = session.plan().verify != 0;
    session.say(Say::ready);
    while (session.alive() && !session.hear(Say::finish)) {
        if (!player.arrived()) { continue; }
        if (verify) {
            player.check();
            player.compose();
            if (!session.alive()) { return; }
        }
        player.send();
        player.replace_receive(player.advance());
    }
}

void expose_memory(Session& session, const Run& run) {
    const Pattern pattern{session, run, Flow::to_client};
    const bool verify_atomics = session.plan().verify && session.plan().is_atomic();
    if (verify_atomics) { pattern.fill(0, inbox); }
    session.say(Say::ready);
    while (session.alive()) {
        session.poll();
        if (const auto message = session.hear(Say::refill)) {
            pattern.fill(*message, inbox);
            session.say(Say::ready);
        }
        if (const auto messages = session.hear(Say::finish)) {
            if (verify_atomics) { pattern.check(*messages, inbox); }  // The client never sees its last sum.
            return;
        }
    }
}

}  // namespace

void measure_latency(Session& session, const Run& run, Meter& meter) {
    Player player{session, run, Flow::to_server, Flow::to_client};
    session.ask(Say::start, run);
    if (session.plan().verify) {
        play_verified(session, player, meter);
    } else {
        play_flat_out(session, player, meter);
    }
    session.ask(Say::finish, player.message());
}

void serve_latency(Session& session, const Run& run) {
    if (session.plan().is_ping_pong()) {
        answer_in_kind(session, run);
    } else {
        expose_memory(session, run);
    }
    session.say(Say::ready);
}

}  // namespace rpdk::perf
