// Each way to register memory.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>
#include <set>

#include "fixture.hpp"

namespace rpdk::conformance {
namespace {

constexpr std::uint32_t page = 4096;

class Mapping {
public:
    Mapping(std::size_t size, int protection, int file = -1)
        : bytes{static_cast<std::byte*>(
                    mmap(nullptr, size, protection, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0)),
                size} {}
    Mapping(const Mapping&) = delete;
    Mapping& operator=(const Mapping&) = delete;
    ~Mapping() { munmap(bytes.data(), bytes.size()); }

    const std::span<std::byte> bytes;
};

class Regions : public Fixture {
protected:
    void SetUp() override { join(); }

    /// Fills far's memory with a WRITE, then has far send it back, which takes both keys and both directions.
    void round_trip(RemoteMemory remote, ibv_sge local) {
        ASSERT_EQ(near.perform(IBV_WR_RDMA_WRITE, local.length, remote), IBV_WC_SUCCESS);
        deliver(near, far);  // On iWARP, only a later message shows that a WRITE was placed.
        near.sink.clear();
        near.post_receive();
        ASSERT_EQ(far.perform(SendRequest{.local = local}), IBV_WC_SUCCESS);
        near.expect(IBV_WC_SUCCESS);
        EXPECT_TRUE(near.sink.holds_only(near.sent(local.length)));
    }

    void check(const MemoryRegion& region, std::span<std::byte> memory) {
        EXPECT_EQ(region.length(), memory.size());
        round_trip(region.remote(), region.slice(0, memory.size()));
        EXPECT_TRUE(same(memory, near.sent(memory.size())));
    }

    void check(std::span<std::byte> memory) {
        const MemoryRegion region = must(far.pd.register_memory(memory, full_access()));
        EXPECT_EQ(region.address(), address_of(memory.data()));
        check(region, memory);
    }

    ibv_wc_status read(RemoteMemory remote) { return near.perform(IBV_WR_RDMA_READ, 8, remote); }
};

TEST_F(Regions, OnTheHeapAtAnOddAddress) {
    Bytes memory(3 * page);
    check(std::span{memory}.subspan(3, 2 * page + 1));
}

TEST_F(Regions, OnTheStack) {
    std::array<std::byte, 777> memory{};
    check(memory);
}

TEST_F(Regions, OnABufferWhichComesZeroed) {
    const Buffer buffer = must(Buffer::allocate(5 * page));
    ASSERT_GE(buffer.size(), 5 * page);
    EXPECT_TRUE(same(buffer.bytes(), Bytes(buffer.size())));
    check(buffer.bytes().first(5 * page));
}

TEST_F(Regions, OnAMappedFileReachTheFile) {
    const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file{std::tmpfile(), std::fclose};
    ASSERT_TRUE(file);
    Bytes content(2 * page);
    ASSERT_EQ(ftruncate(fileno(file.get()), content.size()), 0);
    check(Mapping{content.size(), PROT_READ | PROT_WRITE, fileno(file.get())}.bytes);
    ASSERT_EQ(std::fread(content.data(), content.size(), 1, file.get()), 1U);
    EXPECT_TRUE(same(content, near.sent(content.size())));
}

TEST_F(Regions, OnReadOnlyMemoryCanOnlyBeRead) {
    const Mapping mapping{page, PROT_READ};
    EXPECT_TRUE(refused(far.pd.register_memory(mapping.bytes, IBV_ACCESS_LOCAL_WRITE), std::errc::bad_address));
    const MemoryRegion region = must(far.pd.register_memory(mapping.bytes, IBV_ACCESS_REMOTE_READ));
    EXPECT_EQ(near.perform(IBV_WR_RDMA_READ, page, region.remote()), IBV_WC_SUCCESS);
    EXPECT_TRUE(near.sink.holds_only(mapping.bytes));
}

TEST_F(Regions, AreRefusedOnMemoryThatIsNotAllThere) {
    const Mapping holed{3 * page, PROT_READ | PROT_WRITE};
    const Mapping forbidden{page, PROT_NONE};
    ASSERT_EQ(munmap(&holed.bytes[page], page), 0);
    for (const unsigned access : {0U, full_access()}) {
        for (const auto memory : {holed.bytes, holed.bytes.first(page + 1), forbidden.bytes}) {
            EXPECT_TRUE(refused(far.pd.register_memory(memory, access), std::errc::bad_address));
        }
    }
}

TEST_F(Regions, NeedLocalWriteForRemoteWriteAndAtomics) {
    EXPECT_TRUE(refused(far.pd.register_memory(far.sink.bytes(), IBV_ACCESS_REMOTE_WRITE)));
    EXPECT_TRUE(refused(far.pd.register_memory(far.sink.bytes(), IBV_ACCESS_REMOTE_ATOMIC)));
}

TEST_F(Regions, CanBeZeroBased) {
    Bytes memory(1000);
    const MemoryRegion region = must(far.pd.register_memory(memory, full_access() | IBV_ACCESS_ZERO_BASED));
    EXPECT_EQ(region.address(), 0U);
    check(region, memory);
    EXPECT_EQ(read({address_of(memory.data()), region.remote_key()}), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Regions, CanHaveAnAddressOfTheirOwn) {
    const Mapping mapping{2 * page, PROT_READ | PROT_WRITE};
    constexpr std::uint64_t address = 0xabcd'0000'0000'0000;
    const MemoryRegion region = must(far.pd.register_memory(mapping.bytes, full_access(), address));
    EXPECT_EQ(region.address(), address);
    check(region, mapping.bytes);
    EXPECT_TRUE(refused(far.pd.register_memory(mapping.bytes, 0, 0 - std::uint64_t{page}))) << "it would wrap";
}

TEST_F(Regions, MayOverlapAndEndApart) {
    Bytes memory(3 * page);
    MemoryRegion first = must(far.pd.register_memory(std::span{memory}.first(2 * page), full_access()));
    const MemoryRegion second = must(far.pd.register_memory(std::span{memory}.last(2 * page), full_access()));
    EXPECT_NE(first.remote_key(), second.remote_key());
    first.reset();
    check(second, std::span{memory}.last(2 * page));
}

TEST_F(Regions, DoNotReuseAKeyAtOnce) {
    std::set<std::uint32_t> keys;
    for (int round = 0; round < 100; ++round) {
        EXPECT_TRUE(keys.insert(must(far.pd.register_memory(far.sink.bytes(), full_access())).remote_key()).second);
    }
}

TEST_F(Regions, AreReregisteredOntoOtherMemory) {
    NEEDS(Capability::reregistration);
    Bytes other(500);
    Memory memory{far.pd, 100};
    must(memory.region.reregister({.memory = other}));
    check(memory.region, other);
    EXPECT_TRUE(memory.untouched());
    EXPECT_EQ(read({address_of(memory.bytes().data()), memory.region.remote_key()}), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Regions, AreReregisteredWithOtherRights) {
    NEEDS(Capability::reregistration);
    Memory memory{far.pd, 100, 0};
    must(memory.region.reregister({.access = full_access()}));
    check(memory.region, memory.bytes());
    must(memory.region.reregister({.access = IBV_ACCESS_LOCAL_WRITE}));
    EXPECT_EQ(read(memory.remote()), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Regions, AreReregisteredInAnotherDomain) {
    NEEDS(Capability::reregistration);
    const ProtectionDomain other = must(far.device.create_pd());
    Memory memory{other, 100};
    must(memory.region.reregister({.domain = &far.pd}));
    check(memory.region, memory.bytes());
    must(memory.region.reregister({.domain = &other}));
    EXPECT_EQ(read(memory.remote()), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Regions, StayAsTheyWereIfReregistrationFails) {
    NEEDS(Capability::reregistration);
    const Mapping forbidden{page, PROT_NONE};
    Memory memory{far.pd, 100};
    EXPECT_TRUE(refused(memory.region.reregister({.memory = forbidden.bytes}), std::errc::bad_address));
    EXPECT_TRUE(refused(memory.region.reregister({.access = IBV_ACCESS_REMOTE_WRITE})));
    check(memory.region, memory.bytes());
}

TEST_F(Regions, ForDmaAreLocalUnlessAskedOtherwise) {
    NEEDS(Capability::dma_regions);
    const std::uint64_t address = address_of(far.source.bytes().data());
    const MemoryRegion local = must(far.pd.register_dma());
    const MemoryRegion shared = must(far.pd.register_dma(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    round_trip({address, shared.remote_key()}, {address, 100, local.local_key()});
    EXPECT_TRUE(same(far.sent(100), near.sent(100)));
    EXPECT_EQ(read({address, local.remote_key()}), IBV_WC_REM_ACCESS_ERR);
}

/// Three pages out of order, used from 100 bytes into the first to 100 bytes short of the last one's end.
class PageLists : public Regions {
protected:
    void expect_scattered() {
        Bytes expected(arena.size());
        for (std::size_t index = 0; index < list.length; ++index) {
            const std::size_t position = list.address % page + index;
            expected[pages[position / page] - arena.data() + position % page] = near.source.bytes()[index];
        }
        EXPECT_TRUE(same(arena, expected));
    }

    const Buffer buffer = must(Buffer::allocate(6 * page));
    const std::span<std::byte> arena = buffer.bytes().first(6 * page);
    const std::array<std::byte*, 3> pages{&arena[4 * page], arena.data(), &arena[2 * page]};
    const PageList list{.pages = pages, .address = 0x7000'0000 + 100, .length = 3 * page - 200};
};

TEST_F(PageLists, MakeOneRangeOfScatteredPages) {
    NEEDS(Capability::page_list_regions);
    const MemoryRegion region = must(far.pd.register_pages(list, full_access()));
    EXPECT_EQ(region.address(), list.address);
    round_trip(region.remote(), region.slice(0, list.length));
    expect_scattered();
    EXPECT_EQ(read(region.remote(list.length - 7)), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(PageLists, AreRefusedIfMalformed) {
    NEEDS(Capability::page_list_regions);
    const std::array misaligned{arena.data() + 8};
    EXPECT_TRUE(refused(far.pd.register_pages({.pages = pages, .address = 1, .length = 3 * page}, 0)));
    EXPECT_TRUE(refused(far.pd.register_pages({.pages = pages, .page_size = 2048, .length = 1}, 0)));
    EXPECT_TRUE(refused(far.pd.register_pages({.pages = pages, .page_size = 3 * page, .length = 1}, 0)));
    EXPECT_TRUE(refused(far.pd.register_pages({.pages = misaligned, .length = 1}, 0)));
}

class FastRegions : public PageLists {
protected:
    void SetUp() override {
        NEEDS(Capability::fast_registration, Capability::invalidate);
        join();
        region = must(far.pd.allocate_fast_region(pages.size()));
        key = ibv_inc_rkey(region.remote_key());
    }

    [[nodiscard]] FastRegisterRequest registration() const {
        return {.id = 7, .key = key, .memory = list, .access = full_access() & ~IBV_ACCESS_MW_BIND};
    }
    [[nodiscard]] ibv_sge local() const { return {list.address, static_cast<std::uint32_t>(list.length), key}; }
    [[nodiscard]] RemoteMemory remote() const { return {list.address, key}; }
    [[nodiscard]] SendRequest invalidation() const { return {.opcode = IBV_WR_LOCAL_INV, .invalidate_key = key}; }

    MemoryRegion region;
    std::uint32_t key = 0;
};

TEST_F(FastRegions, GiveNoAccessUntilRegistered) { EXPECT_EQ(read(region.remote()), IBV_WC_REM_ACCESS_ERR); }

TEST_F(FastRegions, ServeTheRequestBehindTheirRegistration) {
    must(far.qp.enqueue_fast_register(registration()));
    must(far.qp.enqueue({.opcode = IBV_WR_RDMA_READ, .local = local(), .remote = near.source.remote()}));
    far.qp.submit();
    const ibv_wc registered = far.expect(IBV_WC_SUCCESS);
    EXPECT_EQ(registered.wr_id, 7U);
    EXPECT_EQ(registered.opcode, wc_fast_register);
    far.expect(IBV_WC_SUCCESS);
    expect_scattered();
}

TEST_F(FastRegions, AreInvalidatedAndRegisteredAgainUnderANewKey) {
    ASSERT_EQ(far.perform(registration()), IBV_WC_SUCCESS);
    must(far.qp.post(invalidation()));
    EXPECT_EQ(far.expect(IBV_WC_SUCCESS).opcode, IBV_WC_LOCAL_INV);

    const RemoteMemory stale = remote();
    key = ibv_inc_rkey(key);
    ASSERT_EQ(far.perform(registration()), IBV_WC_SUCCESS);
    round_trip(remote(), local());
    expect_scattered();
    EXPECT_EQ(read(stale), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(FastRegions, GiveNoAccessOnceInvalidated) {
    ASSERT_EQ(far.perform(registration()), IBV_WC_SUCCESS);
    EXPECT_EQ(read(remote()), IBV_WC_SUCCESS);
    ASSERT_EQ(far.perform(invalidation()), IBV_WC_SUCCESS);
    EXPECT_EQ(read(remote()), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(FastRegions, AreInvalidatedByThePeersSend) {
    ASSERT_EQ(far.perform(registration()), IBV_WC_SUCCESS);
    SendRequest send = near.request(IBV_WR_SEND_WITH_INV, 9000);
    send.invalidate_key = key;
    far.post_receive();
    ASSERT_EQ(near.perform(send), IBV_WC_SUCCESS);
    const ibv_wc received = far.expect(IBV_WC_SUCCESS);
    EXPECT_EQ(received.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
    EXPECT_EQ(received.invalidated_rkey, key);
    EXPECT_TRUE(far.sink.holds_only(near.sent(9000)));
    EXPECT_EQ(read(remote()), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(FastRegions, TakeNoWindows) {
    EXPECT_EQ(far.qp.enqueue_fast_register({.key = key, .memory = list, .access = IBV_ACCESS_MW_BIND}),
              PostStatus::wrong_flags);
}

// Verbs has kept the old name of what the specification now calls a memory management operation error.
TEST_F(FastRegions, AreNotRegisteredTwice) {
    ASSERT_EQ(far.perform(registration()), IBV_WC_SUCCESS);
    EXPECT_EQ(far.perform(registration()), IBV_WC_MW_BIND_ERR);
}

TEST_F(FastRegions, AreNotRegisteredFromAnotherDomain) {
    region = must(must(far.device.create_pd()).allocate_fast_region(pages.size()));
    key = region.remote_key();
    EXPECT_EQ(far.perform(registration()), IBV_WC_MW_BIND_ERR);
}

TEST_F(FastRegions, TakeNoMorePagesThanTheyWereAllocatedFor) {
    const std::vector<std::byte*> many(info().max_fast_region_pages, arena.data());
    EXPECT_EQ(far.qp.enqueue_fast_register({.key = key, .memory = {.pages = pages, .length = 3 * page + 1}}),
              PostStatus::bad_page_list);
    EXPECT_EQ(far.perform(FastRegisterRequest{.key = key, .memory = {.pages = many, .length = many.size() * page}}),
              IBV_WC_MW_BIND_ERR);
}

}  // namespace
}  // namespace rpdk::conformance
