#include "handshake.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>

#include "print.hpp"

namespace rpdk::perf {
namespace {

using namespace std::chrono_literals;

/// The server makes its memory resident before it answers, and a virtual machine can be this slow about it.
constexpr Duration allocation_per_byte = 8ns;

/// A NIC takes seconds to bring its link up.
constexpr std::chrono::seconds link_limit = 10s;
constexpr Duration link_wait_worth_telling = 500ms;

constexpr std::uint8_t device_port = 1;

/// The private data of each request and each acceptance, in x86 byte order.
struct Hello {
    static constexpr std::array<char, 8> this_version{'r', 'p', 'd', 'k', 'p', 'f', '0', '1'};

    std::array<char, 8> version = this_version;
    std::uint64_t address = 0;
    std::uint32_t key = 0;
    std::uint32_t token = 0;  ///< Tells a client's lanes from another's.
    std::uint32_t is_lane = 0;
    Plan plan{};

    static Hello from(const Session& session, std::uint32_t token) {
        const RemoteMemory memory = session.region().remote();
        return {.address = memory.address, .key = memory.key, .token = token, .plan = session.plan()};
    }

    static std::optional<Hello> read(const Connection& connection) {
        const std::span<const std::byte> data = connection.private_data();
        Hello hello;
        if (data.size() < sizeof hello) { return std::nullopt; }
        std::memcpy(static_cast<void*>(&hello), data.data(), sizeof hello);
        return hello.version == this_version ? std::optional{hello} : std::nullopt;
    }

    [[nodiscard]] ConnectionOptions options() const { return {.private_data = std::as_bytes(std::span{this, 1})}; }
};
static_assert(std::has_unique_object_representations_v<Hello> && sizeof(Hello) <= 56);

/// A turn for an end that only waits. DPDK's memif can crash a poller whose peer closes, and rarely hits one asleep.
void poll_and_sleep(const Worker& worker) {
    worker.poll();
    std::this_thread::sleep_for(1ms);
}

Result<> check_not_own(const Device& device, const IpAddress& server) {
    const int gids = RPDK_TRY(device.query_port(device_port)).gid_tbl_len;
    for (int index = 0; index < gids; ++index) {
        const Result<ibv_gid_entry> entry = device.query_gid(device_port, index);
        if (entry && IpAddress::from_gid(entry->gid) == server) {
            return invalid(fmt::format("{} is this device's own address", server.str()),
                           "give each end a different ip=, and --connect the server's");
        }
    }
    return {};
}

Result<> await_link(const Device& device) {
    const Worker worker = RPDK_TRY(device.worker());
    const Time start = Clock::now();
    bool told = false;
    while (RPDK_TRY(device.query_port(device_port)).state != IBV_PORT_ACTIVE) {
        if (interrupted) { return fail(std::errc::interrupted, "interrupted while waiting for the link"); }
        const Duration waited = Clock::now() - start;
        if (waited > link_limit) {
            return fail(std::errc::network_down,
                        fmt::format("the link of {} is still down after {} s", device.info().name, link_limit.count()),
                        "check the cable and the port at its other end, and that port= names the right one");
        }
        if (waited > link_wait_worth_telling && !std::exchange(told, true)) {
            print(stderr, "waiting for the link of {}\n", device.info().name);
        }
        poll_and_sleep(worker);
    }
    return {};
}

/// A rejection by rpdk-perf carries its reason as text.
Error connection_error(const Connection& connection) {
    const std::string reason = printable(connection.private_data());
    if (connection.error().code != std::errc::connection_refused || reason.empty()) { return connection.error(); }
    return {std::errc::connection_refused, "the server refused: " + reason, {}};
}

Result<> establish(Session& session, Connection& connection) {
    while (session.alive() && connection.update() == ConnectionState::connecting) {
        if (interrupted) { return fail(std::errc::interrupted, "interrupted while connecting"); }
        session.poll();
    }
    if (connection.update() == ConnectionState::failed) { return Failure{connection_error(connection)}; }
    return {};
}

Result<> connect(const Device& device, Session& session, Lane& lane, const Endpoint& server, const Hello& hello) {
    ConnectionOptions options = hello.options();
    if (!hello.is_lane) {
        options.timeout += allocation_per_byte * static_cast<std::int64_t>(hello.plan.memory_bytes());
    }
    lane.connection = RPDK_TRY(device.connect(lane.qp, server, options));
    return establish(session, lane.connection);
}

Result<> accept(Session& session, Lane& lane, Connection request, const Hello& hello) {
    lane.connection = std::move(request);
    RPDK_TRY(lane.connection.accept(lane.qp, hello.options()));
    return establish(session, lane.connection);
}

/// If even the rejection fails, the client times out.
void refuse(const Device& device, Connection& request, std::string_view reason) {
    reason = reason.substr(0, device.info().private_data.reject);
    static_cast<void>(request.reject(std::as_bytes(std::span{reason})));
}

void accept_lanes(const Device& device, Listener& listener, Session& session, const Hello& ours) {
    for (auto lane = session.lanes().begin(); session.alive() && lane != session.lanes().end();) {
        session.poll();
        std::optional<Connection> request = listener.next_request();
        if (!request) { continue; }
        const std::optional<Hello> hello = Hello::read(*request);
        if (!hello || hello->token != ours.token) {
            refuse(device, *request, "it is busy with another client; start another on a different --port");
        } else if (const Result<> accepted = accept(session, *lane++, std::move(*request), ours); !accepted) {
            session.fail(accepted.error());
        }
    }
}

Result<Session> admit(const Device& device, Listener& listener, Connection request, const Hello& theirs,
                      const Options& options) {
    Result<Session> session = Session::create(device, theirs.plan, options);
    if (!session) {
        refuse(device, request, session.error().message());
        const Worker worker = RPDK_TRY(device.worker());
        for (const Time sent = Clock::now() + 10ms; Clock::now() < sent;) { worker.poll(); }
        return session;
    }
    const Hello ours = Hello::from(*session, theirs.token);
    RPDK_TRY(accept(*session, session->control(), std::move(request), ours));
    session->meet({theirs.address, theirs.key});
    accept_lanes(device, listener, *session, ours);
    return session;
}

}  // namespace

Result<Session> connect_to_server(const Device& device, const Options& options) {
    Session session = RPDK_TRY(Session::create(device, options.plan, options));
    RPDK_TRY(check_not_own(device, options.endpoint.address));
    RPDK_TRY(await_link(device));
    Hello ours = Hello::from(session, std::random_device{}());
    RPDK_TRY(connect(device, session, session.control(), options.endpoint, ours));
    const std::optional<Hello> theirs = Hello::read(session.control().connection);
    if (!theirs) {
        return fail(std::errc::protocol_error, options.endpoint.str() + " is not this version of rpdk-perf",
                    "check --port, and run the same rpdk-perf at both ends");
    }
    session.meet({theirs->address, theirs->key});

    ours.is_lane = 1;
    for (auto lane = session.lanes().begin(); session.alive() && lane != session.lanes().end(); ++lane) {
        if (const Result<> connected = connect(device, session, *lane, options.endpoint, ours); !connected) {
            session.fail(connected.error());
        }
    }
    return session;
}

Result<std::optional<Session>> wait_for_client(const Device& device, Listener listener, const Options& options) {
    const Worker worker = RPDK_TRY(device.worker());
    while (!interrupted) {
        poll_and_sleep(worker);
        std::optional<Connection> request = listener.next_request();
        if (!request) { continue; }
        if (const std::optional<Hello> hello = Hello::read(*request); hello && !hello->is_lane) {
            return RPDK_TRY(admit(device, listener, std::move(*request), *hello, options));
        }
        refuse(device, *request, "it is another version of rpdk-perf; run the same at both ends");
    }
    return std::nullopt;
}

}  // namespace rpdk::perf
