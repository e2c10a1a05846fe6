#include "connections.hpp"

#include <arpa/inet.h>

namespace rpdk::verbs_test {

const char* host() { return on_shm() ? "127.0.0.1" : "192.0.2.1"; }

Address::Address(std::uint16_t port, const char* ip) : value{AF_INET, htons(port), {inet_addr(ip)}} {}

Event Channel::next(Caller caller) const {
    if (!readable(get()->fd)) { caller.give_up("no event came"); }
    rdma_cm_event* event = nullptr;
    ok(rdma_get_cm_event(get(), &event), caller);
    Event copy{*event};
    const rdma_conn_param& parameters = event->param.conn;
    if (parameters.private_data != nullptr) {
        copy.data.assign(static_cast<const char*>(parameters.private_data), parameters.private_data_len);
    }
    ok(rdma_ack_cm_event(event), caller);
    return copy;
}

Event Channel::expect(rdma_cm_event_type type, Caller caller) const {
    Event event = next(caller);
    if (event.event != type) {
        caller.give_up(std::string{"got "} + rdma_event_str(event.event) + " with " + std::to_string(event.status));
    }
    return event;
}

Owned<rdma_cm_id> Channel::create_id(rdma_port_space space) const {
    rdma_cm_id* id = nullptr;
    ok(rdma_create_id(get(), &id, nullptr, space));
    return Owned<rdma_cm_id>{id};
}

Owned<rdma_cm_id> Channel::listen(Address address, rdma_port_space space) const {
    auto id = create_id(space);
    ok(rdma_bind_addr(id, address));
    ok(rdma_listen(id, 64));
    return id;
}

Owned<rdma_cm_id> Channel::route_to(std::uint16_t port, rdma_port_space space) const {
    auto id = create_id(space);
    ok(rdma_resolve_addr(id, nullptr, Address{port}, patience.count()));
    expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    ok(rdma_resolve_route(id, patience.count()));
    expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
}

std::uint16_t port_of(rdma_cm_id* id) { return ntohs(rdma_get_src_port(id)); }

rdma_conn_param terms(std::string_view data) {
    return {.private_data = data.data(),
            .private_data_len = static_cast<std::uint8_t>(data.size()),
            .responder_resources = 4,
            .initiator_depth = 4,
            .retry_count = 7,
            .rnr_retry_count = 7};
}

Socket::Socket(Owned<rdma_cm_id> its_id) : Queues{its_id->verbs}, id{std::move(its_id)} {
    ibv_qp_init_attr_ex attributes = qp_attributes(id->qp_type);
    ok(rdma_create_qp_ex(id, &attributes));
    qp = id->qp;
}

Server::Server(std::uint16_t port) : listener_{channel_.listen(Address{port})} {
    thread_ = std::jthread{[this](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
            if (readable(channel_->fd, a_while)) { EXPECT_NO_THROW(handle(channel_.next())); }
        }
    }};
}

void Server::handle(const Event& event) {
    if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
        const Socket& socket = sockets_.emplace_back(Owned{event.id});
        const Remote offer = socket.remote();
        socket.accept(terms({reinterpret_cast<const char*>(&offer), sizeof offer}));
    } else if (event.event != RDMA_CM_EVENT_ESTABLISHED) {
        EXPECT_EQ(sockets_.remove_if([&](const Socket& socket) { return socket.id == event.id; }), 1U);
    }
}

void Server::play() {
    const Server server(parent.hear());
    parent.tell(server.port());
    while (parent.hear() != 0) {
        const Census census = Census::take();
        parent.tell(census.descriptors);
        parent.tell(census.shared_mappings);
    }
}

ServerProcess::ServerProcess(std::uint16_t wanted_port, const std::string& its_eal_arguments)
    : Child{Server::play, its_eal_arguments} {
    tell(wanted_port);
    port = hear();
}

Census ServerProcess::census() const {
    tell(1);
    return {hear(), hear()};
}

bool ServerProcess::stops() {
    tell(0);
    return passes();
}

Client::Client(std::uint16_t port) : socket{channel.route_to(port)} {
    socket.connect();
    channel.expect(RDMA_CM_EVENT_ESTABLISHED).data.copy(reinterpret_cast<char*>(&offered), sizeof offered);
}

void Client::exchange(Caller caller) {
    constexpr std::size_t echo = 1024;
    const std::string message = "exchange " + std::to_string(++exchanges);
    socket.perform(IBV_WR_RDMA_WRITE, socket.store(message), offered, caller);
    socket.perform(IBV_WR_RDMA_READ, socket.slice(echo, message.size()), offered, caller);
    if (socket.text(message.size(), echo) != message) { caller.give_up(message + " did not come back"); }
}

void Client::disconnect() const {
    ok(rdma_disconnect(socket.id));
    channel.expect(RDMA_CM_EVENT_DISCONNECTED);
}

}  // namespace rpdk::verbs_test
