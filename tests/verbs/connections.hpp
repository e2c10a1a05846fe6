#pragma once

#include <list>
#include <thread>

#include "process.hpp"

namespace rpdk::verbs_test {

/// The device's own IP address.
const char* host();

struct Address {
    explicit Address(std::uint16_t port = 0, const char* ip = host());
    operator sockaddr*() { return reinterpret_cast<sockaddr*>(&value); }

    sockaddr_in value{};
};

/// A copy of an event that has been acknowledged.
struct Event : rdma_cm_event {
    std::string data;
};

struct Channel : Owned<rdma_event_channel> {
    Channel() : Owned{rdma_create_event_channel()} {}

    Event next(Caller caller = {}) const;
    Event expect(rdma_cm_event_type type, Caller caller = {}) const;
    [[nodiscard]] bool silent() const { return !readable(get()->fd, a_while); }

    [[nodiscard]] Owned<rdma_cm_id> create_id(rdma_port_space space = RDMA_PS_TCP) const;
    [[nodiscard]] Owned<rdma_cm_id> listen(Address address = Address{}, rdma_port_space space = RDMA_PS_TCP) const;

    /// An id whose address and route are resolved.
    [[nodiscard]] Owned<rdma_cm_id> route_to(std::uint16_t port, rdma_port_space space = RDMA_PS_TCP) const;
};

std::uint16_t port_of(rdma_cm_id* id);

/// They point to `data`.
rdma_conn_param terms(std::string_view data = {});

/// Queues whose QP belongs to an id.
struct Socket : Queues {
    explicit Socket(Owned<rdma_cm_id> its_id);

    void connect(rdma_conn_param parameters = terms()) const { ok(rdma_connect(id, &parameters)); }
    void accept(rdma_conn_param parameters = terms()) const { ok(rdma_accept(id, &parameters)); }

    Owned<rdma_cm_id> id;
};

/// Accepts every request on a thread of its own, and offers each client memory until it disconnects.
class Server {
public:
    explicit Server(std::uint16_t port = 0);

    /// A Child's role. It hears a port and tells the one it got. Then it answers each 1 with its Census, until a 0.
    static void play();

    [[nodiscard]] std::uint16_t port() const { return port_of(listener_); }

private:
    void handle(const Event& event);

    Channel channel_;
    Owned<rdma_cm_id> listener_;
    std::list<Socket> sockets_;
    std::jthread thread_;
};

/// A Server in another process.
struct ServerProcess : Child {
    explicit ServerProcess(std::uint16_t wanted_port = 0, const std::string& its_eal_arguments = eal_arguments());

    [[nodiscard]] Census census() const;
    [[nodiscard]] bool stops();

    std::uint16_t port = 0;
};

/// Connected to a Server.
struct Client {
    explicit Client(std::uint16_t port);

    /// Writes to the server's memory, and reads it back.
    void exchange(Caller caller = {});
    void disconnect() const;

    Channel channel;
    Socket socket;
    Remote offered;
    unsigned exchanges = 0;
};

}  // namespace rpdk::verbs_test
