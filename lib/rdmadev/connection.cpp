#include <rpdk/connection.hpp>

#include "base/failures.hpp"
#include "rdmadev/access.hpp"
#include "rdmadev/qp_states.hpp"

namespace rpdk {

using internal::Access;

namespace {

Result<driver::ConnectingQp> connectable(const driver::Device& device, const QueuePair& owner, ServiceSpace space) {
    auto qp = std::static_pointer_cast<driver::Qp>(Access::object(owner));
    const bool lookup = space == ServiceSpace::datagram;
    if (qp == nullptr || &qp->worker().device != &device || qp->type() != (lookup ? IBV_QPT_UD : IBV_QPT_RC)) {
        return invalid((lookup ? "a look-up needs a UD QP of " : "a connection needs an RC QP of ") + device.info.name);
    }
    const QpName qp_name{qp->number(), qp->attributes().qkey, qp->has_srq()};
    if (lookup) { return driver::ConnectingQp{qp_name}; }
    if (qp->state() != IBV_QPS_RESET && qp->state() != IBV_QPS_INIT) {
        return invalid(fmt::format("the QP is in {}", name(qp->state())), "use a new QP, or reset this one");
    }
    return driver::ConnectingQp{qp_name, std::move(qp)};
}

const PrivateDataLimits& limits_of(const driver::Device& device, ServiceSpace space) {
    return space == ServiceSpace::datagram ? lookup_private_data : device.info.private_data;
}

Result<> check_space(const driver::Device& device, ServiceSpace space) {
    return space == ServiceSpace::datagram ? device.require(Capability::ud) : Result<>{};
}

Result<> check_peer(const driver::Device& device, const Endpoint& peer, ServiceSpace space) {
    if (peer.address.is_unspecified() || peer.address.is_multicast()) {
        return invalid("cannot connect to " + peer.str(), "give the address of one host");
    }
    return check_space(device, space);
}

Result<> check_options(const ConnectionOptions& options, std::uint32_t private_data_limit) {
    RPDK_TRY(check_limit("the length of private_data", options.private_data.size(), private_data_limit));
    RPDK_TRY(check_limit("retry_count", options.retry_count, 7));
    RPDK_TRY(check_limit("rnr_retry_count", options.rnr_retry_count, 7));
    RPDK_TRY(check_limit("ack_timeout", options.ack_timeout, 31));
    if (options.timeout <= Duration{} || options.timeout > std::chrono::hours{24}) {
        return invalid("the connection's timeout is out of range", "give more than zero, and a day at most");
    }
    return {};
}

Result<> check_requested(driver::Connection& connection) {
    switch (connection.update()) {
        case ConnectionState::requested: return {};
        case ConnectionState::failed: return Failure{connection.error};
        default: return invalid("the connection is not a request that waits for an answer");
    }
}

Result<Connection> start(const std::shared_ptr<driver::Device>& device, const driver::ConnectingQp& qp,
                         const Endpoint& peer, ServiceSpace space, const ConnectionOptions& options) {
    RPDK_TRY(check_limit("the QP number", qp.name.number, multicast_qp));
    RPDK_TRY(check_options(options, limits_of(*device, space).connect));
    RPDK_TRY(check_peer(*device, peer, space));
    return Access::adopt<Connection>(device->connect(qp, peer, space, options), {device});
}

Result<> answer(driver::Connection& connection, const driver::ConnectingQp& qp, const ConnectionOptions& options) {
    RPDK_TRY(check_limit("the QP number", qp.name.number, multicast_qp));
    RPDK_TRY(check_options(options, limits_of(connection.device, connection.space).accept));
    RPDK_TRY(check_requested(connection));
    return connection.accept(qp, options);
}

/// Polls until the state is no longer one that `waiting` accepts; false if the time runs out first.
template <class Waiting>
bool poll_while(driver::Connection& connection, Duration timeout, Waiting waiting) {
    const Time began = Clock::now();
    while (waiting(connection.update())) {
        if (Clock::now() - began > timeout) { return false; }
        connection.worker->poll();
    }
    return true;
}

}  // namespace

QpChange QpChange::to_init(std::uint8_t port) noexcept {
    QpChange change{.mask = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS};
    change.attributes.qp_state = IBV_QPS_INIT;
    change.attributes.port_num = port;
    change.attributes.qp_access_flags = access_remote;
    return change;
}

Result<Location> Device::locate(const Endpoint& peer, ServiceSpace space, const Endpoint& local) const {
    const bool group = space == ServiceSpace::datagram && peer.address.is_multicast();
    RPDK_TRY(group ? object_->require(Capability::multicast) : check_peer(*object_, peer, space));
    return object_->locate(peer, space, local);
}

Result<Reservation> Device::reserve(const Endpoint& local, ServiceSpace space) const {
    RPDK_TRY(check_space(*object_, space));
    return Access::adopt<Reservation>(object_->reserve(local, space), {object_});
}

Result<Listener> Device::listen(const Endpoint& local, const ListenOptions& options) const {
    return listen_at(RPDK_TRY(reserve(local)), options);
}

Result<Listener> Device::listen_at(const Reservation& reservation, const ListenOptions& options) const {
    const std::shared_ptr<driver::Reservation>& reserved = Access::object(reservation);
    if (reserved == nullptr || &reserved->device != object_.get()) {
        return invalid("a listener needs a reservation on " + info().name);
    }
    RPDK_TRY(check_range("backlog", options.backlog, 1, 65536));
    return Access::adopt<Listener>(reserved->listen(options), {object_, reserved});
}

Result<Connection> Device::connect(QueuePair& qp, const Endpoint& peer, const ConnectionOptions& options) const {
    return start(object_, RPDK_TRY(connectable(*object_, qp, ServiceSpace::connection)), peer, ServiceSpace::connection,
                 options);
}

Result<Connection> Device::connect(const QpName& qp, const Endpoint& peer, const ConnectionOptions& options) const {
    return start(object_, {qp}, peer, ServiceSpace::connection, options);
}

Result<Connection> Device::look_up(const Endpoint& peer, const ConnectionOptions& options) const {
    return start(object_, {}, peer, ServiceSpace::datagram, options);
}

Endpoint Reservation::local() const noexcept { return object_->local; }

std::optional<Connection> Listener::next_request() {
    std::shared_ptr<driver::Connection> request = object_->next_request();
    if (request == nullptr) { return std::nullopt; }
    request->parents = {object_->parents.front()};  // The device alone, so that the port is free without the listener.
    return Access::wrap<Connection>(std::move(request));
}

Endpoint Listener::local() const noexcept { return object_->local; }

ConnectionState Connection::update() { return object_->update(); }

Result<> Connection::wait_established() {
    if (object_->state == ConnectionState::established) { return {}; }
    // The driver's own timer gives the better error, but it runs only on worker 0.
    const Duration patience = object_->timeout + std::chrono::seconds{1};
    if (!poll_while(*object_, patience, [](ConnectionState state) { return state == ConnectionState::connecting; })) {
        return fail(std::errc::timed_out, "the connection with " + peer().str() + " makes no progress",
                    "keep polling worker 0, at both ends");
    }
    switch (object_->state) {
        case ConnectionState::established: return {};
        case ConnectionState::failed: return Failure{object_->error};
        case ConnectionState::requested: return invalid("the request has not been accepted", "call accept() first");
        case ConnectionState::replied:
            return invalid("the peer waits for our QP", "make it ready, and call establish()");
        default: return fail(std::errc::not_connected, "the connection with " + peer().str() + " has ended");
    }
}

Result<> Connection::accept(QueuePair& qp, const ConnectionOptions& options) {
    return answer(*object_, RPDK_TRY(connectable(object_->device, qp, object_->space)), options);
}

Result<> Connection::accept(const QpName& qp, const ConnectionOptions& options) {
    return answer(*object_, {qp}, options);
}

Result<> Connection::reject(std::span<const std::byte> private_data) {
    RPDK_TRY(check_limit("the length of private_data", private_data.size(),
                         limits_of(object_->device, object_->space).reject));
    RPDK_TRY(check_requested(*object_));
    return object_->reject(private_data);
}

Result<QpChange> Connection::qp_change(ibv_qp_state state) {
    if (object_->space == ServiceSpace::datagram || state < IBV_QPS_INIT || state > IBV_QPS_RTS) {
        return invalid("only a connection has attributes for its QP, and only for INIT, RTR and RTS");
    }
    return object_->qp_change(state);
}

Result<> Connection::establish() { return object_->establish(); }

Result<> Connection::disconnect() {
    if (object_->state == ConnectionState::requested) {
        return fail(std::errc::not_connected, "the request has not been accepted", "call reject() instead");
    }
    object_->disconnect();
    return {};
}

Result<> Connection::wait_disconnected(Duration timeout) {
    const auto alive = [](ConnectionState state) {
        return state >= ConnectionState::connecting && state <= ConnectionState::disconnecting;
    };
    if (!poll_while(*object_, timeout, alive)) {
        return fail(std::errc::timed_out, "the connection with " + peer().str() + " has not ended");
    }
    if (object_->state == ConnectionState::requested) { return invalid("the request has not been accepted"); }
    return {};
}

std::span<const std::byte> Connection::private_data() const noexcept { return object_->private_data; }
const QpOffer& Connection::peer_offer() const noexcept { return object_->peer_offer; }
const ConnectionTerms& Connection::terms() const noexcept { return object_->terms; }
const Error& Connection::error() const noexcept { return object_->error; }
std::uint16_t Connection::reject_reason() const noexcept { return object_->reject_reason; }
bool Connection::in_time_wait() const noexcept { return object_->time_wait; }
void Connection::set_context(void* context) noexcept { object_->events.set_context(context); }
Endpoint Connection::local() const noexcept { return object_->local; }
Endpoint Connection::peer() const noexcept { return object_->peer; }

}  // namespace rpdk
