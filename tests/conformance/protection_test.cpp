// What keys, rights, ranges and domains forbid, what each end is told, and memory windows.

#include <array>
#include <tuple>

#include "fixture.hpp"

namespace rpdk::conformance {
namespace {

enum class Fault { wrong_key, revoked_key, other_domain, no_right, before_start, past_end, wrapping };

std::string label(Fault fault) {
    constexpr std::array names{"WrongKey",    "RevokedKey", "OtherDomain", "NoRight",
                               "BeforeStart", "PastEnd",    "Wrapping"};
    return names.at(static_cast<std::size_t>(fault));
}

const auto every_fault = testing::Values(Fault::wrong_key, Fault::revoked_key, Fault::other_domain, Fault::no_right,
                                         Fault::before_start, Fault::past_end, Fault::wrapping);

bool is_atomic(ibv_wr_opcode opcode) {
    return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

unsigned right_for(ibv_wr_opcode opcode) {
    if (is_atomic(opcode)) { return IBV_ACCESS_REMOTE_ATOMIC; }
    return opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
}

/// Memory, and references to it that have exactly one thing wrong.
class Target {
public:
    Target(const End& owner, Fault fault, unsigned rights, std::uint32_t length)
        : other_domain_{must(owner.device.create_pd())},
          memory{fault == Fault::other_domain ? other_domain_ : owner.pd, length,
                 fault == Fault::no_right ? full_access() & ~rights : full_access()},
          local{memory.whole()},
          remote{memory.remote()} {
        const std::uint64_t least_step = length == 8 ? 8 : 1;  // An atomic must stay aligned.
        switch (fault) {
            case Fault::wrong_key: local.lkey ^= 1, remote.key ^= 1; break;
            case Fault::revoked_key: memory.region.reset(); break;
            case Fault::before_start: local.addr -= least_step; break;
            case Fault::past_end: local.addr += least_step; break;
            case Fault::wrapping: local.addr = 0 - std::uint64_t{8}; break;
            default: break;
        }
        remote.address = local.addr;
    }

private:
    ProtectionDomain other_domain_;

public:
    Memory memory;
    ibv_sge local;
    RemoteMemory remote;
};

constexpr unsigned write_rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

class Faults : public FixtureFor<std::tuple<ibv_wr_opcode, Fault>> {
protected:
    void SetUp() override { NEEDS(opcode); }

    const ibv_wr_opcode opcode = std::get<0>(GetParam());
    const Fault fault = std::get<1>(GetParam());
    const std::uint32_t length = is_atomic(opcode) ? 8 : 9000;
};

std::string fault_label(const testing::TestParamInfo<Faults::ParamType>& instance) {
    return conformance::label(std::get<0>(instance.param)) + label(std::get<1>(instance.param));
}

using RemoteFaults = Faults;

TEST_P(RemoteFaults, FailBothEndsAndTouchNothing) {
    join();
    const Target target{far, fault, right_for(opcode), length};
    must(near.qp.enqueue(near.request(opcode, length, target.remote)));
    must(near.qp.post(near.request(IBV_WR_RDMA_WRITE, 8, far.sink.remote())));
    if (supported(IBV_TRANSPORT_IB)) {  // An iWARP WRITE is complete once it is sent.
        near.expect(IBV_WC_REM_ACCESS_ERR);
        near.expect(IBV_WC_WR_FLUSH_ERR);
    }
    EXPECT_EQ(await_event(IBV_EVENT_QP_ACCESS_ERR, &far).number, far.qp.number());
    near.await_state(IBV_QPS_ERR);
    far.await_state(IBV_QPS_ERR);
    EXPECT_TRUE(target.memory.untouched());
    EXPECT_TRUE(near.sink.untouched());
    EXPECT_TRUE(far.sink.untouched());
}

INSTANTIATE_TEST_SUITE_P(, RemoteFaults,
                         testing::Combine(testing::Values(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                                          IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD),
                                          every_fault),
                         fault_label);

using LocalFaults = Faults;

TEST_P(LocalFaults, FailTheRequesterAlone) {
    join();
    const bool fetches = opcode == IBV_WR_RDMA_READ || is_atomic(opcode);
    Target target{near, fault, write_rights, length};
    SendRequest request = near.request(opcode, length, (fetches ? far.source : far.sink).remote());
    request.local = target.local;
    far.post_receive();
    if (fault == Fault::no_right && !fetches) {
        EXPECT_EQ(near.perform(request), IBV_WC_SUCCESS) << "reading local memory needs no right";
        return;
    }
    EXPECT_EQ(near.perform(request), IBV_WC_LOC_PROT_ERR);
    near.await_state(IBV_QPS_ERR);
    // The first packets of a READ may land before a later one is found not to fit.
    EXPECT_TRUE(fault == Fault::past_end ? target.memory.untouched_outside(1) : target.memory.untouched());
    if (supported(IBV_TRANSPORT_IB)) { EXPECT_TRUE(far.no_completion()); }
}

INSTANTIATE_TEST_SUITE_P(, LocalFaults,
                         testing::Combine(testing::Values(IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                                          IBV_WR_ATOMIC_FETCH_AND_ADD),
                                          every_fault),
                         fault_label);

using ReceiveFaults = FixtureFor<Fault>;

TEST_P(ReceiveFaults, FailBothEnds) {
    join();
    const Target target{far, GetParam(), write_rights, 200};
    must(far.qp.post_receive({.id = 1, .local = target.local}));
    far.post_receive(2);
    const ibv_wc_status sent = near.perform(IBV_WR_SEND, 200);
    if (supported(IBV_TRANSPORT_IB)) { EXPECT_EQ(sent, IBV_WC_REM_OP_ERR); }
    EXPECT_EQ(far.expect(IBV_WC_LOC_PROT_ERR).wr_id, 1U);
    EXPECT_EQ(far.expect(IBV_WC_WR_FLUSH_ERR).wr_id, 2U);
    near.await_state(IBV_QPS_ERR);
    EXPECT_TRUE(target.memory.untouched());
}

INSTANTIATE_TEST_SUITE_P(, ReceiveFaults, every_fault, by_label);

using UnreliableFaults = FixtureFor<Fault>;

TEST_P(UnreliableFaults, DropTheWriteAndNothingElse) {
    NEEDS(Capability::uc);
    join(IBV_QPT_UC);
    const Target target{far, GetParam(), IBV_ACCESS_REMOTE_WRITE, 9000};
    EXPECT_EQ(near.perform(IBV_WR_RDMA_WRITE, 9000, target.remote), IBV_WC_SUCCESS);
    deliver(near, far);
    EXPECT_TRUE(target.memory.untouched());
}

INSTANTIATE_TEST_SUITE_P(, UnreliableFaults, every_fault, by_label);

using QpRights = FixtureFor<ibv_wr_opcode>;

TEST_P(QpRights, AreNeededBesideTheRegions) {
    NEEDS(IBV_TRANSPORT_IB, GetParam());
    far.attributes.qp_access_flags &= ~right_for(GetParam());
    wire(IBV_QPT_RC);
    EXPECT_EQ(near.perform(GetParam(), 8, far.sink.remote()), IBV_WC_REM_INV_REQ_ERR);
    await_event(IBV_EVENT_QP_REQ_ERR, &far);
    EXPECT_TRUE(far.sink.untouched());
}

INSTANTIATE_TEST_SUITE_P(, QpRights, testing::Values(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD),
                         by_label);

using Protection = Fixture;

TEST_F(Protection, AMessageLongerThanItsReceiveFailsBothEnds) {
    join();
    must(far.qp.post_receive({.local = far.sink.slice(0, 9000)}));
    const ibv_wc_status sent = near.perform(IBV_WR_SEND, 9001);
    if (supported(IBV_TRANSPORT_IB)) { EXPECT_EQ(sent, IBV_WC_REM_INV_REQ_ERR); }
    far.expect(IBV_WC_LOC_LEN_ERR);
    far.await_state(IBV_QPS_ERR);
    EXPECT_TRUE(far.sink.untouched_outside(0, 9000));
}

TEST_F(Protection, ARefusedWriteDeliversNoImmediate) {
    NEEDS(IBV_TRANSPORT_IB, Capability::write_immediate);
    join();
    far.post_receive();
    EXPECT_EQ(near.perform(IBV_WR_RDMA_WRITE_WITH_IMM, 8, far.sink.remote(End::memory_size)), IBV_WC_REM_ACCESS_ERR);
    EXPECT_NE(far.completion().status, IBV_WC_SUCCESS);
    EXPECT_TRUE(far.sink.untouched());
}

TEST_F(Protection, WorkBeforeAFaultCompletesFirst) {
    join();
    must(near.qp.enqueue(near.request(IBV_WR_RDMA_READ, 20000, far.source.remote())));
    must(near.qp.post({.local = near.source.slice(End::memory_size, 1)}));
    near.expect(IBV_WC_SUCCESS);
    near.expect(IBV_WC_LOC_PROT_ERR);
    EXPECT_TRUE(near.sink.holds_only(far.sent(20000)));
}

TEST_F(Protection, AMisalignedAtomicIsAnInvalidRequest) {
    NEEDS(Capability::atomics);
    join();
    EXPECT_EQ(near.perform(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, far.sink.remote(4)), IBV_WC_REM_INV_REQ_ERR);
    await_event(IBV_EVENT_QP_ACCESS_ERR, &far);
    EXPECT_TRUE(far.sink.untouched());
}

TEST_F(Protection, AnOrdinaryRegionCannotBeInvalidated) {
    NEEDS(Capability::invalidate);
    join();
    const SendRequest local{.opcode = IBV_WR_LOCAL_INV, .invalidate_key = far.sink.region.local_key()};
    EXPECT_EQ(far.perform(local), IBV_WC_MW_BIND_ERR);

    join();
    far.post_receive();
    must(near.qp.post({.opcode = IBV_WR_SEND_WITH_INV, .invalidate_key = far.sink.region.remote_key()}));
    EXPECT_NE(far.completion().status, IBV_WC_SUCCESS);
    near.completion();

    join();
    EXPECT_EQ(near.perform(IBV_WR_RDMA_READ, 8, far.sink.remote()), IBV_WC_SUCCESS);
}

/// A window onto bytes 1000 to 1999 of a region that has no remote rights of its own.
class WindowFixture : public Fixture {
protected:
    void open_window(ibv_mw_type type) {
        join();
        memory.emplace(far.pd, 3000, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
        memory->store(far.sent(1000), 1000);
        window = must(far.pd.allocate_window(type));
        bind = {.key = ibv_inc_rkey(window.key()),
                .region_key = memory->region.local_key(),
                .address = memory->region.address() + 1000,
                .length = 1000,
                .access = IBV_ACCESS_REMOTE_READ};
    }

    void must_bind() { ASSERT_EQ(far.perform(bind), IBV_WC_SUCCESS); }
    [[nodiscard]] RemoteMemory remote() const { return {bind.address, bind.key}; }
    ibv_wc_status read(RemoteMemory from, std::uint32_t length = 1000) {
        return near.perform(IBV_WR_RDMA_READ, length, from);
    }

    ibv_wc_status read_through_another_qp() {
        End client{rig().near};
        End server{rig().far};
        server.qp = must(far.pd.create_qp(server.config));
        connect(client, server);
        return client.perform(IBV_WR_RDMA_READ, 8, remote());
    }

    std::optional<Memory> memory;
    MemoryWindow window;
    BindRequest bind;
};

class Windows : public WindowFixture, public testing::WithParamInterface<ibv_mw_type> {
    void SetUp() override {
        NEEDS(GetParam());
        open_window(GetParam());
    }
};

TEST_P(Windows, GiveNoAccessUntilBound) {
    EXPECT_EQ(window.type(), GetParam());
    EXPECT_EQ(read({bind.address, window.key()}), IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Windows, GiveAccessToTheirRangeAndNoFurther) {
    bind.id = 5;
    must(far.qp.enqueue_bind(bind));
    far.qp.submit();
    const ibv_wc bound = far.expect(IBV_WC_SUCCESS);
    EXPECT_EQ(bound.wr_id, 5U);
    EXPECT_EQ(bound.opcode, IBV_WC_BIND_MW);
    EXPECT_EQ(read(remote()), IBV_WC_SUCCESS);
    EXPECT_TRUE(near.sink.holds_only(far.sent(1000)));
    EXPECT_EQ(read(remote() + 1), IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Windows, GiveOnlyTheirOwnRights) {
    bind.access = IBV_ACCESS_REMOTE_WRITE;
    must_bind();
    EXPECT_EQ(near.perform(IBV_WR_RDMA_WRITE, 1000, remote()), IBV_WC_SUCCESS);
    EXPECT_EQ(read(remote()), IBV_WC_REM_ACCESS_ERR);
    EXPECT_TRUE(memory->holds_only(near.sent(1000), 1000));
}

TEST_P(Windows, AreNoLocalKeys) {
    must_bind();
    EXPECT_EQ(far.perform(SendRequest{.local = ibv_sge{bind.address, 8, bind.key}}), IBV_WC_LOC_PROT_ERR);
}

TEST_P(Windows, EndWhenDestroyed) {
    must_bind();
    window.reset();
    EXPECT_EQ(read(remote()), IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Windows, EndWithTheirRegion) {
    must_bind();
    memory.reset();
    EXPECT_EQ(read(remote()), IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Windows, DoNotReachPastTheirRegion) {
    bind.length = 2001;
    EXPECT_EQ(far.perform(bind), IBV_WC_MW_BIND_ERR);
    far.await_state(IBV_QPS_ERR);
}

TEST_P(Windows, NeedARegionThatAllowsBinding) {
    const MemoryRegion region = must(far.pd.register_memory(memory->bytes(), IBV_ACCESS_LOCAL_WRITE));
    bind.region_key = region.local_key();
    EXPECT_EQ(far.perform(bind), IBV_WC_MW_BIND_ERR);
}

TEST_P(Windows, NeedAWritableRegionToBeWritable) {
    const MemoryRegion region = must(far.pd.register_memory(memory->bytes(), IBV_ACCESS_MW_BIND));
    bind.region_key = region.local_key();
    bind.access = IBV_ACCESS_REMOTE_WRITE;
    EXPECT_EQ(far.perform(bind), IBV_WC_MW_BIND_ERR);
}

TEST_P(Windows, StayInTheirDomain) {
    window = must(must(far.device.create_pd()).allocate_window(GetParam()));
    bind.key = ibv_inc_rkey(window.key());
    EXPECT_EQ(far.perform(bind), IBV_WC_MW_BIND_ERR);
}

TEST_P(Windows, ServeTheDomainIfOfType1AndElseOneQp) {
    must_bind();
    EXPECT_EQ(read_through_another_qp(), GetParam() == IBV_MW_TYPE_1 ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Windows, AreReboundWhileValidOnlyIfOfType1) {
    must_bind();
    bind.key = ibv_inc_rkey(bind.key);
    EXPECT_EQ(far.perform(bind), GetParam() == IBV_MW_TYPE_1 ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR);
}

TEST_P(Windows, AreInvalidatedOnlyIfOfType2) {
    NEEDS(Capability::invalidate);
    must_bind();
    EXPECT_EQ(far.perform(SendRequest{.opcode = IBV_WR_LOCAL_INV, .invalidate_key = bind.key}),
              GetParam() == IBV_MW_TYPE_2 ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR);
}

INSTANTIATE_TEST_SUITE_P(, Windows, testing::Values(IBV_MW_TYPE_1, IBV_MW_TYPE_2),
                         [](const auto& instance) { return "Type" + std::to_string(instance.param); });

using WindowKeys = WindowFixture;

TEST_F(WindowKeys, OfType1GoWithEachRebindAndWithABindOfNothing) {
    NEEDS(IBV_MW_TYPE_1);
    open_window(IBV_MW_TYPE_1);
    must_bind();
    const RemoteMemory stale = remote();
    bind.key = ibv_inc_rkey(bind.key);
    must_bind();
    EXPECT_EQ(read(remote()), IBV_WC_SUCCESS);
    EXPECT_EQ(read(stale), IBV_WC_REM_ACCESS_ERR);

    join();
    bind.length = 0;
    must_bind();
    EXPECT_EQ(read(remote(), 1), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(WindowKeys, OfType2GoWithThePeersInvalidationWhichFreesTheWindow) {
    NEEDS(IBV_MW_TYPE_2, Capability::invalidate);
    open_window(IBV_MW_TYPE_2);
    must_bind();
    const RemoteMemory stale = remote();
    far.post_receive();
    EXPECT_EQ(near.perform(SendRequest{.opcode = IBV_WR_SEND_WITH_INV, .invalidate_key = bind.key}), IBV_WC_SUCCESS);
    EXPECT_EQ(far.expect(IBV_WC_SUCCESS).invalidated_rkey, bind.key);

    bind.key = ibv_inc_rkey(bind.key);
    bind.access |= IBV_ACCESS_ZERO_BASED;
    must_bind();
    EXPECT_EQ(read({0, bind.key}), IBV_WC_SUCCESS);
    EXPECT_TRUE(near.sink.holds_only(far.sent(1000)));
    EXPECT_EQ(read({0, stale.key}), IBV_WC_REM_ACCESS_ERR);
}

}  // namespace
}  // namespace rpdk::conformance
