// Random work in both directions over a faulty wire, checked against a plain model of memory and completions.
// RPDK_SIM_SEEDS=N runs more seeds than the default.

#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <list>

#include "network.hpp"

namespace rpdk::sim {
namespace {

constexpr std::uint32_t requests_each_way = 40;
constexpr std::size_t arena_bytes = 1 << 21;

/// One end of a connection, and what it should come to. Each request gets fresh memory at both ends.
struct Player {
    explicit Player(const Device& device) : end{device, IBV_QPT_RC, 0, arena_bytes}, image(arena_bytes) {}

    /// The first word is the peer's counter. The gaps between the rest must stay zero.
    std::uint64_t allocate(std::uint32_t length) { return std::exchange(used, used + length + 3); }

    std::uint64_t allocate_filled(std::uint32_t length, Dice& dice) {
        const std::uint64_t offset = allocate(length);
        std::uint32_t state = dice.below(UINT32_MAX);
        for (std::uint64_t i = offset; i < offset + length; ++i) {
            image[i] = end.memory[i] = static_cast<std::byte>((state = state * 1664525 + 1013904223) >> 24);
        }
        return offset;
    }

    /// A range in up to three pieces, some of them empty.
    std::array<ibv_sge, 3> pieces(std::uint64_t offset, std::uint32_t length, Dice& dice) const {
        const std::uint32_t first = dice.below(length + 1);
        const std::uint32_t second = dice.below(length - first + 1);
        return {end.region.slice(offset, first), end.region.slice(offset + first, second),
                end.region.slice(offset + first + second, length - first - second)};
    }

    /// Memory that must be right by the time that a completion appears.
    struct Expected {
        std::uint64_t id;
        std::uint32_t length = 0;
        Player* owner = nullptr;
        std::uint64_t offset = 0;
        std::uint32_t immediate = 0;
    };

    End end;
    std::vector<std::byte> image;
    std::uint64_t used = 8;
    std::uint64_t counter_at_peer = 0;
    std::uint32_t posted = 0;
    std::deque<Expected> sends;
    std::deque<Expected> receives;
    std::size_t receives_posted = 0;  ///< Of those; the rest come late, so that the peer sees RNR NAKs.
    MemoryWindow window = must(end.pd.allocate_window(IBV_MW_TYPE_2));
    bool bound = false;
};

class Game {
public:
    Game(std::uint64_t seed, Faults faults) : network_{seed}, dice_{network_.dice} {
        network_.faults = faults;
        const bool long_psns = dice_.chance(0.2);
        const std::uint32_t window = 1U << dice_.below(9);
        const Device left = network_.add_host(window, long_psns);
        const Device right = network_.add_host(window, long_psns);
        for (std::uint32_t pairs = 1 + dice_.below(3); pairs != 0; --pairs) {
            auto& [a, b] = pairs_.emplace_back(left, right);
            join(a.end, b.end,
                 {.mtu = static_cast<ibv_mtu>(IBV_MTU_256 + dice_.below(5)),
                  .psn = 0 - dice_.below(500),
                  .reads = static_cast<std::uint8_t>(1 + dice_.below(16))});
        }
        network_.tap = [this](const Flight& flight) { return check_acks_advance(flight), true; };
    }

    void play() {
        ASSERT_TRUE(network_.run([this] { return step_all() || testing::Test::HasFailure(); })) << "it did not finish";

        // Late copies must change nothing.
        network_.run([this] { return step_all(), false; }, 2ms);
        for (const auto& [a, b] : pairs_) {
            for (const Player* player : {&a, &b}) {
                EXPECT_TRUE(player->end.memory == player->image);
                EXPECT_EQ(player->end.qp.state(), IBV_QPS_RTS);
            }
        }
    }

    [[nodiscard]] std::uint64_t count(std::string_view counter) const {
        return count_of(pairs_.front().first.end.device, counter) + count_of(pairs_.front().second.end.device, counter);
    }

private:
    bool step_all() {
        bool done = true;
        for (auto& [a, b] : pairs_) {
            done &= step(a, b);
            done &= step(b, a);
        }
        return done;
    }

    /// Returns whether this player has nothing left to do.
    bool step(Player& player, Player& peer) {
        if (player.posted < requests_each_way && dice_.chance(0.3)) {
            for (std::uint32_t burst = 1 + dice_.below(8); burst != 0 && player.posted < requests_each_way; --burst) {
                enqueue(player, peer);
            }
            player.end.qp.submit();
        }
        while (player.receives_posted < player.receives.size() && dice_.chance(0.2)) {
            const Player::Expected& next = player.receives[player.receives_posted++];
            const auto entries = player.pieces(next.offset, next.length, dice_);
            must(player.end.qp.post_receive({next.id, std::span<const ibv_sge>{entries}}));
        }
        player.end.poll();
        for (const ibv_wc& completion : std::exchange(player.end.completions, {})) { check(player, completion); }
        return player.posted == requests_each_way && player.sends.empty() && player.receives.empty();
    }

    void enqueue(Player& player, Player& peer) {
        const std::uint64_t id = ++player.posted;
        const bool signalled = id == requests_each_way || dice_.chance(0.5);
        SendRequest request{
            .id = id,
            .flags = (signalled ? unsigned{IBV_SEND_SIGNALED} : 0) | (dice_.chance(0.1) ? IBV_SEND_FENCE : 0)};
        const std::uint32_t kind = dice_.below(10);
        const Player::Expected expected = kind == 0  ? enqueue_key_operation(player, request)
                                          : kind < 3 ? enqueue_atomic(player, peer, request)
                                                     : enqueue_transfer(player, peer, request);
        if (signalled) { player.sends.push_back(expected); }
    }

    static Player::Expected enqueue_key_operation(Player& player, SendRequest request) {
        request.opcode = IBV_WR_LOCAL_INV;
        request.invalidate_key = player.window.key();
        const MemoryRegion& region = player.end.region;
        must(std::exchange(player.bound, !player.bound)
                 ? player.end.qp.enqueue(request)
                 : player.end.qp.enqueue_bind({request.id, request.flags, player.window.key(), region.local_key(),
                                               region.address(), 8, IBV_ACCESS_REMOTE_READ}));
        return {request.id};
    }

    /// Each finds the value that the one before left, so one that is applied twice or never shows in all that follow.
    Player::Expected enqueue_atomic(Player& player, Player& peer, SendRequest request) {
        const std::uint64_t result = player.allocate(8);
        const std::uint64_t before = player.counter_at_peer;
        player.counter_at_peer += 1 + dice_.below(1000);
        const bool add = dice_.chance(0.7);
        request.opcode = add ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP;
        request.atomic = {add ? player.counter_at_peer - before : before, player.counter_at_peer};
        request.local = player.end.region.slice(result, 8);
        request.remote = peer.end.region.remote();
        must(player.end.qp.enqueue(request));
        std::memcpy(&player.image[result], &before, 8);
        std::memcpy(peer.image.data(), &player.counter_at_peer, 8);
        return {request.id, 8, &player, result};
    }

    Player::Expected enqueue_transfer(Player& player, Player& peer, SendRequest request) {
        static constexpr std::array opcodes{IBV_WR_SEND,       IBV_WR_SEND_WITH_IMM,
                                            IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
                                            IBV_WR_RDMA_READ,  IBV_WR_RDMA_READ};
        static constexpr std::array<std::uint32_t, 5> limits{2, 64, 1000, 5000, 25000};
        request.opcode = opcodes[dice_.below(opcodes.size())];
        const std::uint32_t length =
            dice_.chance(0.2) ? 256U << dice_.below(7) : dice_.below(limits[dice_.below(limits.size())]);
        const bool read = request.opcode == IBV_WR_RDMA_READ;
        Player& source = read ? peer : player;
        Player& sink = read ? player : peer;
        const std::uint64_t from = source.allocate_filled(length, dice_);
        const std::uint64_t to = sink.allocate(length);
        std::copy_n(&source.image[from], length, &sink.image[to]);

        const auto entries = player.pieces(read ? to : from, length, dice_);
        request.local = std::span<const ibv_sge>{entries};
        request.remote = peer.end.region.remote(read ? from : to);
        if (!read && length <= 64 && dice_.chance(0.5)) { request.flags |= IBV_SEND_INLINE; }
        if (request.opcode == IBV_WR_SEND_WITH_IMM || request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
            request.immediate = 1 + dice_.below(UINT32_MAX);
        }
        must(player.end.qp.enqueue(request));
        if (!read && request.opcode != IBV_WR_RDMA_WRITE) {
            peer.receives.push_back({request.id, length, &sink, to, request.immediate});
        }
        return {request.id, length, &sink, to};
    }

    static void check(Player& player, const ibv_wc& completion) {
        ASSERT_EQ(completion.status, IBV_WC_SUCCESS) << "request " << completion.wr_id;
        const bool received = (completion.opcode & IBV_WC_RECV) != 0;
        auto& queue = received ? player.receives : player.sends;
        ASSERT_FALSE(queue.empty()) << "request " << completion.wr_id << " completed twice";
        const Player::Expected expected = queue.front();
        queue.pop_front();
        player.receives_posted -= received ? 1 : 0;
        EXPECT_EQ(completion.wr_id, expected.id);
        EXPECT_EQ(completion.byte_len, expected.length);
        EXPECT_EQ((completion.wc_flags & IBV_WC_WITH_IMM) != 0 ? completion.imm_data : 0, expected.immediate);
        if (expected.length != 0) {
            EXPECT_EQ(std::memcmp(&expected.owner->end.memory[expected.offset], &expected.owner->image[expected.offset],
                                  expected.length),
                      0)
                << "request " << completion.wr_id;
        }
    }

    void check_acks_advance(const Flight& flight) {
        const ib::Packet packet = flight.packet();
        if (packet.operation() != ib::Operation::ack ||
            ib::Aeth::kind.get(packet.extension<ib::Aeth>().word) != ib::Aeth::ack) {
            return;
        }
        const auto last = last_acks_.try_emplace({flight.to, packet.destination_qp()}, packet.sequence()).first;
        EXPECT_LT((packet.sequence() - std::exchange(last->second, packet.sequence())) & 0xffffff, 0x800000U);
    }

    Network network_;
    Dice& dice_;
    std::map<std::pair<IpAddress, std::uint32_t>, std::uint32_t> last_acks_;
    std::list<std::pair<Player, Player>> pairs_;
};

struct Weather {
    const char* name;
    Faults faults;
    std::vector<std::string_view> provokes;
};

class RandomWork : public testing::TestWithParam<Weather> {};

TEST_P(RandomWork, CompletesOnceInOrderWithTheRightData) {
    const char* const wanted = std::getenv("RPDK_SIM_SEEDS");
    std::map<std::string_view, std::uint64_t> seen;
    for (std::uint64_t seed = 1; seed <= (wanted != nullptr ? std::stoull(wanted) : 40) && !HasFailure(); ++seed) {
        SCOPED_TRACE("seed " + std::to_string(seed));
        Game game{seed, GetParam().faults};
        game.play();
        for (const std::string_view counter : GetParam().provokes) { seen[counter] += game.count(counter); }
    }
    for (const auto& [counter, total] : seen) { EXPECT_GT(total, 0U) << "nothing provoked " << counter; }
}

INSTANTIATE_TEST_SUITE_P(
    Wire, RandomWork,
    testing::Values(Weather{"clean", {}, {"retry_rnr"}},
                    Weather{
                        "light_loss", {.loss = 0.01}, {"retry_sequence_nak", "retry_missing_response", "retry_probe"}},
                    Weather{"heavy_loss", {.loss = 0.3}, {"tx_retransmits", "rx_duplicates"}},
                    Weather{"duplication", {.duplication = 0.3}, {"rx_duplicates", "rx_drop_stale_response"}},
                    Weather{"reordering", {.reordering = 0.2}, {"rx_drop_out_of_sequence"}},
                    Weather{"everything", {0.1, 0.1, 0.1}, {"tx_retransmits"}}),
    [](const auto& weather) { return weather.param.name; });

}  // namespace
}  // namespace rpdk::sim
