#pragma once

#include <map>
#include <memory>

#include "base/flatten.hpp"
#include "base/list.hpp"
#include "base/timer_wheel.hpp"
#include "common/host_queues.hpp"
#include "common/ib_link.hpp"
#include "ib/transport.hpp"

namespace rpdk {

template <class Link>
class IbDevice;
template <class Link>
class IbWorker;

/// A QP that runs the InfiniBand transport on the host. It is that transport's ib::Host.
template <class Link>
class IbQp final : public HostQp {
public:
    using Route = typename Link::Route;

    IbQp(IbDevice<Link>& device, std::uint64_t domain, const driver::QpSetup& setup, std::uint32_t qp_number)
        : HostQp{device, domain, setup},
          device_{device},
          worker_{static_cast<IbWorker<Link>&>(worker())},
          transport_{ib::service_of(setup.type)} {
        set_number(qp_number);
    }

    ~IbQp() override {
        stop_from_outside();
        for (const auto& [group, membership] : groups_) { worker_.groups.remove(group, this); }
        device_.retire_qp(number());
    }

    void submit() noexcept override {
        sends().submit();
        worker_.transmit_now(*this);
    }

    Result<ibv_qp_attr> query() const override {
        ibv_qp_attr current = attributes();
        current.sq_draining = state() == IBV_QPS_SQD && !transport_.drained() ? 1 : 0;
        return current;
    }

    Result<> attach_multicast(const IpAddress& group) override {
        if (groups_.contains(group)) { return {}; }
        auto membership = RPDK_TRY(worker_.link.join(group));
        RPDK_TRY(worker_.groups.add(group, this));
        groups_.emplace(group, std::move(membership));
        return {};
    }

    Result<> detach_multicast(const IpAddress& group) override {
        if (groups_.erase(group) == 0) { return invalid("the QP is not attached to " + group.str()); }
        worker_.groups.remove(group, this);
        return {};
    }

    // ---- For the worker.

    template <class Arrival>
    RPDK_FLATTEN [[gnu::noinline]] void receive(std::span<const ib::Packet> packets, const Arrival& arrival) noexcept {
        if (!is_receiving()) [[unlikely]] { return count(Counter::rx_drop_qp_state, packets.size()); }
        if (is_datagram()) {
            const bool ours = packets.front().destination_qp() == multicast_qp || arrival.is_for_us();
            if (!ours) { return count(Counter::rx_drop_not_ours, packets.size()); }
        } else if (!arrival.came_by(route_)) [[unlikely]] {
            return count(Counter::rx_drop_wrong_source, packets.size());
        }

        const ib::Origin origin = arrival.origin();
        for (const ib::Packet& packet : packets) {
            if (!transport_.admits(*this, packet)) [[unlikely]] { continue; }
            if (awaits_first_packet_) [[unlikely]] {
                awaits_first_packet_ = false;
                raise(IBV_EVENT_COMM_EST);
            }
            transport_.receive(*this, packet, origin);
            if (failing()) [[unlikely]] {
                count(Counter::rx_drop_qp_state, &packets.back() - &packet);
                break;
            }
        }
        attend();
    }

    void expire() noexcept {
        transport_.expire(*this);
        worker_.timers.set(timer_, transport_.deadline());
        attend();
    }

    /// Sends up to `room` packets, and a lone ACK only if `acknowledge`. Returns whether there may be more.
    RPDK_FLATTEN bool transmit(unsigned room, bool acknowledge) noexcept {
        if (!is_receiving()) { return false; }
        // The room that it has waited for may be gone again by the next turn.
        if (Link::recheck == Duration{}) { acknowledge |= std::exchange(was_blocked_, false); }
        if (!acknowledge && !has_packets()) { return settle(), false; }
        if (!is_datagram()) { room = std::min(room, aim_at(route_, settings_.peer_qp)); }
        if (room == 0) [[unlikely]] { return false; }

        // Responses get half of the room first and what is left last, so that neither direction starves the other.
        unsigned sent = 0;
        if (acknowledge || transport_.owes_promptly()) { sent += transport_.respond(*this, room - room / 2); }
        if (is_sending() && !failing()) { sent += transport_.request(*this, room - sent); }
        if (transport_.owes_promptly() && !failing()) { sent += transport_.respond(*this, room - sent); }
        settle();
        return sent == room;
    }

    ListNode<IbQp> ready_node{this};
    ListNode<IbQp> owing_node{this};

    // ---- For the transport.

    static constexpr unsigned psn_bits = Link::psn_bits;
    static constexpr Duration min_probe = Link::min_probe;

    [[nodiscard]] const ib::Settings& settings() const noexcept { return settings_; }
    [[nodiscard]] Time now() const noexcept { return worker_.now(); }
    [[nodiscard]] std::uint32_t window_share() const noexcept { return worker_.window_share(); }
    void count(Counter counter, std::uint64_t amount = 1) noexcept { worker_.counters.add(counter, amount); }

    template <class Visit>
    bool access(KeyUser user, std::uint32_t key, std::uint64_t address, std::uint32_t length, unsigned rights,
                Visit visit) noexcept {
        return HostQp::access(user, key, address, length, rights, [&](MutableBytes piece) {
            visit(piece);
            worker_.link.touched_until(piece.data() + piece.size());
        });
    }

    [[nodiscard]] ib::Aim aim(const Destination& destination) noexcept {
        const Route* const route = device_.find_route(destination.handle, domain());
        if (route == nullptr) { return ib::Aim::invalid; }
        return aim_at(*route, destination.qp) != 0 ? ib::Aim::ready : ib::Aim::wait;
    }

    [[nodiscard]] std::byte* start_packet(std::uint32_t bytes) noexcept { return worker_.link.start_packet(bytes); }
    std::byte* fill(std::byte* to, Bytes from) noexcept { return worker_.link.fill(to, from); }
    void send_packet(std::uint32_t bytes) noexcept { worker_.link.send_packet(bytes); }

    ib::Direct copy_directly(const SendWqe& wqe, bool is_oldest) noexcept {
        return worker_.link.copy_directly(*this, route_, wqe, is_oldest);
    }

    // ---- For a link that lends memory.

    [[nodiscard]] Route& route() noexcept { return route_; }

    /// The remote rights that the peer's requests would find just now.
    [[nodiscard]] unsigned rights_of_peer() const noexcept {
        if (type() != IBV_QPT_RC || !is_receiving()) { return 0; }
        return settings_.access & (settings_.max_reads_in != 0 ? access_remote : unsigned{IBV_ACCESS_REMOTE_WRITE});
    }

private:
    [[nodiscard]] bool is_receiving() const noexcept { return state() >= IBV_QPS_RTR && state() != IBV_QPS_ERR; }
    [[nodiscard]] bool is_sending() const noexcept { return state() == IBV_QPS_RTS || state() == IBV_QPS_SQD; }

    [[nodiscard]] bool has_packets() noexcept {
        return transport_.owes_promptly() || (is_sending() && transport_.has_work(*this));
    }

    /// Zero while the next hop is being resolved, or is full: packets wait for that, rather than being lost.
    unsigned aim_at(const Route& route, std::uint32_t qp) noexcept {
        const unsigned room = worker_.link.aim(route, qp);
        if (room != 0) [[likely]] { return room; }
        was_blocked_ = true;
        Link::recheck == Duration{} ? worker_.block(*this) : worker_.timers.set(timer_, now() + Link::recheck);
        return 0;
    }

    /// A failure cannot wait, since the next packet would find the transport broken. The rest is done once a turn.
    void attend() noexcept {
        if (failing()) [[unlikely]] { enter_failure(); }
        // A lone ACK waits for the next turn anyway, and the program is waiting for this one to end.
        transport_.owes_anything() && !has_packets() ? worker_.owe(*this) : worker_.schedule(*this);
    }

    /// Brings the worker's lists and timers up to date with the transport.
    void settle() noexcept {
        if (failing()) [[unlikely]] { return enter_failure(); }
        if (transport_.owes_anything()) { worker_.owe(*this); }
        worker_.timers.set(timer_, transport_.deadline());
        set_busy(transport_.uses_window());
        if (announce_drained_ && transport_.drained()) [[unlikely]] {
            announce_drained_ = false;
            raise(IBV_EVENT_SQ_DRAINED);
        }
    }

    void set_busy(bool busy) noexcept {
        if (busy != std::exchange(busy_, busy)) { worker_.add_busy(busy ? 1 : -1); }
    }

    [[gnu::noinline]] void enter_failure() noexcept {
        // Flushing to SQE may overflow a CQ, which leads on to ERR.
        while (failing()) {
            if (failure() == IBV_QPS_ERR) { stop(); }
            flush(failure());
        }
    }

    /// Leaves the wire, but first sends a waiting ACK: the program may have seen that message and acted on it.
    void stop() noexcept {
        worker_.link.recall(route_);
        if (transport_.owes_anything() && !transport_.owes_promptly() && !lost_completion() &&
            worker_.link.room() != 0 && aim_at(route_, settings_.peer_qp) != 0) {
            transport_.respond(*this, 1);
            worker_.link.flush();
        }
        transport_ = ib::Transport<IbQp>{ib::service_of(type())};
        announce_drained_ = false;
        set_busy(false);
    }

    void stop_from_outside() noexcept {
        const auto section = worker_.enter();
        stop();
    }

    Result<> apply(const ibv_qp_attr& next, unsigned mask) override {
        const ibv_qp_state from = state();
        const ibv_qp_state to = next.qp_state;
        if (to == IBV_QPS_RESET || to == IBV_QPS_ERR) {
            stop_from_outside();
            to == IBV_QPS_ERR ? flush(IBV_QPS_ERR) : clear();
            route_ = {};
            return {};
        }
        if (from == IBV_QPS_SQD && !transport_.drained()) {
            return rpdk::fail(std::errc::device_or_resource_busy, "the send queue is still draining",
                              "poll until IBV_EVENT_SQ_DRAINED, or until sq_draining is 0");
        }
        worker_.link.recall(route_);
        if ((mask & IBV_QP_AV) != 0) {
            route_ = RPDK_TRY(device_.route(next.ah_attr, {ib::service_of(type()), number(), next.dest_qp_num}));
        }

        settings_ = settings_from(next);
        transport_.reserve_reads(next.max_dest_rd_atomic);
        if (from == IBV_QPS_INIT) { transport_.start_receiving(next.rq_psn); }
        if (from == IBV_QPS_RTR) { transport_.start_sending(*this, next.sq_psn); }
        awaits_first_packet_ = to == IBV_QPS_RTR && !is_datagram();
        announce_drained_ = next.en_sqd_async_notify != 0;
        worker_.schedule(*this);
        return {};
    }

    [[nodiscard]] ib::Settings settings_from(const ibv_qp_attr& next) const {
        return {.qp = number(),
                .peer_qp = next.dest_qp_num,
                .mtu = mtu_bytes(is_datagram() ? device_.mtu() : next.path_mtu),
                .qkey = next.qkey,
                .pkey = device_.pkeys(next.port_num)[next.pkey_index],
                .access = static_cast<std::uint8_t>(next.qp_access_flags & access_remote),
                .max_reads_out = next.max_rd_atomic,
                .max_reads_in = next.max_dest_rd_atomic,
                .ack_timeout = next.timeout,
                .retry_count = next.retry_cnt,
                .rnr_retry_count = next.rnr_retry,
                .rnr_delay = next.min_rnr_timer,
                .draining = next.qp_state == IBV_QPS_SQD};
    }

    IbDevice<Link>& device_;
    IbWorker<Link>& worker_;
    ib::Settings settings_;
    bool busy_ = false;
    bool was_blocked_ = false;
    bool awaits_first_packet_ = false;
    bool announce_drained_ = false;
    ib::Transport<IbQp> transport_;
    Route route_{};
    typename TimerWheel<IbQp>::Timer timer_{this};
    std::map<IpAddress, std::shared_ptr<const void>> groups_;
};

}  // namespace rpdk
