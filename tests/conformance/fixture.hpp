#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <rpdk/buffer.hpp>
#include <rpdk/device.hpp>

#include "../support/must.hpp"

namespace rpdk::conformance {

using namespace std::chrono_literals;
using testing::AssertionResult;
using Bytes = std::vector<std::byte>;

struct Host {
    Device device;
    IpAddress address;
};

/// What the command line gave. Both hosts have one driver, and may be one device.
struct Rig {
    Host near;
    Host far;
    IpAddress vacant;  ///< On their network, but nobody's.
};
const Rig& rig();
const DeviceInfo& info();

/// A group of the hosts' address family.
IpAddress multicast_group();

bool supported(Capability capability);
bool supported(ibv_transport_type transport);
bool supported(ibv_qp_type type);
bool supported(ibv_wr_opcode opcode);
bool supported(ibv_mw_type type);
bool all_supported(auto... needs) { return (supported(needs) && ...); }

/// The only way to skip a test: by what the device reports.
#define NEEDS(...) \
    if (!all_supported(__VA_ARGS__)) { GTEST_SKIP() << "needs " #__VA_ARGS__; }

template <class T>
Result<> outcome(const Result<T>& result) {
    return result ? Result<>{} : Failure{result.error()};
}

AssertionResult is_error(const Result<>& result, std::errc code);
template <class T>
AssertionResult refused(const Result<T>& result, std::errc code = std::errc::invalid_argument) {
    return is_error(outcome(result), code);
}

/// The worker, of each device, that this thread polls and gives its queues to.
inline thread_local unsigned own_worker = 0;

/// How long a test waits for what should happen. Only a failing test takes that long.
inline constexpr Duration patience = 20s;

/// Polls both hosts until `condition` holds. A device may do anything asynchronously, so tests never count turns.
void await(const std::function<bool()>& condition, Caller caller = {});

/// Polls both hosts for long enough that whatever was under way has happened.
void settle(Duration time = 10ms);

/// Takes one event about the object with this context. A port's events have none.
Event await_event(ibv_event_type type, const void* context, Caller caller = {});
bool no_event(ibv_event_type type, const void* context);

/// What memory holds until something is written to it. No pattern contains it.
inline constexpr std::byte blank{0xff};

/// Bytes that differ from place to place and from call to call.
Bytes pattern(std::size_t size);
AssertionResult same(std::span<const std::byte> actual, std::span<const std::byte> expected);
std::uint64_t address_of(const void* pointer);

/// Every right that the device can give a region.
unsigned full_access();

/// A blank region between blank guard bytes.
class Memory {
public:
    Memory(const ProtectionDomain& pd, std::size_t size, unsigned access = full_access());

    [[nodiscard]] std::span<std::byte> bytes(std::size_t offset = 0, std::size_t length = std::dynamic_extent);
    [[nodiscard]] ibv_sge slice(std::uint64_t offset, std::uint32_t length) const;
    [[nodiscard]] ibv_sge whole() const { return slice(0, region.length()); }
    [[nodiscard]] RemoteMemory remote(std::uint64_t offset = 0) const { return region.remote(offset); }

    void store(std::span<const std::byte> content, std::size_t offset = 0);
    void clear();

    /// Whether `content` is at `offset` and all else, guards included, is blank.
    [[nodiscard]] AssertionResult holds_only(std::span<const std::byte> content, std::size_t offset = 0) const;
    [[nodiscard]] AssertionResult untouched() const { return holds_only({}); }
    [[nodiscard]] AssertionResult untouched_outside(std::size_t offset, std::size_t length = std::dynamic_extent) {
        return holds_only(bytes(offset, length), offset);
    }

private:
    Bytes storage_;

public:
    MemoryRegion region;  // After the storage, so that it is deregistered first.
};

/// The attributes that the specification requires on the way from RESET to RTS, for the step into `state`.
unsigned required_attributes(ibv_qp_type type, ibv_qp_state state);

/// One QP with all that it needs. Its address is the context of its QP, CQ and connection.
struct End {
    static constexpr std::uint32_t memory_size = 32768;
    static constexpr std::uint32_t qkey = 0x11223344;

    explicit End(const Host& host);
    End(const End&) = delete;
    End& operator=(const End&) = delete;

    /// Ends the connection, and replaces the QP with a new one from `config`.
    void open(ibv_qp_type type = IBV_QPT_RC);

    /// Completes `attributes`, and for datagrams `destination`, with what names the peer.
    void aim_at(const End& peer);

    /// One step with the required attributes, and every step from RESET to `state`.
    void move_to(ibv_qp_state state, Caller caller = {});
    void bring_up(ibv_qp_state state = IBV_QPS_RTS, Caller caller = {});

    /// A request that sends from the start of `source`, or fetches into the start of `sink`.
    [[nodiscard]] SendRequest request(ibv_wr_opcode opcode, std::uint32_t length, RemoteMemory remote = {}) const;
    [[nodiscard]] std::span<const std::byte> sent(std::size_t length) { return source.bytes(0, length); }

    /// These post one request and return the status of its completion.
    ibv_wc_status perform(const SendRequest& request, Caller caller = {});
    ibv_wc_status perform(const BindRequest& request, Caller caller = {});
    ibv_wc_status perform(const FastRegisterRequest& request, Caller caller = {});
    ibv_wc_status perform(ibv_wr_opcode opcode, std::uint32_t length, RemoteMemory remote = {}, Caller caller = {});

    /// Offers the whole of `sink`.
    void post_receive(std::uint64_t id = 0, Caller caller = {});

    ibv_wc completion(Caller caller = {});
    ibv_wc expect(ibv_wc_status status, Caller caller = {});
    bool no_completion();

    void await_state(ibv_qp_state state, Caller caller = {}) const;
    void await_state(ConnectionState state, Caller caller = {});

    Device device;
    IpAddress address;
    Worker worker;
    ProtectionDomain pd;
    Memory source;  ///< Holds a pattern.
    Memory sink;
    CompletionQueue cq;
    QpConfig config;
    ibv_qp_attr attributes{};  ///< For a QP that is driven by hand.
    ConnectionOptions options;
    AddressHandle handle;
    Destination destination;
    QueuePair qp;
    Connection connection;
};

Connection await_request(Listener& listener, Caller caller = {});

/// Connects two RC QPs through a listener, opening those that are not open yet.
void connect(End& client, End& server, Caller caller = {});
void connect(End& client, End& server, Listener& listener, Caller caller = {});

/// Takes a port down for as long as it lives, which makes a dead peer.
class Outage {
public:
    explicit Outage(Device device);
    Outage(const Outage&) = delete;
    Outage& operator=(const Outage&) = delete;
    ~Outage();

private:
    Device device_;
};

void await_port(const Device& device, ibv_port_state state, Caller caller = {});

class Fixture : public testing::Test {
protected:
    Fixture();

    /// Opens a QP at each end and makes them ready to talk: by hand, or for join() in the way usual for the type.
    void wire(ibv_qp_type type, Caller caller = {});
    void join(ibv_qp_type type = IBV_QPT_RC, Caller caller = {});

    /// Sends a message and checks that it arrives.
    void deliver(End& from, End& to, std::uint32_t length = 64, Caller caller = {});

    End near{rig().near};
    End far{rig().far};
};

template <class Parameter>
class FixtureFor : public Fixture, public testing::WithParamInterface<Parameter> {};

/// Names for the instances of a test.
std::string label(ibv_qp_type type);
std::string label(ibv_wr_opcode opcode);
inline constexpr auto by_label = [](const auto& instance) { return label(instance.param); };

}  // namespace rpdk::conformance
