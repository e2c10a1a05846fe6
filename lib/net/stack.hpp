#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "net/interface.hpp"
#include "net/neighbours.hpp"
#include "rdmadev/counters.hpp"

namespace rpdk::net {

/// What a port must speak besides RDMA: ARP, neighbour discovery and ping. It does no I/O and is not thread-safe.
class Stack {
public:
    using Send = std::function<void(Bytes frame)>;

    /// Why a frame was dropped, if it was.
    using Drop = std::optional<Counter>;

    Stack(const Interface& interface, Send send) : interface_{interface}, send_{std::move(send)} {}

    [[nodiscard]] Neighbours& neighbours() noexcept { return neighbours_; }

    Drop receive(const Frame& frame, Time now);

    /// Returns when to call again.
    Time poll(Time now);

    /// When the link comes up: corrects what peers remember of us, and what we remember of them.
    void announce(Time now);

private:
    Drop receive_arp(const Frame& frame, Time now);
    Drop receive_icmp(const Frame& frame, const std::optional<Datagram>& datagram, Time now);
    Drop receive_discovery(const Frame& frame, const Datagram& datagram, Time now);

    void learn(const IpAddress& address, const MacAddress& mac, bool wanted, Time now);
    void solicit(const IpAddress& target);
    void send_arp(std::uint16_t operation, const IpAddress& ours, const IpAddress& target, const MacAddress& to);
    void advertise(const IpAddress& ours, const IpAddress& destination, const MacAddress& to);
    void send_icmp(IpFields ip, const MacAddress& to, Bytes message);

    std::byte* start_frame(const MacAddress& to, std::uint16_t type, std::size_t payload_bytes);
    void send_frame(const std::byte* end);

    const Interface& interface_;
    Send send_;
    Neighbours neighbours_;
    std::vector<std::byte> frame_;
    bool conflict_reported_ = false;
};

}  // namespace rpdk::net
