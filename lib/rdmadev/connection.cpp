#include <rpdk/connection.hpp>

#include "base/failures.hpp"
#include "rdmadev/access.hpp"
#include "rdmadev/qp_states.hpp"

namespace rpdk {

using internal::Access;

namespace {

Result<std::shared_ptr<driver::Qp>> connectable(const driver::Device& device, const QueuePair& owner) {
    auto qp = std::static_pointer_cast<driver::Qp>(Access::object(owner));
    if (qp == nullptr || &qp->worker().device != &device || qp->type() != IBV_QPT_RC) {
        return invalid("a connection needs an RC QP of " + device.info.name);
    }
    if (qp->state() != IBV_QPS_RESET && qp->state() != IBV_QPS_INIT) {
        return invalid(fmt::format("the QP is in {}", name(qp->state())), "use a new QP, or reset this one");
    }
    return qp;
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

/// Polls until the state is no longer one that `waiting` accepts; false if the time runs out first.
template <class Waiting>
bool poll_while(driver::Connection& connection, Duration timeout, Waiting waiting) {
    const Time start = Clock::now();
    while (waiting(connection.update())) {
        if (Clock::now() - start > timeout) { return false; }
        connection.worker->poll();
    }
    return true;
}

}  // namespace

Result<Listener> Device::listen(const Endpoint& local, const ListenOptions& options) const {
    RPDK_TRY(check_range("backlog", options.backlog, 1, 65536));
    return Access::adopt<Listener>(object_->listen(local, options), {object_});
}

Result<Connection> Device::connect(QueuePair& qp, const Endpoint& peer, const ConnectionOptions& options) const {
    const auto connecting = RPDK_TRY(connectable(*object_, qp));
    RPDK_TRY(check_options(options, info().private_data.connect));
    if (peer.address.is_unspecified() || peer.address.is_multicast()) {
        return invalid("cannot connect to " + peer.str(), "give the address of one host");
    }
    return Access::adopt<Connection>(object_->connect(connecting, peer, options), {object_});
}

std::optional<Connection> Listener::next_request() {
    std::shared_ptr<driver::Connection> request = object_->next_request();
    if (request == nullptr) { return std::nullopt; }
    request->parents = object_->parents;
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
        default: return fail(std::errc::not_connected, "the connection with " + peer().str() + " has ended");
    }
}

Result<> Connection::accept(QueuePair& qp, const ConnectionOptions& options) {
    const auto accepting = RPDK_TRY(connectable(object_->device, qp));
    RPDK_TRY(check_options(options, object_->device.info.private_data.accept));
    RPDK_TRY(check_requested(*object_));
    return object_->accept(accepting, options);
}

Result<> Connection::reject(std::span<const std::byte> private_data) {
    RPDK_TRY(check_limit("the length of private_data", private_data.size(), object_->device.info.private_data.reject));
    RPDK_TRY(check_requested(*object_));
    return object_->reject(private_data);
}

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
const Error& Connection::error() const noexcept { return object_->error; }
Endpoint Connection::local() const noexcept { return object_->local; }
Endpoint Connection::peer() const noexcept { return object_->peer; }

}  // namespace rpdk
