// A peer that breaks the rules, played by the test on the sockets and rings of its own devices.

#include <sys/mman.h>
#include <sys/wait.h>

#include <random>
#include <thread>

#include "fabric.hpp"
#include "ib/packet.hpp"
#include "shm/outlet.hpp"

namespace rpdk::shm {
namespace {

class Forged : public Fabric {
protected:
    Forged() { join(near, far); }

    static std::string scope() { return fmt::format("rpdk-shm/{}/{}", geteuid(), name()); }
    static Station station_of(const Device& device) { return Station::of(must(device.query_port()).lid, 0); }

    /// A second way into the far device, which claims to be from the near one.
    std::unique_ptr<Outlet> dial() {
        return must(Outlet::dial(scope(), station_of(near_device), station_of(far_device)));
    }

    void expect_cut_off(const Descriptor& socket) {
        EXPECT_TRUE(poll_until({&far}, [&] { return has_hung_up(socket); }));
    }

    /// Honest peers are none the worse.
    void TearDown() override {
        End client{near_device};
        End server{far_device};
        join(client, server);
        server.post_receive(8);
        must(to_result(client.qp.post(client.request(IBV_WR_SEND, 8, server))));
        ASSERT_TRUE(poll_until({&client, &server}, [&] { return !client.completions.empty(); }));
        EXPECT_EQ(client.completions[0].status, IBV_WC_SUCCESS);
    }

    End near{near_device};
    End far{far_device};
};

TEST_F(Forged, AnImpossibleLengthEndsTheRing) {
    const auto outlet = dial();
    outlet->writer().publish(max_record + 1, 0);
    expect_cut_off(outlet->socket);
    EXPECT_EQ(count_of(far_device, "rx_drop_malformed"), 1U);
}

TEST_F(Forged, ABadGreetingIsRefused) {
    const Note hello{.kind = Note::Kind::hello, .station = station_of(near_device)};
    Note newer = hello;
    ++newer.version;
    const Descriptor right = must(create_memory_file("right", sizeof(RingMemory)));
    const Descriptor small = must(create_memory_file("small", 4096));
    const Descriptor shrinkable{[] { return memfd_create("shrinkable", 0); }};
    ASSERT_EQ(ftruncate(shrinkable.get(), sizeof(RingMemory)), 0);

    for (const auto& [note, file] :
         std::initializer_list<std::pair<Note, int>>{{hello, -1},
                                                     {hello, small.get()},
                                                     {hello, shrinkable.get()},
                                                     {newer, right.get()},
                                                     {{.kind = Note::Kind::hello}, right.get()},
                                                     {{.kind = Note::Kind::question}, -1}}) {
        const Descriptor socket = connect_to(scope(), station_of(far_device));
        ASSERT_TRUE(send_note(socket, note, file));
        expect_cut_off(socket);
    }
}

TEST_F(Forged, EachRandomRecordIsACountedDrop) {
    const auto outlet = dial();
    std::mt19937 random{1};
    constexpr std::uint64_t count = 5000;
    for (std::uint64_t i = 0; i < count; ++i) {
        ASSERT_TRUE(poll_until({&far}, [&] { return outlet->writer().room(1) != 0; }));
        const std::uint32_t length = random() % (i % 8 == 0 ? max_record + 1 : 128);
        std::generate_n(outlet->writer().start(length), length, [&] { return static_cast<std::byte>(random()); });
        outlet->writer().publish(length, RingMemory::Slot::has_grh(random()));
    }
    ASSERT_TRUE(poll_until({&far}, [&] { return count_of(far_device, "rx_packets") == count; }));
    EXPECT_EQ(count_of(far_device, "rx_drop_malformed") + count_of(far_device, "rx_drop_unknown_qp"), count);
}

/// If the reader took a header from the ring twice, the second look could see the other value.
TEST_F(Forged, AHeaderThatChangesWhileItIsReadStaysInBounds) {
    constexpr std::uint32_t open_bytes = 64;
    const MemoryRegion window = must(far.pd.register_memory(std::span{far.memory}.first(open_bytes),
                                                            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    const auto outlet = dial();
    std::atomic<std::byte*> address_at{nullptr};
    const std::jthread meddler{[&](const std::stop_token& stop) {
        for (std::uint64_t turn = 0; !stop.stop_requested(); ++turn) {
            if (std::byte* const at = address_at) { store(at, Be64{window.address() + turn % 2 * open_bytes}); }
        }
    }};
    for (int round = 0; round < 2000; ++round) {
        const ib::BthFields bth{.opcode = ib::write_only, .pkey = 0xffff, .qp = far.qp.number(), .payload_bytes = 8};
        std::byte* const reth = bth.write(outlet->writer().start(bth.packet_bytes()));
        store(store(reth, ib::Reth{window.address(), window.remote_key(), 8}), UINT64_MAX);
        address_at = reth;
        const std::uint64_t received = count_of(far_device, "rx_packets");
        outlet->writer().publish(bth.packet_bytes(), 0);
        ASSERT_TRUE(poll_until({&near, &far}, [&] { return count_of(far_device, "rx_packets") != received; }));
        must(far.qp.modify({}, IBV_QP_STATE));
        far.ready(address_of(near_device), near.qp.number());
    }
    EXPECT_EQ(far.memory[0], std::byte{0xff});
    EXPECT_EQ(far.memory[open_bytes], std::byte{});
}

TEST_F(Forged, AnotherUsersProcessIsRefusedAtBothEnds) {
    if (geteuid() != 0) { GTEST_SKIP() << "only root can play two users"; }
    const std::string ours = scope();
    const Station station = station_of(far_device);
    const pid_t child = fork();
    if (child == 0) {
        constexpr uid_t nobody = 65534;
        _exit(setuid(nobody) == 0 && !connect_to(ours, station) && errno == EACCES ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_TRUE(poll_until({&far}, [&] { return count_of(far_device, "rx_drop_not_ours") == 1; }));
}

}  // namespace
}  // namespace rpdk::shm
