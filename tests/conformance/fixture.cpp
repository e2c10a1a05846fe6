#include "fixture.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <optional>
#include <random>

namespace rpdk::conformance {
namespace {

constexpr std::size_t guard_size = 256;
constexpr std::uint32_t default_cq_depth = 512;

/// Taken from the devices but not yet by the test. With one device for both ends, only the context tells them apart.
std::vector<Event> pending_events;

void collect_events() {
    for (const Host* host : {&rig().near, &rig().far}) {
        while (const auto event = host->device.next_event()) { pending_events.push_back(*event); }
    }
}

std::optional<Event> take_event(ibv_event_type type, const void* context) {
    collect_events();
    const auto found = std::find_if(pending_events.begin(), pending_events.end(),
                                    [&](const Event& event) { return event.type == type && event.context == context; });
    if (found == pending_events.end()) { return {}; }
    const Event event = *found;
    pending_events.erase(found);
    return event;
}

bool poll_until(const std::function<bool()>& condition, Duration time) {
    const std::array workers{must(rig().near.device.worker(own_worker)), must(rig().far.device.worker(own_worker))};
    const Time deadline = Clock::now() + time;
    while (!condition()) {
        if (Clock::now() > deadline) { return false; }
        for (const Worker& worker : workers) { worker.poll(); }
    }
    return true;
}

unsigned remote_rights() {
    return supported(Capability::atomics) ? access_remote : access_remote & ~IBV_ACCESS_REMOTE_ATOMIC;
}

ibv_qp_attr default_attributes(const Device& device) {
    ibv_qp_attr attributes{};
    attributes.port_num = 1;
    attributes.qkey = End::qkey;
    attributes.qp_access_flags = remote_rights();
    attributes.path_mtu = must(device.query_port()).active_mtu;
    attributes.sq_psn = 0x123456;
    attributes.max_rd_atomic = std::min(info().attributes.max_qp_init_rd_atom, info().attributes.max_qp_rd_atom);
    attributes.max_dest_rd_atomic = attributes.max_rd_atomic;
    attributes.min_rnr_timer = 5;  // 60 µs
    attributes.timeout = 17;       // 0.5 s
    attributes.retry_cnt = 7;
    attributes.rnr_retry = 7;
    return attributes;
}

}  // namespace

const DeviceInfo& info() { return rig().near.device.info(); }

IpAddress multicast_group() { return must(IpAddress::parse(rig().far.address.is_v4() ? "239.1.2.3" : "ff05::1:2:3")); }

bool supported(Capability capability) { return info().capabilities.has(capability); }
bool supported(ibv_transport_type transport) { return info().transport == transport; }

bool supported(ibv_qp_type type) {
    return type == IBV_QPT_RC || supported(type == IBV_QPT_UC ? Capability::uc : Capability::ud);
}

bool supported(ibv_mw_type type) {
    return supported(type == IBV_MW_TYPE_1 ? Capability::windows_type1 : Capability::windows_type2);
}

bool supported(ibv_wr_opcode opcode) {
    switch (opcode) {
        case IBV_WR_SEND_WITH_IMM: return supported(Capability::send_immediate);
        case IBV_WR_RDMA_WRITE_WITH_IMM: return supported(Capability::write_immediate);
        case IBV_WR_ATOMIC_CMP_AND_SWP:
        case IBV_WR_ATOMIC_FETCH_AND_ADD: return supported(Capability::atomics);
        case IBV_WR_SEND_WITH_INV:
        case IBV_WR_LOCAL_INV: return supported(Capability::invalidate);
        default: return true;
    }
}

AssertionResult is_error(const Result<>& result, std::errc code) {
    if (result) { return testing::AssertionFailure() << "the call succeeded"; }
    const Error& error = result.error();
    return AssertionResult{error.code == code && !error.cause.empty()} << std::make_error_code(error.code).message()
                                                                       << ": " << error.message();
}

void await(const std::function<bool()>& condition, Caller caller) {
    if (!poll_until(condition, patience)) { caller.give_up("waited in vain"); }
}

void settle(Duration time) {
    // A thread that lost its core for the whole time has still not polled.
    int turns = 0;
    const Time end = Clock::now() + time;
    await([&] { return ++turns > 100 && Clock::now() > end; });
}

Event await_event(ibv_event_type type, const void* context, Caller caller) {
    std::optional<Event> event;
    await([&] { return (event = take_event(type, context)).has_value(); }, caller);
    return *event;
}

bool no_event(ibv_event_type type, const void* context) {
    settle();
    return !take_event(type, context);
}

Bytes pattern(std::size_t size) {
    static std::atomic<unsigned> calls;
    std::minstd_rand random{++calls};
    Bytes bytes(size);
    std::generate(bytes.begin(), bytes.end(), [&] { return static_cast<std::byte>(random() % 255); });
    return bytes;
}

AssertionResult same(std::span<const std::byte> actual, std::span<const std::byte> expected) {
    if (actual.size() != expected.size()) {
        return testing::AssertionFailure() << actual.size() << " bytes instead of " << expected.size();
    }
    if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
        return testing::AssertionSuccess();
    }
    const auto [got, wanted] = std::mismatch(actual.begin(), actual.end(), expected.begin());
    return testing::AssertionFailure() << "byte " << got - actual.begin() << " is " << std::to_integer<int>(*got)
                                       << " instead of " << std::to_integer<int>(*wanted);
}

std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

unsigned full_access() {
    const bool windows = supported(IBV_MW_TYPE_1) || supported(IBV_MW_TYPE_2);
    return IBV_ACCESS_LOCAL_WRITE | remote_rights() | (windows ? IBV_ACCESS_MW_BIND : 0);
}

Memory::Memory(const ProtectionDomain& pd, std::size_t size, unsigned access)
    : storage_(size + 2 * guard_size, blank), region{must(pd.register_memory(bytes(), access))} {}

std::span<std::byte> Memory::bytes(std::size_t offset, std::size_t length) {
    return std::span{storage_}.subspan(guard_size, storage_.size() - 2 * guard_size).subspan(offset, length);
}

ibv_sge Memory::slice(std::uint64_t offset, std::uint32_t length) const { return region.slice(offset, length); }

void Memory::store(std::span<const std::byte> content, std::size_t offset) {
    std::copy(content.begin(), content.end(), bytes(offset).begin());
}

void Memory::clear() { std::fill(storage_.begin(), storage_.end(), blank); }

AssertionResult Memory::holds_only(std::span<const std::byte> content, std::size_t offset) const {
    Bytes expected(storage_.size(), blank);
    std::copy(content.begin(), content.end(), expected.data() + guard_size + offset);
    return same(storage_, expected) << ", counting " << guard_size << " guard bytes first";
}

unsigned required_attributes(ibv_qp_type type, ibv_qp_state state) {
    const auto connected = [&](unsigned mask) { return type != IBV_QPT_UD ? mask : 0; };
    const auto reliable = [&](unsigned mask) { return type == IBV_QPT_RC ? mask : 0; };
    switch (state) {
        case IBV_QPS_INIT:
            return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
        case IBV_QPS_RTR:
            return connected(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
                   reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
        case IBV_QPS_RTS:
            return IBV_QP_SQ_PSN |
                   reliable(IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT);
        default: return 0;
    }
}

End::End(const Host& host)
    : device{host.device},
      address{host.address},
      worker{must(device.worker(own_worker))},
      pd{must(device.create_pd())},
      source{pd, memory_size},
      sink{pd, memory_size},
      cq{must(worker.create_cq(default_cq_depth, this))},
      config{.send_cq = &cq, .signal_all = true, .context = this},
      attributes{default_attributes(device)},
      options{.context = this} {
    source.store(pattern(memory_size));
}

void End::open(ibv_qp_type type) {
    connection.reset();
    config.type = type;
    qp = must(pd.create_qp(config));
}

void End::aim_at(const End& peer) {
    attributes.ah_attr = must(device.path_to(peer.address));
    attributes.dest_qp_num = peer.qp.number();
    attributes.rq_psn = peer.attributes.sq_psn;
    if (qp.type() == IBV_QPT_UD) {
        handle = must(pd.create_address_handle(attributes.ah_attr));
        destination = handle.to(peer.qp.number(), peer.attributes.qkey);
    }
}

void End::move_to(ibv_qp_state state, Caller caller) {
    const bool resuming = state == IBV_QPS_RTS && qp.state() != IBV_QPS_RTR;
    attributes.qp_state = state;
    must(qp.modify(attributes, IBV_QP_STATE | (resuming ? 0 : required_attributes(qp.type(), state))), caller);
}

void End::bring_up(ibv_qp_state state, Caller caller) {
    for (const ibv_qp_state step : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
        if (step <= state) { move_to(step, caller); }
    }
}

SendRequest End::request(ibv_wr_opcode opcode, std::uint32_t length, RemoteMemory remote) const {
    const bool fetches =
        opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    return {.opcode = opcode,
            .local = (fetches ? sink : source).slice(0, length),
            .remote = remote,
            .atomic = {.compare_add = 1},
            .destination = destination};
}

ibv_wc_status End::perform(const SendRequest& request, Caller caller) {
    must(qp.post(request), caller);
    return completion(caller).status;
}

ibv_wc_status End::perform(const BindRequest& request, Caller caller) {
    must(qp.enqueue_bind(request), caller);
    qp.submit();
    return completion(caller).status;
}

ibv_wc_status End::perform(const FastRegisterRequest& request, Caller caller) {
    must(qp.enqueue_fast_register(request), caller);
    qp.submit();
    return completion(caller).status;
}

ibv_wc_status End::perform(ibv_wr_opcode opcode, std::uint32_t length, RemoteMemory remote, Caller caller) {
    return perform(request(opcode, length, remote), caller);
}

void End::post_receive(std::uint64_t id, Caller caller) {
    must(qp.post_receive({.id = id, .local = sink.whole()}), caller);
}

ibv_wc End::completion(Caller caller) {
    ibv_wc entry{};
    await([&] { return !cq.poll({&entry, 1}).empty(); }, caller);
    return entry;
}

ibv_wc End::expect(ibv_wc_status status, Caller caller) {
    const ibv_wc entry = completion(caller);
    if (entry.status != status) {
        caller.give_up(fmt::format("request {} completed with ibv_wc_status {} instead of {}", entry.wr_id,
                                   static_cast<int>(entry.status), static_cast<int>(status)));
    }
    return entry;
}

bool End::no_completion() {
    settle();
    ibv_wc entry{};
    return cq.poll({&entry, 1}).empty();
}

void End::await_state(ibv_qp_state state, Caller caller) const {
    await([&] { return must(qp.query()).qp_state == state; }, caller);
}

void End::await_state(ConnectionState state, Caller caller) {
    await([&] { return connection.update() == state; }, caller);
}

Connection await_request(Listener& listener, Caller caller) {
    std::optional<Connection> request;
    await([&] { return (request = listener.next_request()).has_value(); }, caller);
    return std::move(*request);
}

void connect(End& client, End& server, Listener& listener, Caller caller) {
    for (End* end : {&client, &server}) {
        if (!end->qp) { end->open(); }
    }
    client.connection = must(client.device.connect(client.qp, listener.local(), client.options), caller);
    server.connection = await_request(listener, caller);
    must(server.connection.accept(server.qp, server.options), caller);
    client.await_state(ConnectionState::established, caller);
    server.await_state(ConnectionState::established, caller);
}

void connect(End& client, End& server, Caller caller) {
    Listener listener = must(server.device.listen({server.address}), caller);
    connect(client, server, listener, caller);
}

void await_port(const Device& device, ibv_port_state state, Caller caller) {
    await([&] { return must(device.query_port()).state == state; }, caller);
}

Outage::Outage(Device device) : device_{std::move(device)} {
    must(device_.modify_port(1, {.enabled = false}));
    await_port(device_, IBV_PORT_DOWN);
}

Outage::~Outage() { EXPECT_TRUE(device_.modify_port(1, {.enabled = true})); }

Fixture::Fixture() {
    await_port(near.device, IBV_PORT_ACTIVE);
    await_port(far.device, IBV_PORT_ACTIVE);
    collect_events();
    pending_events.clear();
}

void Fixture::wire(ibv_qp_type type, Caller caller) {
    near.open(type);
    far.open(type);
    near.aim_at(far);
    far.aim_at(near);
    near.bring_up(IBV_QPS_RTS, caller);
    far.bring_up(IBV_QPS_RTS, caller);
}

void Fixture::join(ibv_qp_type type, Caller caller) {
    if (type != IBV_QPT_RC) { return wire(type, caller); }
    near.open();
    far.open();
    connect(near, far, caller);
}

void Fixture::deliver(End& from, End& to, std::uint32_t length, Caller caller) {
    const testing::ScopedTrace trace{caller.file, caller.line, fmt::format("delivering {} bytes", length)};
    const std::uint32_t prefix = to.qp.type() == IBV_QPT_UD ? grh_bytes : 0;
    to.sink.clear();
    to.post_receive(0, caller);
    must(from.qp.post(from.request(IBV_WR_SEND, length)), caller);
    EXPECT_EQ(from.expect(IBV_WC_SUCCESS, caller).opcode, IBV_WC_SEND);
    EXPECT_EQ(to.expect(IBV_WC_SUCCESS, caller).byte_len, prefix + length);
    to.sink.store(Bytes(prefix, blank));
    EXPECT_TRUE(to.sink.holds_only(from.sent(length), prefix));
}

std::string label(ibv_qp_type type) { return type == IBV_QPT_RC ? "Rc" : type == IBV_QPT_UC ? "Uc" : "Ud"; }

std::string label(ibv_wr_opcode opcode) {
    constexpr std::array names{"Write", "WriteImmediate", "Send", "SendImmediate", "Read", "CompareSwap", "FetchAdd"};
    return names.at(opcode);
}

}  // namespace rpdk::conformance
