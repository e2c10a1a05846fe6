// The loops of rpdk-perf as an ordinary polling verbs program, which knows nothing of RPDK.
//
// usage: rpdk-verbs-perf server|client ADDRESS send_lat|send_bw|write_bw BYTES SECONDS

#include <fmt/core.h>
#include <rdma/rdma_cma.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <span>
#include <string>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::uint32_t depth = 1024;
constexpr std::uint32_t worth_inlining = 128;

void check(bool good, const char* what) {
    if (!good) { throw std::system_error{errno, std::generic_category(), what}; }
}

class Peer {
public:
    Peer(bool server, const char* address, std::uint32_t size) : memory_(size) {
        rdma_addrinfo hints{};
        hints.ai_flags = server ? RAI_PASSIVE : 0;
        hints.ai_port_space = RDMA_PS_TCP;
        rdma_addrinfo* found = nullptr;
        check(rdma_getaddrinfo(address, "7471", &hints, &found) == 0, "rdma_getaddrinfo");
        check(rdma_create_ep(&id_, found, nullptr, nullptr) == 0, "rdma_create_ep");
        rdma_freeaddrinfo(found);
        if (server) {
            check(rdma_listen(id_, 1) == 0, "rdma_listen");
            fmt::print(stderr, "listening\n");
            check(rdma_get_request(id_, &id_) == 0, "rdma_get_request");
        }
        create_queues();

        const Target ours{entry_.addr, region_->rkey};
        rdma_conn_param terms{&ours, sizeof ours, 1, 1, 0, 7, 7, 0, 0};
        check((server ? rdma_accept : rdma_connect)(id_, &terms) == 0, "connecting");
        if (!server) { std::memcpy(&theirs_, id_->event->param.conn.private_data, sizeof theirs_); }
    }

    /// A chain whose last request is signalled.
    [[nodiscard]] std::vector<ibv_send_wr> burst(ibv_wr_opcode opcode, std::size_t count) {
        std::vector<ibv_send_wr> chain(count);
        for (ibv_send_wr& request : chain) {
            request.next = &request != &chain.back() ? &request + 1 : nullptr;
            request.sg_list = &entry_;
            request.num_sge = 1;
            request.opcode = opcode;
            request.send_flags = entry_.length <= worth_inlining ? IBV_SEND_INLINE : 0;
            request.wr.rdma = {theirs_.address, static_cast<std::uint32_t>(theirs_.key)};
        }
        chain.back().send_flags |= IBV_SEND_SIGNALED;
        return chain;
    }

    void post(ibv_send_wr& first) {
        ibv_send_wr* refused = nullptr;
        check(ibv_post_send(id_->qp, &first, &refused) == 0, "ibv_post_send");
    }

    void post_receives(std::size_t count) {
        ibv_recv_wr* refused = nullptr;
        check(ibv_post_recv(id_->qp, &receives_[depth - count], &refused) == 0, "ibv_post_recv");
    }

    /// Nothing more once the peer has disconnected.
    std::span<const ibv_wc> poll() {
        const int count = ibv_poll_cq(cq_, static_cast<int>(completions_.size()), completions_.data());
        check(count >= 0, "ibv_poll_cq");
        connected_ = connected_ && (count == 0 || completions_[count - 1].status == IBV_WC_SUCCESS);
        return std::span{completions_}.first(connected_ ? count : 0);
    }

    void await_receive() {
        while (connected_ &&
               std::ranges::none_of(poll(), [](const ibv_wc& each) { return each.opcode == IBV_WC_RECV; })) {}
    }

    [[nodiscard]] bool connected() const { return connected_; }
    void disconnect() { check(rdma_disconnect(id_) == 0, "rdma_disconnect"); }

private:
    struct Target {
        std::uint64_t address;
        std::uint64_t key;
    };

    void create_queues() {
        region_ = ibv_reg_mr(id_->pd, memory_.data(), memory_.size(), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
        cq_ = ibv_create_cq(id_->verbs, 2 * depth, nullptr, nullptr, 0);
        check(region_ != nullptr && cq_ != nullptr, "creating a region and a CQ");
        ibv_qp_init_attr wanted{nullptr, cq_, cq_, nullptr, {depth, depth, 1, 1, worth_inlining}, IBV_QPT_RC, 0};
        check(rdma_create_qp(id_, nullptr, &wanted) == 0, "rdma_create_qp");
        entry_ = {reinterpret_cast<std::uintptr_t>(memory_.data()), static_cast<std::uint32_t>(memory_.size()),
                  region_->lkey};
        for (ibv_recv_wr& each : receives_) {
            each = {0, &each != &receives_.back() ? &each + 1 : nullptr, &entry_, 1};
        }
        post_receives(depth);
    }

    std::vector<std::byte> memory_;
    rdma_cm_id* id_ = nullptr;
    ibv_mr* region_ = nullptr;
    ibv_cq* cq_ = nullptr;
    ibv_sge entry_{};
    Target theirs_{};
    std::array<ibv_recv_wr, depth> receives_{};
    std::array<ibv_wc, 64> completions_{};
    bool connected_ = true;
};

/// Sends one message, signalling just often enough to keep the queue moving.
void send_one(Peer& peer, ibv_send_wr& request, std::uint64_t number) {
    request.send_flags = (request.send_flags & ~IBV_SEND_SIGNALED) | (number % 64 == 0 ? IBV_SEND_SIGNALED : 0);
    peer.post(request);
}

void serve(Peer& peer, bool echoes) {
    std::vector<ibv_send_wr> reply = peer.burst(IBV_WR_SEND, 1);
    for (std::uint64_t number = 0; peer.connected(); ++number) {
        if (echoes) {
            peer.await_receive();
            if (!peer.connected()) { return; }
            send_one(peer, reply[0], number);
            peer.post_receives(1);
        } else if (const std::size_t count = peer.poll().size(); count != 0) {
            peer.post_receives(count);
        }
    }
}

/// Returns the median, in microseconds.
double ping(Peer& peer, Clock::duration duration) {
    std::vector<ibv_send_wr> request = peer.burst(IBV_WR_SEND, 1);
    std::vector<Clock::duration> trips;
    trips.reserve(1 << 22);
    send_one(peer, request[0], 0);
    Clock::time_point sent = Clock::now();
    for (const auto end = sent + duration; sent < end && peer.connected();) {
        peer.await_receive();
        send_one(peer, request[0], trips.size() + 1);
        const Clock::time_point now = Clock::now();
        trips.push_back(now - std::exchange(sent, now));
        peer.post_receives(1);
    }
    peer.await_receive();
    peer.post_receives(1);
    check(peer.connected(), "a request failed");
    const auto median = trips.begin() + std::ssize(trips) / 2;
    std::nth_element(trips.begin(), median, trips.end());
    return std::chrono::duration<double, std::micro>{*median}.count();
}

/// Returns messages a second.
double stream(Peer& peer, ibv_wr_opcode opcode, std::uint32_t size, Clock::duration duration) {
    constexpr std::uint64_t bursts_in_flight = 4;
    std::vector<ibv_send_wr> burst = peer.burst(opcode, std::clamp((1U << 20) / size, 1U, 64U));
    std::uint64_t posted = 0;
    std::uint64_t completed = 0;
    const Clock::time_point start = Clock::now();
    Clock::time_point now = start;
    while (peer.connected() && (now - start < duration || completed != posted)) {
        for (; now - start < duration && posted - completed < bursts_in_flight; ++posted) { peer.post(burst[0]); }
        if (const std::size_t count = peer.poll().size(); count != 0) {
            completed += count;
            now = Clock::now();
        }
    }
    return static_cast<double>(completed * burst.size()) / std::chrono::duration<double>{now - start}.count();
}

void measure(Peer& peer, const std::string& test, std::uint32_t size, Clock::duration duration) {
    const auto run = [&](Clock::duration time) {
        return test == "send_lat" ? ping(peer, time)
                                  : stream(peer, test == "send_bw" ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, size, time);
    };
    run(duration / 4);
    const double figure = run(duration);
    check(peer.connected(), "a request failed");
    test == "send_lat"
        ? fmt::print("{{\"rtt_p50_us\": {}}}\n", figure)
        : fmt::print("{{\"mmsg_per_s\": {}, \"gbit_per_s\": {}}}\n", figure / 1e6, figure * size * 8 / 1e9);
    peer.disconnect();
}

}  // namespace

int main(int argc, char** argv) try {
    const std::vector<std::string> words{argv, argv + argc};
    const bool server = words.at(1) == "server";
    const auto size = static_cast<std::uint32_t>(std::stoul(words.at(4)));
    const std::chrono::duration<double> seconds{std::stod(words.at(5))};
    Peer peer{server, words[2].c_str(), size};
    server ? serve(peer, words[3] == "send_lat")
           : measure(peer, words[3], size, std::chrono::duration_cast<Clock::duration>(seconds));
    // DPDK's memif can crash a poller whose peer closes, and it is the client that has the result.
    if (server) { std::this_thread::sleep_for(std::chrono::seconds{1}); }
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "rpdk-verbs-perf: %s\n", error.what());
    return 1;
}
