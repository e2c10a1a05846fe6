// The connections of a ManagementService: they tie the connection manager's sessions to QPs.

#include <algorithm>

#include "base/failures.hpp"
#include "base/random.hpp"
#include "common/management_service.hpp"

namespace rpdk {
namespace {

using ib::cm::Session;

/// 0.64 ms: soon enough that a late receive costs little, and slow enough to flood nobody.
constexpr std::uint8_t rnr_delay = 12;

std::uint8_t at_most(std::uint8_t wanted, int limit) { return static_cast<std::uint8_t>(std::min<int>(wanted, limit)); }

QpOffer make_offer(const driver::Device& device, const QpName& qp, std::uint32_t psn,
                   const ConnectionOptions& options) {
    return {.qp = qp.number,
            .qkey = qp.qkey,
            .psn = psn,
            .responder_resources = at_most(options.responder_resources, device.info.attributes.max_qp_rd_atom),
            .initiator_depth = at_most(options.initiator_depth, device.info.attributes.max_qp_init_rd_atom),
            .rnr_retry_count = options.rnr_retry_count,
            .srq = qp.srq};
}

std::uint32_t random_psn() { return secure_random() >> 8; }

void agree_on_depths(Session& session) {
    session.ours.responder_resources = std::min(session.ours.responder_resources, session.theirs.initiator_depth);
    session.ours.initiator_depth = std::min(session.ours.initiator_depth, session.theirs.responder_resources);
}

/// To RTR or to RTS.
QpChange change_to(ibv_qp_state state, const Session& session) {
    constexpr unsigned receiving = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                   IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    constexpr unsigned sending =
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    ibv_qp_attr attributes{};
    attributes.qp_state = state;
    attributes.ah_attr = session.terms.path;
    attributes.path_mtu = session.terms.mtu;
    attributes.dest_qp_num = session.theirs.qp;
    attributes.rq_psn = session.ours.psn;
    attributes.max_dest_rd_atomic = session.ours.responder_resources;
    attributes.min_rnr_timer = rnr_delay;
    attributes.sq_psn = session.theirs.psn;
    attributes.timeout = session.terms.ack_timeout;
    attributes.retry_cnt = session.terms.retry_count;
    attributes.rnr_retry = session.theirs.rnr_retry_count;
    attributes.max_rd_atomic = session.ours.initiator_depth;
    return {attributes, IBV_QP_STATE | (state == IBV_QPS_RTR ? receiving : sending)};
}

Result<> make_ready(driver::Qp& qp, const Session& session) {
    for (const ibv_qp_state next : {IBV_QPS_RTR, IBV_QPS_RTS}) {
        const QpChange change = change_to(next, session);
        RPDK_TRY(qp.modify(change.attributes, change.mask));
    }
    return {};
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
        : driver::Connection{service.device_}, service_{service}, session_{session} {
        session.owner = this;
        worker = &device.worker(0);
        space = session.space;
        local = session.local;
        peer = session.peer;
        copy_news();
    }

    ~Connection() override {
        const std::lock_guard lock{service_.mutex_};
        flush_qp();
        service_.manager_.release(session_, Clock::now());
    }

    void attach(const driver::ConnectingQp& qp, const ConnectionOptions& options) {
        managed_ = qp.managed != nullptr;
        if (managed_) {
            qp_ = qp.managed;
            qp_resets_ = qp.managed->resets();
            worker = &qp.managed->worker();
        }
        timeout = options.timeout + (options.patient ? ib::cm::longest_wait : Duration{});
        state = ConnectionState::connecting;
        events.set_context(options.context);
    }

    void notify() noexcept {
        news_ = true;
        events.raise(event_connection);
    }

    ConnectionState update() override {
        if (!news_) { return state; }
        const std::lock_guard lock{service_.mutex_};
        news_ = false;
        if (session_.state == Session::State::reply_received) { take_reply(); }
        copy_news();

        const bool closed = session_.state == Session::State::closed;
        if (session_.was_established && state < ConnectionState::established) {
            state = ConnectionState::established;
            if (closed) { notify(); }
        } else if (closed) {
            end();
        }
        return state;
    }

    Result<> accept(const driver::ConnectingQp& qp, const ConnectionOptions& options) override {
        const std::lock_guard lock{service_.mutex_};
        if (session_.state == Session::State::closed) { return Failure{session_.error}; }
        session_.ours = make_offer(device, qp.name, session_.ours.psn, options);
        agree_on_depths(session_);
        if (qp.managed != nullptr) {
            RPDK_TRY(initialize(*qp.managed, service_.port_));
            RPDK_TRY(make_ready(*qp.managed, session_));
        }
        attach(qp, options);
        service_.manager_.accept(session_, options.private_data, options.timeout, Clock::now());
        if (session_.was_established) { notify(); }
        return {};
    }

    Result<QpChange> qp_change(ibv_qp_state next) override {
        if (next == IBV_QPS_INIT) { return QpChange::to_init(service_.port_); }
        const std::lock_guard lock{service_.mutex_};
        if (session_.state == Session::State::request_sent) { return invalid("the peer has not replied yet"); }
        if (session_.state == Session::State::closed && !session_.was_established) { return Failure{session_.error}; }
        agree_on_depths(session_);
        return change_to(next, session_);
    }

    Result<> establish() override {
        const std::lock_guard lock{service_.mutex_};
        if (session_.was_established) { return fail(std::errc::already_connected, "it was established already"); }
        if (session_.state == Session::State::closed) { return Failure{session_.error}; }
        if (state != ConnectionState::replied && session_.state != Session::State::reply_sent) {
            return invalid("neither end has accepted the connection yet");
        }
        service_.manager_.confirm(session_);
        notify();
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

    void copy_news() {
        if (private_data != session_.private_data) { private_data = session_.private_data; }
        peer_offer = session_.theirs;
        terms = session_.terms;
    }

    void take_reply() {
        if (!managed_) {
            state = ConnectionState::replied;
            return;
        }
        agree_on_depths(session_);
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
        reject_reason = session_.reject_reason;
        time_wait = session_.time_wait;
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
    bool managed_ = false;  ///< Or else the program moves its QP.
    std::atomic<bool> news_{false};
};

driver::Created<driver::Connection> ManagementService::connect(const driver::ConnectingQp& qp, const Endpoint& peer,
                                                               ServiceSpace space, const ConnectionOptions& options) {
    const Location location = RPDK_TRY(locate(peer, space, options.local));
    Session draft;
    draft.space = space;
    draft.patient = options.patient;
    draft.grace_until = Clock::now() + std::min(options.grace, options.timeout / 2);
    draft.local = location.local;
    draft.peer = peer;
    draft.terms = {location.path, manager_.mtu(), options.retry_count, options.ack_timeout};
    draft.terms.path.grh.traffic_class = options.traffic_class;
    draft.ours = make_offer(device_, qp.name, random_psn(), options);
    if (qp.managed != nullptr) { RPDK_TRY(initialize(*qp.managed, port_)); }

    const std::lock_guard lock{mutex_};
    Session* const session = RPDK_TRY(manager_.connect(draft, options.private_data, options.timeout, Clock::now()));
    auto connection = std::make_unique<Connection>(*this, *session);
    connection->attach(qp, options);
    return connection;
}

std::unique_ptr<driver::Connection> ManagementService::adopt(Session& request) {
    // The program may ask for its QP's attributes before it accepts, so they start as the most that we could offer.
    request.ours =
        make_offer(device_, {}, random_psn(), {.responder_resources = UINT8_MAX, .initiator_depth = UINT8_MAX});
    return std::make_unique<Connection>(*this, request);
}

void ManagementService::changed(Session& session) { static_cast<Connection*>(session.owner)->notify(); }

}  // namespace rpdk
