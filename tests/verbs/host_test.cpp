// What the libraries leave as it was in the program that loads them. Each test has a fresh process.

#include <dlfcn.h>
#include <linux/capability.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include "connections.hpp"

namespace rpdk::verbs_test {
namespace {

std::string status_field(const std::string& thread, const std::string& name) {
    for (const std::string& line : lines_of("/proc/self/task/" + thread + "/status")) {
        if (line.starts_with(name + ":\t")) { return line.substr(name.size() + 2); }
    }
    throw std::runtime_error{"thread " + thread + " has no " + name};
}

/// Notes the threads that there are, to tell later ones from them.
class NewThreads {
public:
    NewThreads() {
        std::thread{[] {}}.join();  // TSan starts a thread of its own with the first.
        old_ = entries_of("/proc/self/task");
    }

    [[nodiscard]] std::set<std::string> list() const {
        std::set<std::string> threads = entries_of("/proc/self/task");
        std::erase_if(threads, [&](const std::string& thread) { return old_.contains(thread); });
        return threads;
    }

private:
    std::set<std::string> old_;
};

std::vector<std::string> settings_of_this_thread() {
    std::vector<std::string> settings;
    for (const char* const field : {"Name", "Umask", "Cpus_allowed", "SigBlk"}) {
        settings.push_back(status_field(std::to_string(gettid()), field));
    }
    for (int signal = 1; signal < SIGSYS; ++signal) {
        struct sigaction action {};
        sigaction(signal, nullptr, &action);
        settings.push_back(std::to_string(reinterpret_cast<std::uintptr_t>(action.sa_handler)));
    }
    return settings;
}

void use_a_device() {
    Pair pair;
    deliver(pair.near, pair.far);
}

TEST(Host, KeepsItsAffinityAndItsSignals) {
    const auto role = [] {
        for (const int signal : {SIGINT, SIGBUS, SIGPIPE, SIGALRM}) {
            std::signal(signal, [](int /*signal*/) {});
        }
        sigset_t blocked;
        sigemptyset(&blocked);
        sigaddset(&blocked, SIGUSR2);
        ok(pthread_sigmask(SIG_BLOCK, &blocked, nullptr));
        const std::vector<std::string> before = settings_of_this_thread();
        {
            const Server server;
            Client{server.port()}.exchange();
            EXPECT_EQ(settings_of_this_thread(), before);
        }
        use_a_device();
        EXPECT_EQ(settings_of_this_thread(), before);
    };
    EXPECT_TRUE(Child{role}.passes());
    EXPECT_TRUE(Child(role, eal_arguments() + " -l " + std::to_string(sched_getcpu())).passes());
}

TEST(Host, KeepsItsPlaceAmongItsOptions) {
    const auto role = [] {
        std::array<const char*, 6> words{"program", "-abc", "-d", "value", "rest", nullptr};
        const auto next = [&] { return getopt(words.size() - 1, const_cast<char**>(words.data()), "abcd:"); };
        opterr = 0;
        EXPECT_EQ(next(), 'a');
        use_a_device();
        EXPECT_EQ(opterr, 0);
        for (const char option : {'b', 'c', 'd'}) { EXPECT_EQ(next(), option); }
        use_a_device();
        EXPECT_STREQ(optarg, "value");
        EXPECT_EQ(next(), -1);
        EXPECT_EQ(optind, 4);
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST(Host, HasNoNewThreadUntilADeviceIsOpenedAndNoEalUnlessItNeedsOne) {
    const auto role = [] {
        const NewThreads threads;
        ibv_free_device_list(ibv_get_device_list(nullptr));
        EXPECT_THAT(threads.list(), testing::IsEmpty());
        const Pair pair;
        EXPECT_FALSE(threads.list().empty());
        const auto lcores = reinterpret_cast<unsigned (*)()>(dlsym(RTLD_DEFAULT, "rte_lcore_count"));
        EXPECT_EQ(lcores != nullptr && lcores() != 0, !on_shm());
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST(Host, HasOurThreadsOnlyOnTheCpusGivenAndDeafToSignals) {
    const auto role = [] {
        const std::string cpu = std::to_string(parent.hear());
        const NewThreads threads;
        Pair pair;
        const Channel channel;
        const Owned listener = channel.listen();
        deliver(pair.near, pair.far);
        ASSERT_FALSE(threads.list().empty());
        for (const std::string& thread : threads.list()) {
            SCOPED_TRACE(status_field(thread, "Name"));
            await([&] { return status_field(thread, "Cpus_allowed_list") == cpu; });  // It may not have run yet.
            const std::uint64_t blocked = std::stoull(status_field(thread, "SigBlk"), nullptr, 16);
            for (const int signal : {SIGINT, SIGTERM, SIGALRM, SIGUSR1, SIGCHLD}) {
                EXPECT_EQ(blocked >> (signal - 1) & 1, 1U) << signal;
            }
        }
    };
    const int cpu = sched_getcpu();
    Child child{role, eal_arguments() + " -l " + std::to_string(cpu)};
    child.tell(cpu);
    EXPECT_TRUE(child.passes());
}

TEST(Host, RegistersAGibibyteUnderASmallLimitOnLockedMemory) {
    const auto role = [] {
        rlimit limit{};
        ok(getrlimit(RLIMIT_MEMLOCK, &limit));
        limit.rlim_cur = limit.rlim_max = std::min<rlim_t>(limit.rlim_max, 8 << 20);
        ok(setrlimit(RLIMIT_MEMLOCK, &limit));
        __user_cap_header_struct self{_LINUX_CAPABILITY_VERSION_3, 0};
        std::array<__user_cap_data_struct, 2> no_capabilities{};  // Root would be exempt.
        ok(static_cast<int>(syscall(SYS_capset, &self, no_capabilities.data())));

        constexpr std::size_t size = std::size_t{1} << 30;
        const auto heap = std::make_unique_for_overwrite<char[]>(size);
        Pair pair;
        const Owned mr{ibv_reg_mr(pair.far.pd, heap.get(), size, full_access)};
        const char* const last = &heap[size - 4];
        pair.near.perform(IBV_WR_RDMA_WRITE, pair.near.store("last"),
                          {reinterpret_cast<std::uintptr_t>(last), mr->rkey});
        EXPECT_EQ(std::string(last, 4), "last");
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST(ShmHost, IsIdleWhileNothingArrives) {
    const auto role = [] {
        ServerProcess server;
        Client client{server.port};
        client.exchange();
        client.socket.post_receive();
        std::this_thread::sleep_for(200ms);
        const std::clock_t before = std::clock();
        std::this_thread::sleep_for(1s);
        EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);
        client.exchange();
        EXPECT_TRUE(server.stops());
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST(Fork, BeforeOpeningLeavesBothFreeToOpen) {
    const auto role = [] {
        EXPECT_EQ(ibv_fork_init(), 0);
        ibv_free_device_list(ibv_get_device_list(nullptr));
        EXPECT_TRUE(passes_in_fork(use_a_device));
        use_a_device();
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST(Fork, AfterOpeningLeavesTheParentsTrafficAlone) {
    const auto role = [] {
        Pair pair;
        pair.near.post(IBV_WR_SEND, pair.near.store("waiting"));
        ok(ibv_req_notify_cq(pair.far.cq, 0));
        EXPECT_TRUE(passes_in_fork([] {}));
        pair.far.post_receive();
        EXPECT_TRUE(readable(pair.far.channel->fd));
        EXPECT_EQ(pair.far.text(pair.far.completion().byte_len), "waiting");
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST(RoceFork, AfterOpeningTellsTheChildThatThePortIsTaken) {
    const auto role = [] {
        Pair pair;
        EXPECT_TRUE(passes_in_fork([] {
            testing::internal::CaptureStderr();
            EXPECT_EQ(open_device(), nullptr);
            EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::ContainsRegex("RPDK: .*fork"));
        }));
        deliver(pair.near, pair.far);
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST(ShmFork, AfterOpeningLetsTheChildOpenItsOwnDevice) {
    const auto role = [] {
        ServerProcess server;
        Client client{server.port};
        const std::uint16_t parents_lid = port_of(client.socket.context).lid;
        EXPECT_TRUE(passes_in_fork([&] {
            use_a_device();
            Client own{server.port};
            EXPECT_NE(port_of(own.socket.context).lid, parents_lid);
            own.exchange();
        }));
        client.exchange();
        EXPECT_TRUE(server.stops());
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST(Fork, LeavesTheParentsObjectsAndEventsToTheParent) {
    const auto role = [] {
        Pair pair;
        const Channel channel;
        const Owned id = channel.create_id();
        ok(rdma_resolve_addr(id, nullptr, Address{1}, patience.count()));
        EXPECT_TRUE(passes_in_fork([&] {
            rdma_cm_event* event = nullptr;
            EXPECT_EQ(error_of(rdma_get_cm_event(channel, &event)), EIO);
            ibv_sge data = pair.near.slice(0, 1);
            EXPECT_EQ(pair.near.post(Queues::request(IBV_WR_SEND, data)), EIO);
            EXPECT_EQ(rdma_destroy_id(id), 0);
            EXPECT_EQ(ibv_destroy_comp_channel(pair.near.channel), 0);
        }));
        channel.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST(Fork, LeavesAnUnusedChannelToTheChild) {
    const auto role = [] {
        const Channel channel;
        EXPECT_TRUE(passes_in_fork([&] { EXPECT_TRUE(channel.route_to(1)); }));
    };
    EXPECT_TRUE(Child{role}.passes());
}

TEST(ShmExit, LeavesConnectionsToTheProgramsOwnHandlers) {
    const ServerProcess server;
    Child child{[] {
        static std::optional<Client> client;
        std::atexit([] {
            client->exchange();
            client->disconnect();
            parent.tell(client->exchanges);
        });
        client.emplace(parent.hear());
    }};
    child.tell(server.port);
    EXPECT_EQ(child.hear(), 1U);
    EXPECT_TRUE(child.passes());
}

TEST(ShmFork, LeavesNoChildToKeepAKilledParentsConnectionsAlive) {
    Child child{[] {
        const Server server;
        parent.tell(server.port());
        parent.hear();
        if (fork() == 0) {
            parent.tell();
            readable(parent.descriptor, 2 * patience);  // Until the test ends, and hangs up.
            _exit(0);
        }
        pause();
    }};
    Client client(child.hear());
    client.exchange();
    child.tell();
    child.hear();
    child.kill();
    EXPECT_EQ(client.channel.next().event, RDMA_CM_EVENT_DISCONNECTED);
}

}  // namespace
}  // namespace rpdk::verbs_test
