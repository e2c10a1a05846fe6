// A stream of bursts. Burst n travels on lane n % qps, with one doorbell and one completion.
//
// Plain WRITEs and READs ask nothing of the server. In every other case it opens each burst first, by posting receives
// and filling what is to be read, and gives credit for it: not every transport can wait for a missing receive. A
// verified burst of WRITEs or READs ends with a notice, a small SEND, which tells the server that it is over.

#include <limits>

#include "pattern.hpp"
#include "traffic.hpp"

namespace rpdk::perf {
namespace {

constexpr std::uint64_t unlimited = std::numeric_limits<std::uint64_t>::max();

/// What both ends know of a stream. Lanes overtake each other, so bursts may end out of order.
class Stream {
protected:
    Stream(Session& session, const Run& run)
        : session_{session},
          size_{run.size},
          opcode_{session.plan().test().opcode},
          verify_{session.plan().verify != 0},
          window_{session.plan().window(run.size)},
          pattern_{session, run, opcode_ == IBV_WR_RDMA_READ ? Flow::to_client : Flow::to_server},
          ended_(window_.bursts) {}

    [[nodiscard]] bool needs_credit() const noexcept { return verify_ || opcode_ == IBV_WR_SEND; }
    [[nodiscard]] QueuePair& qp_of(std::uint64_t burst) const noexcept {
        return session_.lanes()[burst % session_.lanes().size()].qp;
    }

    /// Verified messages have a slot each; the others all share one.
    [[nodiscard]] std::uint64_t offset_of(std::uint64_t message) const noexcept {
        return verify_ ? message % window_.messages() * size_ : 0;
    }

    template <class Visit>
    void for_each_message(std::uint64_t burst, Visit visit) const {
        for (std::uint64_t message = burst * window_.burst; message < (burst + 1) * window_.burst; ++message) {
            visit(message, offset_of(message));
        }
    }

    void fill(std::uint64_t burst) const {
        for_each_message(burst, [&](std::uint64_t message, std::uint64_t offset) { pattern_.fill(message, offset); });
    }
    void check(std::uint64_t burst) const {
        for_each_message(burst, [&](std::uint64_t message, std::uint64_t offset) { pattern_.check(message, offset); });
    }

    void end(std::uint64_t burst) {
        ended_[burst % window_.bursts] = true;
        for (; ended_[oldest_ % window_.bursts]; ++oldest_) { ended_[oldest_ % window_.bursts] = false; }
    }

    [[nodiscard]] bool window_has_room() const noexcept { return next_ < oldest_ + window_.bursts; }

    Session& session_;
    std::uint32_t size_;
    ibv_wr_opcode opcode_;
    bool verify_;
    Window window_;
    Pattern pattern_;
    std::uint64_t oldest_ = 0;         ///< All bursts before it have ended.
    std::uint64_t next_ = 0;           ///< To begin.
    std::uint64_t total_ = unlimited;  ///< Known towards the end.

private:
    std::vector<bool> ended_;
};

class Client : Stream {
public:
    Client(Session& session, const Run& run, Meter& meter)
        : Stream{session, run}, meter_{meter}, request_{session.request(0, 0, run.size)}, sent_(window_.bursts) {}

    void run() {
        meter_.start(now_ = Clock::now());
        while (session_.alive() && oldest_ < total_) {
            while (window_has_room() && next_ < std::min(credit_, total_) && session_.alive()) { post(next_++); }
            session_.poll([&](const ibv_wc& completion) { complete(completion.wr_id); });
            if (needs_credit()) { take_credit(); }
            if (!meter_.running() && !finishing_) { finish(); }
        }
        if (!needs_credit()) { session_.say(Say::finish); }
        session_.await_ready();
    }

private:
    void post(std::uint64_t burst) {
        QueuePair& qp = qp_of(burst);
        sent_[burst % window_.bursts] = now_;
        SendRequest last = verify_ ? enqueue_verified(qp, burst) : enqueue_plain(qp);
        if (!session_.alive()) { return; }  // The burst may be half filled.
        last.id = burst;
        last.flags |= IBV_SEND_SIGNALED;
        session_.check(qp.post(last));
    }

    // These two enqueue all of a burst but its last request, and return that.

    SendRequest enqueue_plain(QueuePair& qp) {
        for (std::uint32_t i = 1; i < window_.burst; ++i) { session_.check(qp.enqueue(request_)); }
        return request_;
    }

    SendRequest enqueue_verified(QueuePair& qp, std::uint64_t burst) {
        if (opcode_ != IBV_WR_RDMA_READ) { fill(burst); }
        std::optional<SendRequest> held;
        for_each_message(burst, [&](std::uint64_t /*message*/, std::uint64_t offset) {
            if (held) { session_.check(qp.enqueue(*held)); }
            held = session_.request(offset, offset, size_);
        });
        if (opcode_ == IBV_WR_SEND) { return *held; }
        session_.check(qp.enqueue(*held));

        // Unfenced, the notice would let the server refill what a READ has yet to fetch.
        return {.flags = opcode_ == IBV_WR_RDMA_READ ? unsigned{IBV_SEND_FENCE} : 0, .local = session_.notice()};
    }

    void complete(std::uint64_t burst) {
        if (verify_ && opcode_ == IBV_WR_RDMA_READ) { check(burst); }
        now_ = Clock::now();
        meter_.record(sent_[burst % window_.bursts], now_, window_.burst);
        end(burst);
    }

    void take_credit() {
        if (const auto credit = session_.hear(Say::credit)) {
            credit_ = *credit;
            now_ = Clock::now();
        }
        if (const auto total = session_.hear(Say::last_credit)) { credit_ = total_ = *total; }
    }

    /// All credit is used up, so that no receive is left over for a run of another size.
    void finish() {
        finishing_ = true;
        if (needs_credit()) {
            session_.say(Say::finish);
        } else {
            total_ = next_;
        }
    }

    Meter& meter_;
    SendRequest request_;
    std::vector<Time> sent_;
    Time now_{};  ///< When a burst last became possible.
    std::uint64_t credit_ = needs_credit() ? 0 : unlimited;
    bool finishing_ = false;
};

class Server : Stream {
public:
    Server(Session& session, const Run& run) : Stream{session, run} {}

    void run() {
        session_.say(Say::ready);
        while (session_.alive() && oldest_ < total_) {
            if (needs_credit() && total_ == unlimited) { give_credit(); }
            session_.poll([&](const ibv_wc& completion) { receive(completion); });
            if (session_.hear(Say::finish)) {
                total_ = next_;
                if (needs_credit()) { session_.say(Say::last_credit, total_); }
            }
        }
        session_.say(Say::ready);
    }

private:
    // A receive's id is the number of its message, and this bit marks the last of a burst.
    static constexpr std::uint64_t ends_burst = std::uint64_t{1} << 62;

    void give_credit() {
        while (window_has_room() && session_.alive()) { open(next_++); }
        if (next_ - credit_ >= (window_.bursts + 3) / 4) { session_.say(Say::credit, credit_ = next_); }
    }

    void open(std::uint64_t burst) {
        QueuePair& qp = qp_of(burst);
        const std::uint64_t last = (burst + 1) * window_.burst - 1;
        if (opcode_ == IBV_WR_SEND) {
            for_each_message(burst, [&](std::uint64_t message, std::uint64_t offset) {
                session_.check(qp.enqueue_receive({.id = message == last ? message | ends_burst : message,
                                                   .local = session_.region().slice(offset, size_)}));
            });
        } else {
            if (opcode_ == IBV_WR_RDMA_READ) { fill(burst); }
            session_.check(qp.enqueue_receive({.id = last | ends_burst, .local = session_.notice()}));
        }
        qp.submit_receives();
    }

    void receive(const ibv_wc& completion) {
        const std::uint64_t message = completion.wr_id & ~ends_burst;
        if (verify_ && opcode_ == IBV_WR_SEND) { pattern_.check_length(message, completion.byte_len); }
        if ((completion.wr_id & ends_burst) == 0) { return; }
        const std::uint64_t burst = message / window_.burst;
        if (verify_ && opcode_ != IBV_WR_RDMA_READ) { check(burst); }
        end(burst);
    }

    std::uint64_t credit_ = 0;
};

}  // namespace

void measure_bandwidth(Session& session, const Run& run, Meter& meter) {
    session.ask(Say::start, run);
    Client{session, run, meter}.run();
}

void serve_bandwidth(Session& session, const Run& run) { Server{session, run}.run(); }

}  // namespace rpdk::perf
