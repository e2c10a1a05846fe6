// Moving data: every operation on every type of QP that has it.

#include <algorithm>
#include <array>
#include <cstring>

#include "fixture.hpp"

namespace rpdk::conformance {
namespace {

struct Operation {
    ibv_qp_type type;
    ibv_wr_opcode opcode;
};

std::string label(const Operation& operation) {
    return conformance::label(operation.type) + conformance::label(operation.opcode);
}

class Transfers : public FixtureFor<Operation> {
protected:
    void SetUp() override { NEEDS(type, opcode); }

    /// Moves `length` bytes into a blank sink, and checks the completions at both ends and every byte.
    void transfer(std::uint32_t length) {
        SCOPED_TRACE(testing::Message{} << length << " bytes");
        start(request(length));
        finish(length);
        EXPECT_TRUE(target().sink.holds_only(origin().sent(length), prefix));
    }

    SendRequest request(std::uint32_t length) {
        SendRequest made = near.request(opcode, length, (reads ? far.source : far.sink).remote());
        made.id = ++last_id;
        made.immediate = immediate;
        return made;
    }

    void start(const SendRequest& made) {
        target().sink.clear();
        if (takes_receive) { far.post_receive(last_id); }
        must(near.qp.post(made));
    }

    void finish(std::uint32_t length) {
        const ibv_wc done = near.expect(IBV_WC_SUCCESS);
        EXPECT_EQ(done.wr_id, last_id);
        EXPECT_EQ(done.qp_num, near.qp.number());
        EXPECT_EQ(done.opcode, reads ? IBV_WC_RDMA_READ : sends ? IBV_WC_SEND : IBV_WC_RDMA_WRITE);
        if (reads) {
            EXPECT_EQ(done.byte_len, length);
        } else if (takes_receive) {
            check_receive(length);
        } else if (length > 0) {
            await([&] { return far.sink.bytes()[length - 1] != blank; });
        }
    }

    void check_receive(std::uint32_t length) {
        const ibv_wc received = far.expect(IBV_WC_SUCCESS);
        EXPECT_EQ(received.wr_id, last_id);
        EXPECT_EQ(received.qp_num, far.qp.number());
        EXPECT_EQ(received.opcode, sends ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
        EXPECT_EQ(received.byte_len, prefix + length);
        EXPECT_EQ(received.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV), has_immediate ? IBV_WC_WITH_IMM : 0);
        if (has_immediate) { EXPECT_EQ(received.imm_data, immediate); }
        far.sink.store(Bytes(prefix, blank));
    }

    void transfer_sizes_around(std::uint32_t mtu) {
        for (const std::uint32_t packets : {0, 1, 2, 5}) {
            for (std::uint32_t length = std::max(packets * mtu, 4U) - 4; length <= packets * mtu + 4; ++length) {
                if (length <= longest()) { transfer(length); }
            }
        }
    }

    End& origin() { return reads ? far : near; }
    End& target() { return reads ? near : far; }
    [[nodiscard]] std::uint32_t port_mtu() const { return mtu_bytes(must(near.device.query_port()).active_mtu); }
    [[nodiscard]] std::uint32_t longest() const { return type == IBV_QPT_UD ? port_mtu() : End::memory_size; }

    static constexpr std::uint32_t immediate = 0x01020304;
    const ibv_qp_type type = GetParam().type;
    const ibv_wr_opcode opcode = GetParam().opcode;
    const bool reads = opcode == IBV_WR_RDMA_READ;
    const bool sends = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
    const bool has_immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    const bool takes_receive = sends || has_immediate;
    const std::uint32_t prefix = type == IBV_QPT_UD ? grh_bytes : 0;
    std::uint64_t last_id = 0xfedc'ba98'0000'0000;
};

TEST_P(Transfers, OfAwkwardSizes) {
    join(type);
    transfer_sizes_around(port_mtu());
    transfer(longest());
    EXPECT_TRUE(far.no_completion());
}

TEST_P(Transfers, AtEachPathMtu) {
    NEEDS(IBV_TRANSPORT_IB);
    for (int mtu = IBV_MTU_256; mtu <= must(near.device.query_port()).active_mtu; ++mtu) {
        SCOPED_TRACE(testing::Message{} << "ibv_mtu " << mtu);
        near.attributes.path_mtu = far.attributes.path_mtu = static_cast<ibv_mtu>(mtu);
        wire(type);
        transfer_sizes_around(mtu_bytes(near.attributes.path_mtu));
    }
}

TEST_P(Transfers, AcrossTheWrapOfThePsn) {
    NEEDS(IBV_TRANSPORT_IB);
    for (const std::uint32_t packets_left : {1, 2, 3, 4}) {
        near.attributes.sq_psn = (1U << 24) - packets_left;
        wire(type);
        for (int count = 0; count < 5; ++count) { transfer(std::min(3 * port_mtu(), longest())); }
    }
}

TEST_P(Transfers, OfNothingNeedNoKeys) {
    join(type);
    SendRequest empty = request(0);
    empty.local = {};
    empty.remote = {};
    start(empty);
    finish(0);
    transfer(8);
}

TEST_P(Transfers, ThroughTheLongestScatterList) {
    const std::uint32_t count = reads ? info().attributes.max_sge_rd : info().attributes.max_sge;
    near.config.max_send_sge = count;
    join(type);

    // Pieces of odd sizes in falling order of address, with gaps between them and an empty one among them.
    Memory& local = reads ? near.sink : near.source;
    const std::uint32_t stride = longest() / count;
    std::vector<ibv_sge> entries;
    std::uint32_t length = 0;
    for (std::uint32_t index = 0; index < count; ++index) {
        entries.push_back(local.slice((count - 1 - index) * stride, index == 1 ? 0 : stride - 1 - index % 7));
        length += entries.back().length;
    }
    SendRequest scattered = request(0);
    scattered.local = std::span<const ibv_sge>{entries};
    start(scattered);
    finish(length);

    Bytes gathered;
    for (const ibv_sge& entry : entries) {
        const auto piece = local.bytes(entry.addr - local.region.address(), entry.length);
        gathered.insert(gathered.end(), piece.begin(), piece.end());
        std::fill(piece.begin(), piece.end(), blank);
    }
    EXPECT_TRUE(reads ? same(gathered, far.sent(length)) : far.sink.holds_only(gathered, prefix));
    EXPECT_TRUE(near.sink.untouched());
}

TEST_P(Transfers, InlineCopyUnregisteredBytesWhenPosted) {
    near.config.max_inline = info().max_inline;
    near.config.max_send_sge = 2;
    join(type);
    for (const std::uint32_t length : {0U, std::min(7U, info().max_inline), std::min(info().max_inline, longest())}) {
        Bytes data(near.sent(length).begin(), near.sent(length).end());
        const std::array halves{inline_bytes(std::span{data}.first(length / 2)),
                                inline_bytes(std::span{data}.subspan(length / 2))};
        SendRequest copied = request(0);
        copied.flags = IBV_SEND_INLINE;
        copied.local = std::span<const ibv_sge>{halves};
        if (reads) {
            EXPECT_EQ(near.qp.post(copied), PostStatus::wrong_flags);
            continue;
        }
        far.sink.clear();
        if (takes_receive) { far.post_receive(last_id); }
        must(near.qp.enqueue(copied));
        std::fill(data.begin(), data.end(), blank);
        near.qp.submit();
        finish(length);
        EXPECT_TRUE(far.sink.holds_only(near.sent(length), prefix));
    }
}

INSTANTIATE_TEST_SUITE_P(, Transfers,
                         testing::ValuesIn<Operation>({{IBV_QPT_RC, IBV_WR_SEND},
                                                       {IBV_QPT_RC, IBV_WR_SEND_WITH_IMM},
                                                       {IBV_QPT_RC, IBV_WR_RDMA_WRITE},
                                                       {IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM},
                                                       {IBV_QPT_RC, IBV_WR_RDMA_READ},
                                                       {IBV_QPT_UC, IBV_WR_SEND},
                                                       {IBV_QPT_UC, IBV_WR_SEND_WITH_IMM},
                                                       {IBV_QPT_UC, IBV_WR_RDMA_WRITE},
                                                       {IBV_QPT_UC, IBV_WR_RDMA_WRITE_WITH_IMM},
                                                       {IBV_QPT_UD, IBV_WR_SEND},
                                                       {IBV_QPT_UD, IBV_WR_SEND_WITH_IMM}}),
                         by_label);

using Messages = FixtureFor<ibv_qp_type>;

TEST_P(Messages, AreScatteredOverTheirReceive) {
    NEEDS(GetParam());
    far.config.max_receive_sge = 3;
    join(GetParam());
    const std::uint32_t prefix = GetParam() == IBV_QPT_UD ? grh_bytes : 0;
    const std::uint32_t length = GetParam() == IBV_QPT_UD ? 256 : 9000;
    std::array parts{Memory{far.pd, 13}, Memory{far.pd, 100}, Memory{far.pd, 9000}};
    const std::array entries{parts[0].whole(), parts[1].whole(), parts[2].whole()};
    must(far.qp.post_receive({.local = std::span<const ibv_sge>{entries}}));
    EXPECT_EQ(near.perform(IBV_WR_SEND, length), IBV_WC_SUCCESS);
    EXPECT_EQ(far.expect(IBV_WC_SUCCESS).byte_len, prefix + length);

    Bytes gathered;
    for (Memory& part : parts) {
        gathered.insert(gathered.end(), part.bytes().begin(), part.bytes().end());
        EXPECT_TRUE(part.untouched_outside(0));
    }
    EXPECT_TRUE(same(std::span{gathered}.subspan(prefix, length), near.sent(length)));
    EXPECT_EQ(gathered[prefix + length], blank);
}

TEST_P(Messages, OfABurstArriveInOrder) {
    NEEDS(GetParam());
    join(GetParam());
    constexpr std::uint64_t count = 100;
    const std::uint32_t prefix = GetParam() == IBV_QPT_UD ? grh_bytes : 0;
    for (std::uint64_t id = 0; id < count; ++id) {
        must(far.qp.enqueue_receive({.id = id, .local = far.sink.slice(200 * id, 200)}));
    }
    far.qp.submit_receives();
    for (std::uint64_t id = 0; id < count; ++id) {
        must(near.qp.enqueue({.id = id, .local = near.source.slice(id, id), .destination = near.destination}));
    }
    near.qp.submit();
    for (std::uint64_t id = 0; id < count; ++id) {
        EXPECT_EQ(near.expect(IBV_WC_SUCCESS).wr_id, id);
        EXPECT_EQ(far.expect(IBV_WC_SUCCESS).wr_id, id);
        EXPECT_TRUE(same(far.sink.bytes(200 * id + prefix, id), near.source.bytes(id, id)));
    }
}

TEST_P(Messages, TakeOnlyTheOperationsOfTheirType) {
    NEEDS(GetParam());
    join(GetParam());
    const auto check = [&](ibv_wr_opcode opcode, bool allowed) {
        if (!supported(opcode)) { return; }
        EXPECT_EQ(near.qp.enqueue(near.request(opcode, 8, far.sink.remote())),
                  allowed ? PostStatus::ok : PostStatus::wrong_opcode)
            << conformance::label(opcode);
    };
    check(IBV_WR_RDMA_WRITE, GetParam() != IBV_QPT_UD);
    check(IBV_WR_RDMA_WRITE_WITH_IMM, GetParam() != IBV_QPT_UD);
    check(IBV_WR_RDMA_READ, GetParam() == IBV_QPT_RC);
    check(IBV_WR_ATOMIC_CMP_AND_SWP, GetParam() == IBV_QPT_RC);
    check(IBV_WR_ATOMIC_FETCH_AND_ADD, GetParam() == IBV_QPT_RC);
    EXPECT_NE(near.qp.enqueue({.opcode = IBV_WR_TSO}), PostStatus::ok);
}

INSTANTIATE_TEST_SUITE_P(, Messages, testing::Values(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD), by_label);

using Ordering = Fixture;

TEST_F(Ordering, AFenceHoldsARequestUntilTheReadBeforeItIsDone) {
    join();
    must(near.qp.enqueue(near.request(IBV_WR_RDMA_READ, End::memory_size, far.source.remote())));
    far.post_receive();
    must(near.qp.post({.flags = IBV_SEND_FENCE, .local = near.sink.whole()}));
    far.expect(IBV_WC_SUCCESS);
    EXPECT_TRUE(far.sink.holds_only(far.source.bytes()));
}

TEST_F(Ordering, AReadSeesTheWriteBeforeIt) {
    join();
    must(near.qp.enqueue(near.request(IBV_WR_RDMA_WRITE, 20000, far.sink.remote(3))));
    must(near.qp.post(near.request(IBV_WR_RDMA_READ, 20000, far.sink.remote(3))));
    EXPECT_EQ(near.expect(IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_WRITE);
    EXPECT_EQ(near.expect(IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_READ);
    EXPECT_TRUE(near.sink.holds_only(near.sent(20000)));
    EXPECT_TRUE(far.sink.holds_only(near.sent(20000), 3));
}

TEST_F(Ordering, ReadsBeyondTheDepthWaitTheirTurn) {
    near.options.initiator_depth = far.options.responder_resources = 2;
    join();
    SendRequest read{.opcode = IBV_WR_RDMA_READ};
    for (read.id = 0; read.id < 100; ++read.id) {
        read.local = near.sink.slice(300 * read.id, 300);
        read.remote = far.source.remote(300 * read.id);
        must(near.qp.enqueue(read));
    }
    near.qp.submit();
    for (std::uint64_t id = 0; id < 100; ++id) { EXPECT_EQ(near.expect(IBV_WC_SUCCESS).wr_id, id); }
    EXPECT_TRUE(near.sink.holds_only(far.sent(30000)));
}

class Atomics : public Fixture {
protected:
    void SetUp() override {
        NEEDS(Capability::atomics);
        join();
        far.sink.store(std::as_bytes(std::span{&initial, 1}), 8);
    }

    static std::uint64_t word(Memory& memory, std::size_t offset) {
        std::uint64_t value = 0;
        std::memcpy(&value, memory.bytes(offset).data(), sizeof value);
        return value;
    }

    /// Returns what the word held before.
    std::uint64_t apply(ibv_wr_opcode opcode, AtomicOperands operands) {
        SendRequest atomic = near.request(opcode, 8, far.sink.remote(8));
        atomic.atomic = operands;
        must(near.qp.post(atomic));
        const ibv_wc done = near.expect(IBV_WC_SUCCESS);
        EXPECT_EQ(done.opcode, opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
        EXPECT_EQ(done.byte_len, 8U);
        EXPECT_TRUE(far.sink.untouched_outside(8, 8));
        return word(near.sink, 0);
    }

    static constexpr std::uint64_t initial = 0x0102'0304'ffff'fffe;
};

TEST_F(Atomics, FetchAndAddCarriesAndWraps) {
    EXPECT_EQ(apply(IBV_WR_ATOMIC_FETCH_AND_ADD, {3}), initial);
    EXPECT_EQ(apply(IBV_WR_ATOMIC_FETCH_AND_ADD, {0 - initial}), initial + 3);
    EXPECT_EQ(word(far.sink, 8), 3U);
}

TEST_F(Atomics, CompareAndSwapSwapsOnlyOnAMatch) {
    EXPECT_EQ(apply(IBV_WR_ATOMIC_CMP_AND_SWP, {initial ^ 1ULL << 63, 5}), initial);
    EXPECT_EQ(apply(IBV_WR_ATOMIC_CMP_AND_SWP, {initial, 6}), initial);
    EXPECT_EQ(word(far.sink, 8), 6U);
}

TEST_F(Atomics, OfABurstEachApplyOnce) {
    SendRequest add = near.request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, far.sink.remote(8));
    for (std::uint64_t index = 0; index < 100; ++index) {
        add.local = near.sink.slice(8 * index, 8);
        must(near.qp.post(add));
    }
    for (std::uint64_t index = 0; index < 100; ++index) {
        near.expect(IBV_WC_SUCCESS);
        EXPECT_EQ(word(near.sink, 8 * index), initial + index);
    }
    EXPECT_EQ(word(far.sink, 8), initial + 100);
}

TEST_F(Atomics, TakeEightBytes) {
    for (const std::uint32_t length : {0, 4, 16}) {
        EXPECT_EQ(near.qp.post(near.request(IBV_WR_ATOMIC_FETCH_AND_ADD, length, far.sink.remote(8))),
                  PostStatus::atomic_length);
    }
}

using HeavyTransfers = Fixture;

TEST_F(HeavyTransfers, DeepQueuesOfLargeRequestsOnManyQpsPaceThemselves) {
    constexpr std::uint32_t size = 256 << 10;
    struct Pair {
        End client{rig().near};
        End server{rig().far};
        Memory source{client.pd, size};
        Memory remote{server.pd, size};
        Memory echo{client.pd, size};
    };
    std::array<Pair, 8> pairs;
    for (Pair& pair : pairs) {
        pair.source.store(pattern(size));
        connect(pair.client, pair.server);
    }
    for (auto& [client, server, source, remote, echo] : pairs) {
        for (int count = 0; count < 64; ++count) {
            must(client.qp.enqueue({.opcode = IBV_WR_RDMA_WRITE, .local = source.whole(), .remote = remote.remote()}));
            must(client.qp.post({.opcode = IBV_WR_RDMA_READ, .local = echo.whole(), .remote = remote.remote()}));
        }
    }
    for (Pair& pair : pairs) {
        for (int count = 0; count < 128; ++count) { pair.client.expect(IBV_WC_SUCCESS); }
        EXPECT_TRUE(pair.echo.holds_only(pair.source.bytes()));
    }
}

TEST_F(HeavyTransfers, TheLongestMessageIsSentAndReadBack) {
    const std::uint32_t size = info().max_message;
    const Buffer here = must(Buffer::allocate(size));
    const Buffer there = must(Buffer::allocate(size));
    const MemoryRegion local = must(near.pd.register_memory(here.bytes(), full_access()));
    const MemoryRegion remote = must(far.pd.register_memory(there.bytes(), full_access()));

    // The period is prime, so a packet in the wrong place shows.
    const Bytes period = pattern(1'000'003);
    for (std::size_t offset = 0; offset < size; offset += period.size()) {
        std::memcpy(here.data() + offset, period.data(), std::min(period.size(), size - offset));
    }
    join();
    must(far.qp.post_receive({.local = remote.slice(0, size)}));
    ASSERT_EQ(near.perform(SendRequest{.local = local.slice(0, size)}), IBV_WC_SUCCESS);
    EXPECT_EQ(far.expect(IBV_WC_SUCCESS).byte_len, size);
    ASSERT_TRUE(same(there.bytes(), here.bytes()));

    std::memset(here.data(), 0, size);
    const SendRequest read{.opcode = IBV_WR_RDMA_READ, .local = local.slice(0, size), .remote = remote.remote()};
    ASSERT_EQ(near.perform(read), IBV_WC_SUCCESS);
    EXPECT_TRUE(same(here.bytes(), there.bytes()));
}

}  // namespace
}  // namespace rpdk::conformance
