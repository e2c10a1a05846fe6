#include "switch.hpp"

#include <rte_eal.h>
#include <rte_eth_ring.h>
#include <rte_mbuf.h>
#include <sched.h>

#include "support/reference_icrc.hpp"

namespace rpdk::roce {
namespace {

struct Port {
    std::array<rte_ring*, 4> in;
    std::array<rte_ring*, 4> out;
};

const Eal* running = nullptr;
std::array<Port, 2> ports;
rte_mempool* pool = nullptr;

void create_ports() {
    pool = rte_pktmbuf_pool_create("switch", 8191, 0, 0, 4608, SOCKET_ID_ANY);
    unsigned rings = 0;
    const auto make_ring = [&] { return rte_ring_create(std::to_string(++rings).c_str(), 512, SOCKET_ID_ANY, 0); };
    for (std::uint8_t index = 0; index < 2; ++index) {
        Port& port = ports[index];
        std::ranges::generate(port.in, make_ring);
        std::ranges::generate(port.out, make_ring);
        rte_eth_from_rings(std::to_string(index).c_str(), port.in.data(), 4, port.out.data(), 4, 0);
    }
}

/// Two lcores, which share whichever CPUs this process may use.
std::string two_lcores() {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    std::string cpus;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (CPU_ISSET(cpu, &allowed)) { cpus += (cpus.empty() ? "" : ",") + std::to_string(cpu); }
    }
    return "--lcores=(0,1)@(" + cpus + ")";
}

std::optional<Frame> take(rte_ring* ring) {
    void* pointer = nullptr;
    if (rte_ring_dequeue(ring, &pointer) != 0) { return std::nullopt; }
    auto* const buffer = static_cast<rte_mbuf*>(pointer);
    const auto* const data = rte_pktmbuf_mtod(buffer, const std::byte*);
    Frame frame{{data, data + buffer->data_len}};
    rte_pktmbuf_free(buffer);
    return frame;
}

}  // namespace

const Eal& eal() { return *running; }

void Frame::reseal() {
    const net::Frame frame = link();
    std::byte* const header = at(frame.payload);
    if (frame.type == net::ether_type_ipv4) {
        store(header + 10, Be16{0});
        store(header + 10, Be16{Checksum{}.add({header, 20}).value()});
    }
    std::byte* const icrc = &bytes[bytes.size() - 4];
    store(icrc, reference_icrc({header, icrc}, frame.type != ib::ether_type_roce));
}

Switched::~Switched() {
    devices.clear();
    for (const Port& port : ports) {
        for (unsigned queue = 0; queue < max_queues; ++queue) {
            while (take(port.in[queue]) || take(port.out[queue])) {}
        }
    }
    const auto check = [](rte_mempool* each, void* /*argument*/) {
        EXPECT_EQ(rte_mempool_in_use_count(each), 0U) << each->name;
    };
    rte_mempool_walk(check, nullptr);
}

Result<Device> Switched::try_open(unsigned port, const std::string& arguments) {
    return eal().open("rdma_roce0,port=net_ring_" + std::to_string(port) + "," + arguments);
}

Device Switched::open(unsigned port, const std::string& arguments, unsigned queues) {
    queues_[port] = queues;
    return devices.emplace_back(must(try_open(port, arguments + ",queues=" + std::to_string(queues))));
}

void Switched::forward() {
    for (unsigned from = 0; from < 2; ++from) {
        for (rte_ring* const ring : ports[from].out) {
            while (std::optional<Frame> frame = take(ring)) {
                carried.push_back(*frame);
                if (!tap || tap(*frame, 1 - from)) { inject(1 - from, *frame); }
            }
        }
    }
}

/// As RSS would: a flow stays on one queue, which has nothing to do with its QP's worker.
void Switched::inject(unsigned port, const Frame& frame) {
    const bool roce = frame.bytes.size() > 50 && frame.is_roce();
    const unsigned queue = (roce ? std::to_integer<unsigned>(frame.link().payload[21]) : ++next_queue_) % queues_[port];
    rte_mbuf* const buffer = rte_pktmbuf_alloc(pool);
    copy_bytes(reinterpret_cast<std::byte*>(rte_pktmbuf_append(buffer, static_cast<std::uint16_t>(frame.bytes.size()))),
               frame.bytes);
    if (rte_ring_enqueue(ports[port].in[queue], buffer) != 0) { rte_pktmbuf_free(buffer); }
}

void Switched::await(const std::function<bool()>& done, const std::vector<End*>& ends, Caller caller) {
    for (const Time deadline = Clock::now() + 20s; !done();) {
        if (Clock::now() > deadline) { caller.give_up("it never happened"); }
        for (const Device& device : devices) {
            for (unsigned index = 0; index < device.info().workers; ++index) { must(device.worker(index)).poll(); }
        }
        for (End* const end : ends) { end->poll(); }
        forward();
    }
}

void Switched::settle(const std::vector<End*>& ends) {
    await([turns = 0]() mutable { return ++turns > 20; }, ends);
}

ibv_wc Switched::complete(End& from, End& to, const SendRequest& request) {
    from.completions.clear();
    must(from.qp.post(request));
    await([&] { return !from.completions.empty(); }, {&from, &to});
    return from.completions.front();
}

std::pair<Connection, Connection> Switched::connect(End& client, End& server) {
    Listener listener = must(server.device.listen({}));
    Connection active = must(client.device.connect(client.qp, {address_of(server.device), listener.local().port}));
    std::optional<Connection> passive;
    await([&] { return (passive = listener.next_request()).has_value(); });
    must(passive->accept(server.qp));
    await([&] {
        return active.update() == ConnectionState::established && passive->update() == ConnectionState::established;
    });
    return {std::move(active), std::move(*passive)};
}

}  // namespace rpdk::roce

/// This program starts its own EAL, as an engine that embeds RPDK would.
int main(int argc, char** argv) {
    using namespace rpdk;
    testing::InitGoogleTest(&argc, argv);
    std::vector<std::string> words{argv[0],       roce::two_lcores(), "--no-huge", "-m1024",
                                   "--no-shconf", "--no-telemetry",   "--no-pci",  "--log-level=*:error"};
    std::vector<char*> pointers(words.size());
    std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
    if (rte_eal_init(static_cast<int>(pointers.size()), pointers.data()) < 0) { return 1; }
    roce::create_ports();

    const Result<Eal> eal = Eal::start(1, argv);
    if (!eal) { return std::puts(eal.error().message().c_str()), 1; }
    roce::running = &*eal;
    const int status = RUN_ALL_TESTS();
    rte_eal_cleanup();
    return status;
}
