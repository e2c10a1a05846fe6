// Connections and processes that come and go.

#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <sstream>

#include "connections.hpp"

namespace rpdk::verbs_test {
namespace {

void cycle(std::uint16_t port, unsigned count) {
    for (unsigned round = 0; round < count; ++round) {
        Client client{port};
        client.exchange();
        client.disconnect();
    }
}

std::size_t heap_in_use() {
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

/// Bytes of private, writable mappings, less those that the heap has mapped.
std::size_t mapped_elsewhere() {
    std::size_t pages = 0;
    std::istringstream sizes{lines_of("/proc/self/statm").at(0)};
    for (int field = 0; field < 6; ++field) { sizes >> pages; }
    const struct mallinfo2 heap = mallinfo2();
    return pages * getpagesize() - heap.arena - heap.hblkhd;
}

TEST(Reconnecting, TenThousandTimesWithNoPauseLeavesMemoryAndDescriptorsFlat) {
    const Server server;
    const auto at_rest = [&] {
        Client client{server.port()};  // The server has dealt with all earlier events once it answers this.
        client.exchange();
        return std::tuple{Census::take(), heap_in_use(), mapped_elsewhere()};
    };
    cycle(server.port(), 100);
    const auto [census, heap, space] = at_rest();
    cycle(server.port(), sanitized ? 300 : 10'000);
    await([&, expected = census] { return std::get<Census>(at_rest()) == expected; });
    if (sanitized) { return; }  // They have an allocator of their own, and ASan finds leaks.

    // Ended connections are remembered for a time. A leak of one smallest block in each would exceed this.
    await([limit = heap + (256 << 10)] { return heap_in_use() < limit; });
    EXPECT_LT(mapped_elsewhere(), space + (16 << 20));
}

/// Hears the ports of Servers, until a 0. It tells when it has reached them all, and goes on until it is killed.
void pester() {
    std::list<Client> clients;
    while (const std::uint64_t port = parent.hear()) { clients.emplace_back(port).exchange(); }
    parent.tell();
    for (;;) {
        for (Client& client : clients) { client.exchange(); }
    }
}

void kill_while_busy(std::initializer_list<std::uint16_t> ports, const std::string& arguments = eal_arguments()) {
    const Child child{pester, arguments};
    for (const std::uint16_t port : ports) { child.tell(port); }
    child.tell(0);
    child.hear();
}

/// Each test is a process with a peer, which comes back as the same port whenever it is started again.
class TwoProcesses : public testing::Test {
protected:
    enum Side { server_side = 1, client_side };

    static std::string arguments_of(Side side) {
        const std::string number = std::to_string(side);
        if (on_shm()) { return eal_arguments().substr(0, eal_arguments().find(",lid=")) + ",lid=" + number; }
        return "--no-pci --vdev net_af_packet0,iface=veth" + number +
               " --vdev rdma_roce0,port=net_af_packet0,ip=192.0.2." + number + "/24";
    }

    static void run(Side side, Child::Role role) {
        if (on_shm()) {
            // The suffix makes it another fabric, where these LIDs are sure to be free.
            EXPECT_TRUE(Child(role, eal_arguments() + "pair,lid=" + std::to_string(side)).passes());
            return;
        }
        if (std::system("unshare --map-current-user --net true") != 0) { GTEST_SKIP() << "needs a network namespace"; }
        const char* const cable = "ip link add veth1 up type veth peer veth2 && ip link set veth2 up && exec \"$@\"";
        const Words launcher{"unshare", "--map-current-user", "--keep-caps", "--net", "sh", "-c", cable, "sh"};
        EXPECT_TRUE(Child(role, arguments_of(side), launcher).passes());
    }
};

TEST_F(TwoProcesses, ARestartedClientConnectsAtOnce) {
    run(server_side, [] {
        const Server server;
        for (int round = 0; round < 3; ++round) { kill_while_busy({server.port()}, arguments_of(client_side)); }
    });
}

TEST_F(TwoProcesses, ARestartedServerGetsItsPortAndItsClientsAtOnce) {
    run(client_side, [] {
        std::uint16_t port = 0;
        for (int round = 0; round < 3; ++round) {
            ServerProcess server{port, arguments_of(server_side)};
            port = server.port;
            if (on_shm()) { EXPECT_EQ(error_of(rdma_bind_addr(Channel{}.create_id(), Address{port})), EADDRINUSE); }
            Client client{port};
            client.exchange();
            server.kill();
        }
    });
}

TEST_F(TwoProcesses, AKilledPeerGivesOneDisconnectionAndFailsThePendingWork) {
    run(client_side, [] {
        ServerProcess server{0, arguments_of(server_side)};
        Client client{server.port};
        client.socket.post_receive(1);
        client.socket.post(IBV_WR_SEND, client.socket.store("the server has no receive"), {}, 2);
        server.kill();
        client.disconnect();

        std::set<std::uint64_t> failed;
        await([&] {
            ibv_wc any{};
            if (ibv_poll_cq(client.socket.cq, 1, &any) == 1 && any.status != IBV_WC_SUCCESS) {
                failed.insert(any.wr_id);
            }
            return failed.size() == 2;
        });
        EXPECT_TRUE(client.socket.no_completion());
        while (!client.channel.silent()) { EXPECT_EQ(client.channel.next().event, RDMA_CM_EVENT_TIMEWAIT_EXIT); }
    });
}

/// The names that the fabric's processes have outside themselves: sockets, and any file of shared memory.
std::multiset<std::string> public_names() {
    const std::string fabric = eal_arguments().substr(eal_arguments().rfind('=') + 1);
    std::multiset<std::string> names;
    for (const std::string& line : lines_of("/proc/net/unix")) { names.insert(line.substr(line.rfind(' ') + 1)); }
    names.merge(entries_of("/dev/shm"));
    std::erase_if(names, [&](const std::string& name) { return name.find(fabric) == std::string::npos; });
    return names;
}

TEST(ShmDeadPeer, AHundredTimesOverStallsNobodyAndLeavesNothingBehind) {
    ServerProcess first;
    ServerProcess second;
    std::array clients{Client{first.port}, Client{second.port}};
    for (Client& client : clients) { client.exchange(); }
    const auto holdings = [&] { return std::tuple{Census::take(), first.census(), second.census(), public_names()}; };
    const auto before = holdings();
    ASSERT_FALSE(public_names().empty());

    for (int round = 0; round < (sanitized ? 20 : 100); ++round) {
        std::atomic<bool> killed{false};
        in_threads(2, [&](unsigned self) {
            if (self == 0) {
                EXPECT_NO_THROW(kill_while_busy({first.port, second.port}));
                killed = true;
            }
            while (!killed) {
                for (Client& client : clients) { client.exchange(); }
                std::this_thread::sleep_for(1ms);
            }
        });
    }
    for (Client& client : clients) { client.exchange(); }
    EXPECT_NO_THROW(await([&] { return holdings() == before; }));
    EXPECT_EQ(holdings(), before);
    EXPECT_TRUE(first.stops());
    EXPECT_TRUE(second.stops());
}

}  // namespace
}  // namespace rpdk::verbs_test
