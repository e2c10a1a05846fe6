#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <rpdk/buffer.hpp>
#include <rpdk/clock.hpp>
#include <rpdk/device.hpp>

#include "options.hpp"
#include "plan.hpp"

namespace rpdk::perf {

/// Set by Ctrl-C, and by the other signals that end a run.
inline std::atomic<bool> interrupted{false};

/// What the two ends tell each other, beside the traffic that is measured.
enum class Say : std::uint32_t {
    heartbeat,
    farewell,  ///< With the reason, if it is a failure. Whoever hears it disconnects.

    // From the client.
    start,   ///< A Run.
    refill,  ///< Put the message of this number where a READ will find it.
    finish,  ///< After this many round trips.
    result,  ///< A Measurement.

    // From the server.
    ready,        ///< Answers start, refill and finish.
    credit,       ///< The bursts below this number may be sent.
    last_credit,  ///< The same, and there will be no more.
    interrupt,
};

/// Text from the peer, up to its padding, made safe for a terminal.
[[nodiscard]] std::string printable(std::span<const std::byte> text);

/// One of the QPs that carry the test.
struct Lane {
    QueuePair qp{};
    Connection connection{};
    std::uint32_t unsignalled = 0;
};

/// One end of a test: its memory, its lanes, and one more QP over which the ends talk and watch each other. The first
/// failure sticks, so that a loop needs to ask only alive().
class Session {
public:
    static Result<Session> create(const Device& device, const Plan& plan, const Options& options);

    [[nodiscard]] const Plan& plan() const noexcept { return plan_; }
    [[nodiscard]] std::span<Lane> lanes() noexcept { return lanes_; }
    [[nodiscard]] Lane& control() noexcept { return control_; }
    [[nodiscard]] const MemoryRegion& region() const noexcept { return region_; }
    [[nodiscard]] std::span<std::byte> memory(std::uint64_t offset, std::uint32_t size) const noexcept {
        return memory_.subspan(offset, size);
    }

    /// Call it once control() is established.
    void meet(RemoteMemory peer_memory) noexcept;

    /// An unsignalled request of the test's kind, between an offset here and one at the peer.
    [[nodiscard]] SendRequest request(std::uint64_t local, std::uint64_t remote, std::uint32_t size) const noexcept;

    /// The memory of a SEND, or of its receive, whose arrival is all that matters.
    [[nodiscard]] ibv_sge notice() const noexcept { return slot(2 * control_depth, header_bytes); }

    /// One turn. `on_completion` gets the lanes' successful completions.
    template <class OnCompletion>
    void poll(OnCompletion&& on_completion) {
        for (const ibv_wc& completion : cq_.poll(completions_)) {
            if (completion.status == IBV_WC_SUCCESS && completion.wr_id < control_id) [[likely]] {
                on_completion(completion);
            } else {
                handle(completion);
            }
        }
        if (--polls_until_tick_ == 0) [[unlikely]] { tick(); }
    }
    void poll() {
        poll([](const ibv_wc&) {});
    }

    /// For long work between polls: lets the peer see that we are still here.
    void keep_alive();

    template <class Body = std::uint64_t>
    void say(Say what, const Body& body = {}) {
        static_assert(std::has_unique_object_representations_v<Body> && sizeof(Body) <= sizeof(Message::body));
        if (alive_) { send(what, std::as_bytes(std::span{&body, 1})); }
    }

    /// The newest message of that kind, if one came since the last call.
    template <class Body = std::uint64_t>
    std::optional<Body> hear(Say what) noexcept {
        auto& [unread, bytes] = heard_[static_cast<std::size_t>(what)];
        if (!unread) { return std::nullopt; }
        unread = false;
        Body body;
        __builtin_memcpy(static_cast<void*>(&body), bytes.data(), sizeof body);
        return body;
    }

    /// Says it, and waits for the server's `ready`.
    template <class Body>
    void ask(Say what, const Body& body) {
        say(what, body);
        await_ready();
    }
    void await_ready();

    /// The session fails unless this is called again before `deadline`.
    void expect_progress_by(Time deadline) noexcept { stall_deadline_ = deadline; }

    [[nodiscard]] bool alive() const noexcept { return alive_; }

    /// Whether Ctrl-C was pressed at either end.
    [[nodiscard]] bool stopping() const noexcept;

    void fail(Error error);
    void check(PostStatus status) {
        if (status != PostStatus::ok) [[unlikely]] { fail(to_result(status).error()); }
    }

    /// Tells the peer, disconnects, and returns the first failure of either end. Poll no more after it.
    Result<> close();

private:
    struct Message {
        // Wireshark takes a shorter SEND, or one that starts with a small number, for another protocol's, and broken.
        std::array<char, 12> tag{"rpdk-perf"};
        Say what{};
        std::array<std::byte, 240> body{};
    };
    static constexpr std::uint32_t header_bytes = offsetof(Message, body);

    struct Heard {
        bool unread = false;
        decltype(Message::body) body{};
    };

    static constexpr std::uint64_t control_id = std::uint64_t{1} << 63;
    static constexpr std::uint32_t control_depth = 64;

    Session(const Plan& plan, const Options& options) noexcept;
    Result<> create_queues(const Device& device, const ProtectionDomain& pd);

    [[nodiscard]] ibv_sge slot(std::uint64_t index, std::uint32_t length) const noexcept {
        return messages_region_.slice(index * sizeof(Message), length);
    }
    void send(Say what, std::span<const std::byte> body);
    void post_control_receive(std::uint64_t index);
    void handle(const ibv_wc& completion);
    void receive(const Message& message, std::uint32_t length);
    void tick();
    void watch_peer(Time now);
    bool lanes_disconnected();
    void hang_up();

    Plan plan_;
    bool server_;
    bool share_cpu_;
    std::string peer_;  ///< "the client" or "the server"

    Buffer buffer_;
    std::vector<std::byte> heap_;
    std::span<std::byte> memory_;    ///< In one of those.
    std::vector<Message> messages_;  ///< Those to receive, those to send, and the notice.
    MemoryRegion region_;
    MemoryRegion messages_region_;
    RemoteMemory peer_memory_{};
    std::uint32_t inline_limit_ = 0;

    Worker worker_;
    CompletionQueue cq_;
    Lane control_;
    std::vector<Lane> lanes_;
    std::array<ibv_wc, 64> completions_{};

    std::array<Heard, static_cast<std::size_t>(Say::interrupt) + 1> heard_{};
    std::uint64_t messages_sent_ = 0;
    std::uint64_t messages_delivered_ = 0;

    unsigned polls_until_tick_ = 1;
    Time next_watch_ = never;
    Time next_heartbeat_ = never;
    Time last_heard_{};
    Time stall_deadline_ = never;

    bool alive_ = true;
    bool peer_left_ = false;
    bool interrupt_passed_on_ = false;
    Result<> outcome_{};
};

}  // namespace rpdk::perf
