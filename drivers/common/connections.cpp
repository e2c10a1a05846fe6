// The connections and listeners of a ManagementService: they tie the connection manager's sessions to QPs.

#include <algorithm>

#include "base/failures.hpp"
#include "base/random.hpp"
#include "common/management_service.hpp"

namespace rpdk {
namespace {

using ib::cm::Session;

/// 0.64 ms: soon enough that a late receive costs little, and slow enough to flood nobody.
constexpr std::uint8_t rnr_delay = 12;

/// From the dynamic range (RFC 6335, 6).
std::uint16_t random_port() { return static_cast<std::uint16_t>(secure_random() | 0xc000); }

ib::cm::Offer make_offer(const driver::Qp& qp, const ConnectionOptions& options) {
    const ibv_device_attr& limits = qp.worker().device.info.attributes;
    return {.qp = qp.number(),
            .psn = secure_random() >> 8,
            .responder_resources =
                static_cast<std::uint8_t>(std::min<int>(options.responder_resources, limits.max_qp_rd_atom)),
            .initiator_depth =
                static_cast<std::uint8_t>(std::min<int>(options.initiator_depth, limits.max_qp_init_rd_atom)),
            .rnr_retry_count = options.rnr_retry_count,
            .srq = qp.has_srq()};
}

/// Agrees on the depths, and takes the QP from INIT to RTS.
Result<> make_ready(driver::Qp& qp, Session& session) {
    session.ours.responder_resources = std::min(session.ours.responder_resources, session.theirs.initiator_depth);
    session.ours.initiator_depth = std::min(session.ours.initiator_depth, session.theirs.responder_resources);

    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_RTR;
    attributes.ah_attr = session.terms.path;
    attributes.path_mtu = session.terms.mtu;
    attributes.dest_qp_num = session.theirs.qp;
    attributes.rq_psn = session.ours.psn;
    attributes.max_dest_rd_atomic = session.ours.responder_resources;
    attributes.min_rnr_timer = rnr_delay;
    RPDK_TRY(qp.modify(attributes, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attributes.qp_state = IBV_QPS_RTS;
    attributes.sq_psn = session.theirs.psn;
    attributes.timeout = session.terms.ack_timeout;
    attributes.retry_cnt = session.terms.retry_count;
    attributes.rnr_retry = session.theirs.rnr_retry_count;
    attributes.max_rd_atomic = session.ours.initiator_depth;
    return qp.modify(attributes, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                     IBV_QP_MAX_QP_RD_ATOMIC);
}

Result<> initialize(driver::Qp& qp, std::uint8_t port) {
    return qp.state() == IBV_QPS_RESET ? qp.initialize(port) : Result<>{};
}

}  // namespace

/// The session changes on worker 0, but the QP may be touched only on its own thread: so update() does that.
class ManagementService::Connection final : public driver::Connection {
public:
    /// With the mutex held.
    Connection(ManagementService& service, Session& session)
        : driver::Connection{service.device_}, service_{service}, session_{session}, events_{device.events, nullptr} {
        session.owner = this;
        worker = &device.worker(0);
        local = session.local;
        peer = session.peer;
        private_data = session.private_data;
    }

    ~Connection() override {
        const std::lock_guard lock{service_.mutex_};
        flush_qp();
        service_.manager_.release(session_, Clock::now());
    }

    void attach(const std::shared_ptr<driver::Qp>& connecting, const ConnectionOptions& options) {
        qp_ = connecting;
        qp_resets_ = connecting->resets();
        worker = &connecting->worker();
        timeout = options.timeout;
        state = ConnectionState::connecting;
        events_.set_context(options.context);
    }

    void notify() noexcept {
        news_ = true;
        events_.raise(event_connection);
    }

    ConnectionState update() override {
        if (!news_) { return state; }
        const std::lock_guard lock{service_.mutex_};
        news_ = false;
        if (session_.state == Session::State::reply_received) { take_reply(); }
        if (private_data != session_.private_data) { private_data = session_.private_data; }

        const bool closed = session_.state == Session::State::closed;
        if (session_.was_established && state == ConnectionState::connecting) {
            state = ConnectionState::established;
            if (closed) { notify(); }
        } else if (closed) {
            end();
        }
        return state;
    }

    Result<> accept(const std::shared_ptr<driver::Qp>& accepting, const ConnectionOptions& options) override {
        const std::lock_guard lock{service_.mutex_};
        if (session_.state == Session::State::closed) { return Failure{session_.error}; }
        session_.ours = make_offer(*accepting, options);
        RPDK_TRY(initialize(*accepting, service_.port_));
        RPDK_TRY(make_ready(*accepting, session_));
        attach(accepting, options);
        service_.manager_.accept(session_, options.private_data, options.timeout, Clock::now());
        return {};
    }

    Result<> reject(Bytes data) override {
        close(data);
        return {};
    }

    void disconnect() override { close({}); }

private:
    /// Null once the program has destroyed the QP, or has reset it for another use.
    [[nodiscard]] std::shared_ptr<driver::Qp> own_qp() const {
        const auto qp = qp_.lock();
        return qp != nullptr && qp->resets() == qp_resets_ ? qp : nullptr;
    }

    void take_reply() {
        const auto ready = own_qp();
        const Result<> result = ready != nullptr ? make_ready(*ready, session_)
                                                 : invalid("the QP was destroyed or reset while it was connecting");
        if (result) { return service_.manager_.confirm(session_); }
        service_.manager_.close(session_, {}, Clock::now());
        session_.error = result.error();
    }

    void close(Bytes data) {
        const std::lock_guard lock{service_.mutex_};
        flush_qp();
        service_.manager_.close(session_, data, Clock::now());
        state = ConnectionState::disconnecting;
        if (session_.state == Session::State::closed) { end(); }
    }

    void end() {
        flush_qp();
        state = session_.was_established ? ConnectionState::disconnected : ConnectionState::failed;
        error = session_.error;
    }

    void flush_qp() {
        const auto flushed = own_qp();
        qp_.reset();
        if (flushed == nullptr) { return; }
        ibv_qp_attr attributes{};
        attributes.qp_state = IBV_QPS_ERR;
        // This fails only on a dead device, whose QPs have been flushed already.
        static_cast<void>(flushed->modify(attributes, IBV_QP_STATE));
    }

    ManagementService& service_;
    Session& session_;
    std::weak_ptr<driver::Qp> qp_;
    std::uint32_t qp_resets_ = 0;
    EventSource events_;
    std::atomic<bool> news_{false};
};

class ManagementService::Listener final : public driver::Listener {
public:
    Listener(ManagementService& service, const Endpoint& address, const ListenOptions& options)
        : service_{service}, backlog_{options.backlog}, events_{service.device_.events, options.context} {
        local = address;
    }

    ~Listener() override {
        const std::lock_guard lock{service_.mutex_};
        const auto [first, last] = service_.listeners_.equal_range(local.port);
        service_.listeners_.erase(std::find_if(first, last, [this](const auto& pair) { return pair.second == this; }));
    }

    std::unique_ptr<driver::Connection> next_request() override {
        // A request whose sender has given up is of no use to the program.
        std::unique_ptr<Connection> request;
        do { request = pop(); } while (request != nullptr && request->update() == ConnectionState::failed);
        return request;
    }

    /// With the mutex held.
    Admission offer(Session& session) {
        if (requests_.size() == backlog_) { return Admission::busy; }
        requests_.push_back(std::make_unique<Connection>(service_, session));
        waiting_ = true;
        events_.raise(event_request);
        return Admission::admitted;
    }

private:
    std::unique_ptr<Connection> pop() {
        if (!waiting_) { return nullptr; }
        const std::lock_guard lock{service_.mutex_};
        if (requests_.empty()) { return nullptr; }
        std::unique_ptr<Connection> request = std::move(requests_.front());
        requests_.pop_front();
        waiting_ = !requests_.empty();
        return request;
    }

    ManagementService& service_;
    std::size_t backlog_;
    EventSource events_;
    std::atomic<bool> waiting_{false};  ///< So that a program may look in its polling loop without taking the mutex.
    std::deque<std::unique_ptr<Connection>> requests_;
};

driver::Created<driver::Listener> ManagementService::listen(const Endpoint& local, const ListenOptions& options) {
    const auto is_local = [&](const ibv_gid_entry& entry) { return IpAddress::from_gid(entry.gid) == local.address; };
    if (!local.address.is_unspecified() && std::ranges::none_of(device_.gids(port_), is_local)) {
        return fail(std::errc::address_not_available,
                    fmt::format("{} is not an address of {}", local.address.str(), device_.info.name),
                    "give one of its ip= addresses, or none to listen on all");
    }

    const std::lock_guard lock{mutex_};
    Endpoint chosen = local;
    for (int tries = 0; local.port == 0 && tries < 64 && (tries == 0 || find_listener(chosen) != nullptr); ++tries) {
        chosen.port = random_port();
    }
    if (find_listener(chosen) != nullptr) {
        return fail(std::errc::address_in_use, "something already listens at " + chosen.str(), "choose another port");
    }
    auto listener = std::make_unique<Listener>(*this, chosen, options);
    listeners_.emplace(chosen.port, listener.get());
    return listener;
}

driver::Created<driver::Connection> ManagementService::connect(const std::shared_ptr<driver::Qp>& qp,
                                                               const Endpoint& peer, const ConnectionOptions& options) {
    Session draft;
    draft.terms = {RPDK_TRY(device_.path_to(peer.address)), manager_.mtu(), options.retry_count, options.ack_timeout};
    draft.terms.path.grh.traffic_class = options.traffic_class;
    draft.local = {IpAddress::from_gid(device_.gids(port_)[draft.terms.path.grh.sgid_index].gid), random_port()};
    draft.peer = peer;
    draft.ours = make_offer(*qp, options);
    RPDK_TRY(initialize(*qp, port_));

    const std::lock_guard lock{mutex_};
    Session* const session = RPDK_TRY(manager_.connect(draft, options.private_data, options.timeout, Clock::now()));
    auto connection = std::make_unique<Connection>(*this, *session);
    connection->attach(qp, options);
    return connection;
}

/// An unspecified address, on either side, matches any.
ManagementService::Listener* ManagementService::find_listener(const Endpoint& local) const {
    const auto [first, last] = listeners_.equal_range(local.port);
    const auto found = std::find_if(first, last, [&](const auto& pair) {
        const IpAddress& bound = pair.second->local.address;
        return bound == local.address || bound.is_unspecified() || local.address.is_unspecified();
    });
    return found == last ? nullptr : found->second;
}

ManagementService::Admission ManagementService::admit(Session& session) {
    // On RoCE the GIDs are the IP addresses, and better evidence than what the request says.
    const ibv_gid_entry& ours = device_.gids(port_)[session.terms.path.grh.sgid_index];
    if (ours.gid_type != IBV_GID_TYPE_IB) {
        session.local.address = IpAddress::from_gid(ours.gid);
        session.peer.address = IpAddress::from_gid(session.terms.path.grh.dgid);
    }
    Listener* const listener = find_listener(session.local);
    return listener == nullptr ? Admission::no_listener : listener->offer(session);
}

void ManagementService::changed(Session& session) { static_cast<Connection*>(session.owner)->notify(); }

}  // namespace rpdk
