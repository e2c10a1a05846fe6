// Listening, connecting, answering and disconnecting; and the events that Linux gives for each state.

#include <algorithm>

#include "verbs/cm/id.hpp"

namespace rpdk::verbs::cm {
namespace {

using namespace std::chrono_literals;
using Stage = Id::Stage;

constexpr int max_backlog = 1024;
constexpr Duration silence_timeout = 10s;
constexpr int rejected_by_consumer = 28;

/// Programs such as perftest start to listen and to connect at the same moment, and rely on a kernel's slower client.
constexpr Duration listener_grace = 1s;

constexpr std::uint8_t most_retries = 7;
constexpr rdma_conn_param default_parameters = [] {
    rdma_conn_param parameters{};
    parameters.responder_resources = RDMA_MAX_RESP_RES;
    parameters.initiator_depth = RDMA_MAX_INIT_DEPTH;
    parameters.retry_count = parameters.rnr_retry_count = most_retries;
    return parameters;
}();

std::span<const std::byte> bytes_at(const void* data, std::uint8_t length) {
    return {static_cast<const std::byte*>(data), data != nullptr ? length : 0U};
}

/// What is too large is clamped: the depths by the device, which suits RDMA_MAX_RESP_RES and RDMA_MAX_INIT_DEPTH.
ConnectionOptions options_from(Id& id, const rdma_conn_param* given) {
    const rdma_conn_param& asked = given != nullptr ? *given : default_parameters;
    return {.private_data = bytes_at(asked.private_data, asked.private_data_len),
            .responder_resources = asked.responder_resources,
            .initiator_depth = asked.initiator_depth,
            .rnr_retry_count = std::min(asked.rnr_retry_count, most_retries),
            .retry_count = std::min(asked.retry_count, most_retries),
            .ack_timeout = id.ack_timeout.value_or(ConnectionOptions{}.ack_timeout),
            .traffic_class = id.traffic_class,
            .timeout = silence_timeout,
            .grace = listener_grace,
            .patient = true,
            .context = static_cast<Subscriber*>(&id)};
}

Result<QpName> name_of_qp(const Id& id, const rdma_conn_param* given) {
    if (id.qp != nullptr) { return QpName{id.qp->qp_num, RDMA_UDP_QKEY, id.qp->srq != nullptr}; }
    if (given != nullptr) { return QpName{given->qp_num, RDMA_UDP_QKEY, given->srq != 0}; }
    return invalid("the id has no QP", "call rdma_create_qp(), or name a QP in conn_param");
}

/// The depths are crossed over, so that the program can pass them on as its own.
void describe_peer(const Connection& connection, bool datagram, Notice& notice) {
    const QpOffer& offer = connection.peer_offer();
    if (datagram) {
        notice.param.ud = {nullptr, 0, connection.terms().path, offer.qp, offer.qkey};
    } else {
        notice.param.conn = {.private_data = nullptr,
                             .private_data_len = 0,
                             .responder_resources = offer.initiator_depth,
                             .initiator_depth = offer.responder_resources,
                             .flow_control = 0,
                             .retry_count = connection.terms().retry_count,
                             .rnr_retry_count = offer.rnr_retry_count,
                             .srq = offer.srq,
                             .qp_num = offer.qp};
    }
    notice.carry(connection.private_data());
}

std::unique_ptr<Notice> failure_of(Id& id) {
    const Connection& connection = id.connection;
    const rdma_cm_event_type refusal = id.is_datagram() ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_REJECTED;
    if (connection.reject_reason() != 0) {
        auto notice = id.notice(refusal, connection.reject_reason());
        notice->carry(connection.private_data());
        return notice;
    }
    // The kernel rejects on behalf of a process that has gone.
    const std::errc code = connection.error().code;
    if (code == std::errc::connection_reset && !id.is_datagram()) { return id.notice(refusal, rejected_by_consumer); }
    return id.notice(RDMA_CM_EVENT_UNREACHABLE, -static_cast<int>(code));
}

Result<> require_connection(const Id& id) {
    return id.connection ? Result<>{} : invalid("the id has no connection", "call rdma_connect() first");
}

Result<> make_ready(Id& id, const ConnectionOptions& limits) {
    RPDK_TRY(id.move_qp(IBV_QPS_INIT, limits));  // The program may have made the QP itself, or reset it.
    RPDK_TRY(id.move_qp(IBV_QPS_RTR, limits));
    return id.move_qp(IBV_QPS_RTS, limits);
}

Result<> establish(Id& id) {
    RPDK_TRY(require_connection(id));
    const Engine::Control control{id.adapter->engine};
    return id.connection.establish();
}

Result<> listen_on(Binding& binding, int backlog) {
    const auto depth = static_cast<std::uint32_t>(backlog > 0 ? std::min(backlog, max_backlog) : max_backlog);
    Engine& engine = binding.adapter.engine;
    const Engine::Control control{engine};
    binding.listener =
        RPDK_TRY(engine.device.listen_at(binding.reservation, {depth, static_cast<Subscriber*>(&binding)}));
    return {};
}

}  // namespace

void Binding::on_event(const Event& /*event*/) {
    if (announced) { return; }
    announced = listener.next_request().value_or(Connection{});
    if (!announced) { return; }
    auto notice = id.notice(RDMA_CM_EVENT_CONNECT_REQUEST);
    notice->binding = this;
    describe_peer(announced, id.is_datagram(), *notice);
    id.post(std::move(notice));
}

Result<> Id::take_request(Notice& request) {
    Binding& binding = *request.binding;
    const Engine::Control control{binding.adapter.engine};
    Connection taken = std::move(binding.announced);
    binding.on_event({});

    Id& child = *RPDK_TRY(create(library, synchronous ? nullptr : channel, context, ps, qp_type));
    child.use(binding.adapter);
    child.show_endpoints(taken.local(), taken.peer(), taken.local().address.is_v4());
    child.show_path(taken.terms().path, taken.terms().mtu);
    child.show_route();
    child.stage = Stage::requested;
    child.silent = is_datagram();
    child.connection = std::move(taken);
    child.connection.set_context(static_cast<Subscriber*>(&child));
    child.on_event({});  // Its sender may have given up meanwhile.
    request.id = &child;
    request.listen_id = this;
    return {};
}

void Id::take_response(Notice& response) {
    {
        // The listener may have come since the address was resolved.
        const Engine::Turn turn{adapter->engine};
        show_path(connection.terms().path, connection.terms().mtu);
    }
    if (qp == nullptr) { return; }
    response.status = -status_of("rdma_connect", [&] {
        return make_ready(*this, options_from(*this, nullptr)).and_then([&] { return establish(*this); });
    });
    response.event = response.status == 0 ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_ERROR;
    if (response.status == 0) { return; }
    flush_qp();
    const Engine::Control control{adapter->engine};
    silent = true;
    static_cast<void>(connection.disconnect());
    drop_events([](const Notice&) { return true; });
}

void Id::on_event(const Event& /*event*/) {
    const ConnectionState before = std::exchange(reported, connection.update());
    if (silent) { return; }
    if (reported != before) { announce(before); }
    if (reported == ConnectionState::disconnected && !connection.in_time_wait()) {
        silent = true;
        post(notice(RDMA_CM_EVENT_TIMEWAIT_EXIT));
    }
}

void Id::announce(ConnectionState before) {
    const auto post_with_peer = [&](rdma_cm_event_type type) {
        auto answer = notice(type);
        describe_peer(connection, is_datagram(), *answer);
        post(std::move(answer));
    };
    switch (reported) {
        case ConnectionState::replied: return post_with_peer(RDMA_CM_EVENT_CONNECT_RESPONSE);
        case ConnectionState::established:
            if (is_datagram()) { return post_with_peer(RDMA_CM_EVENT_ESTABLISHED); }
            // The connecting end has had its response.
            if (before != ConnectionState::replied) { post(notice(RDMA_CM_EVENT_ESTABLISHED)); }
            return;
        case ConnectionState::disconnected: return post(notice(RDMA_CM_EVENT_DISCONNECTED));
        case ConnectionState::failed: return post(failure_of(*this));
        default: return;
    }
}

extern "C" {

int rdma_listen(rdma_cm_id* id, int backlog) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        if (self.stage == Stage::listening) { return Outcome::finished; }
        const sockaddr anywhere{AF_INET, {}};
        RPDK_TRY(self.stage == Stage::idle ? self.bind(&anywhere) : self.require(Stage::bound));
        if (self.bindings.empty()) {
            return invalid("the id holds no port on any device",
                           "bind a new one to a wildcard, or to an address of a device");
        }
        for (Binding& binding : self.bindings) { RPDK_TRY(listen_on(binding, backlog)); }
        self.stage = Stage::listening;
        return Outcome::finished;
    });
}

int rdma_connect(rdma_cm_id* id, rdma_conn_param* conn_param) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        RPDK_TRY(self.require(Stage::routed));
        const Endpoint peer = RPDK_TRY(endpoint_of(rdma_get_peer_addr(id)));
        ConnectionOptions options = options_from(self, conn_param);
        self.peer_retries_forever = options.rnr_retry_count == most_retries;
        options.local = RPDK_TRY(endpoint_of(rdma_get_local_addr(id)));

        const Device& device = self.adapter->engine.device;
        const Engine::Control control{self.adapter->engine};
        self.connection = RPDK_TRY(self.is_datagram() ? device.look_up(peer, options)
                                                      : name_of_qp(self, conn_param).and_then([&](const QpName& qp) {
                                                            return device.connect(qp, peer, options);
                                                        }));
        self.stage = Stage::connecting;
        return Outcome::event_follows;
    });
}

int rdma_accept(rdma_cm_id* id, rdma_conn_param* conn_param) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        RPDK_TRY(self.require(Stage::requested));
        const QpName qp = RPDK_TRY(name_of_qp(self, conn_param));
        const ConnectionOptions options = options_from(self, conn_param);
        self.peer_retries_forever = options.rnr_retry_count == most_retries;
        if (!self.is_datagram()) {
            RPDK_TRY(check_limit("private_data_len", options.private_data.size(),
                                 self.adapter->engine.device.info().private_data.accept));
            if (self.qp != nullptr) { RPDK_TRY(make_ready(self, options)); }
        }
        const Engine::Control control{self.adapter->engine};
        RPDK_TRY(self.connection.accept(qp, options));
        self.stage = Stage::accepted;
        return self.is_datagram() ? Outcome::finished : Outcome::event_follows;
    });
}

int rdma_reject(rdma_cm_id* id, const void* private_data, std::uint8_t private_data_len) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        RPDK_TRY(require_connection(self));
        const Engine::Control control{self.adapter->engine};
        RPDK_TRY(self.connection.reject(bytes_at(private_data, private_data_len)));
        self.silent = true;
        return Outcome::finished;
    });
}

int rdma_establish(rdma_cm_id* id) {
    return call_on(__func__, id, [](Id& self) -> Result<Outcome> {
        if (self.qp != nullptr) {
            return invalid("an id with a QP of its own is established when its response is taken");
        }
        RPDK_TRY(self.require(Stage::connecting));
        RPDK_TRY(establish(self));
        return Outcome::finished;
    });
}

int rdma_notify(rdma_cm_id* id, ibv_event_type event) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        if (event != IBV_EVENT_COMM_EST) { return invalid("the only event that it takes is IBV_EVENT_COMM_EST"); }
        RPDK_TRY(establish(self));
        return Outcome::finished;
    });
}

int rdma_disconnect(rdma_cm_id* id) {
    return call_on(__func__, id, [](Id& self) -> Result<Outcome> {
        self.flush_qp();
        RPDK_TRY(require_connection(self));
        const Engine::Control control{self.adapter->engine};
        const ConnectionState state = self.connection.update();
        const bool joined = self.stage == Stage::accepted || state >= ConnectionState::established;
        const bool ends = joined && state != ConnectionState::failed && !self.is_datagram();
        if (ends) { RPDK_TRY(self.connection.disconnect()); }
        self.on_event({});
        return ends && !self.disconnect_taken ? Outcome::event_follows : Outcome::finished;
    });
}

// Enhanced connection establishment is a vendor's options for its QPs. RPDK's have none, to give or to be given.

int rdma_reject_ece(rdma_cm_id* id, const void* private_data, std::uint8_t private_data_len) {
    return rdma_reject(id, private_data, private_data_len);
}

int rdma_set_local_ece(rdma_cm_id* id, ibv_ece* ece) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        if (self.qp != nullptr || ece == nullptr || ece->vendor_id == 0 || ece->comp_mask != 0) {
            return invalid("it needs an id without a QP, and options with a vendor_id and no comp_mask");
        }
        return Outcome::finished;
    });
}

int rdma_get_remote_ece(rdma_cm_id* id, ibv_ece* ece) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        if (self.qp != nullptr || ece == nullptr) {
            return invalid("it needs an id without a QP, and a place for the options");
        }
        *ece = {};
        return Outcome::finished;
    });
}

}  // extern "C"

}  // namespace rpdk::verbs::cm
