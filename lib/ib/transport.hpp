#pragma once

#include "ib/rc_requester.hpp"
#include "ib/rc_responder.hpp"
#include "ib/unreliable.hpp"

namespace rpdk::ib {

[[nodiscard]] constexpr Service service_of(ibv_qp_type type) noexcept {
    return type == IBV_QPT_RC ? Service::rc : type == IBV_QPT_UC ? Service::uc : Service::ud;
}

/// The InfiniBand transport of one QP, from RTR until it fails or is reset. It takes packets, work and the time from
/// its Host, and gives it packets, completions and a deadline.
template <class H>
class Transport {
public:
    explicit Transport(Service service) noexcept : service_{service} { static_assert(Host<H>); }

    void start_receiving(std::uint32_t psn) noexcept { responder_.start(psn); }
    void reserve_reads(unsigned depth) { responder_.reserve(depth); }

    void start_sending(H& host, std::uint32_t psn) noexcept {
        requester_.start(host, psn);
        sender_.start(psn);
    }

    /// Whether the packet is for this kind of QP, in its partition. If not, it is counted.
    [[nodiscard]] bool admits(H& host, const Packet& packet) const noexcept {
        if (packet.service() != service_ && packet.operation() != Operation::cnp) [[unlikely]] {
            host.count(Counter::rx_drop_wrong_transport);
            return false;
        }
        if (!pkeys_match(packet.pkey(), host.settings().pkey)) [[unlikely]] {
            host.count(Counter::rx_drop_pkey);
            return false;
        }
        return true;
    }

    /// Takes an admitted packet, whose integrity and source the host has checked.
    void receive(H& host, const Packet& packet, const Origin& origin) noexcept {
        if (packet.operation() == Operation::cnp) [[unlikely]] {
            host.count(Counter::rx_cnps);
            responder_.slow_down();
            return requester_.slow_down(host);
        }
        if (service_ == Service::ud) { return receive_datagram(host, packet, origin); }
        if (service_ == Service::uc) { return uc_receiver_.receive(host, packet); }
        if (origin.congested) [[unlikely]] { note_congestion(host, packet); }
        return packet.is_response() ? requester_.receive(host, packet) : responder_.receive(host, packet);
    }

    /// Sends up to `budget` packets of what the peer is owed, and returns how many.
    unsigned respond(H& host, unsigned budget) noexcept {
        if (!owes_cnp_ || budget == 0) [[likely]] { return responder_.transmit(host, budget); }
        owes_cnp_ = false;
        host.count(Counter::tx_cnps);
        send_headers(host, cnp_opcode, 0, false, std::array<std::byte, cnp_reserved_bytes>{});
        return 1 + responder_.transmit(host, budget - 1);
    }

    /// Sends up to `budget` packets from the send queue, and returns how many.
    unsigned request(H& host, unsigned budget) noexcept {
        if (service_ == Service::rc) { return requester_.transmit(host, budget); }
        return service_ == Service::uc ? sender_.template transmit<Service::uc>(host, budget)
                                       : sender_.template transmit<Service::ud>(host, budget);
    }

    [[nodiscard]] bool owes_anything() const noexcept { return responder_.owes_anything() || owes_cnp_; }
    [[nodiscard]] bool owes_promptly() const noexcept { return responder_.owes_promptly() || owes_cnp_; }
    [[nodiscard]] bool has_work(H& host) const noexcept {
        return service_ == Service::rc ? requester_.has_work(host) : sender_.has_work(host);
    }
    [[nodiscard]] bool uses_window() const noexcept { return requester_.uses_window(); }

    /// Whether every request that has started has also completed.
    [[nodiscard]] bool drained() const noexcept { return requester_.drained() && sender_.drained(); }

    [[nodiscard]] Time deadline() const noexcept { return requester_.deadline(); }

    /// Does nothing before the deadline.
    void expire(H& host) noexcept { requester_.expire(host); }

private:
    /// The pace at which DCQCN's senders expect to be told.
    static constexpr Duration cnp_interval = std::chrono::microseconds{50};

    void note_congestion(H& host, const Packet& packet) noexcept {
        host.count(Counter::rx_congestion_marks);
        // It is our window that sets the pace of READ responses.
        if (packet.operation() == Operation::read_response) { requester_.slow_down(host); }
        if (packet.operation() != Operation::ack && host.now() >= next_cnp_at_) {
            owes_cnp_ = true;
            next_cnp_at_ = host.now() + cnp_interval;
        }
    }

    Service service_;
    bool owes_cnp_ = false;
    RcRequester<H> requester_;
    RcResponder<H> responder_;
    UnreliableSender<H> sender_;
    UcReceiver<H> uc_receiver_;
    Time next_cnp_at_{};
};

}  // namespace rpdk::ib
