#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "base/alarm.hpp"
#include "net/stack.hpp"

namespace rpdk {

/// A port's addresses, ARP, neighbour discovery and ping replies, over any Ethernet queue. Worker 0 feeds and polls
/// it, and `send` is called only then; the rest may be called from any thread.
class EthernetService {
public:
    struct NextHop {
        IpAddress source;
        ibv_gid_type version;
        std::shared_ptr<const net::Neighbour> neighbour;
        bool is_self;
    };

    /// It rings `alarm` when it needs a poll.
    EthernetService(net::Interface interface, std::uint8_t port, ibv_gid_type preferred, Alarm& alarm,
                    net::Stack::Send send);

    [[nodiscard]] const net::Interface& interface() const noexcept { return interface_; }
    [[nodiscard]] std::span<const ibv_gid_entry> gids() const noexcept { return gids_; }
    [[nodiscard]] const Counters& counters() const noexcept { return counters_; }

    Result<ibv_ah_attr> path_to(const IpAddress& destination) const;

    /// Starts to resolve the path's next hop, and does not wait.
    Result<NextHop> next_hop(const ibv_ah_attr& path);

    void receive(const net::Frame& frame, Time now);
    void link_came_up(Time now);
    void poll(Time now);

private:
    const net::Interface interface_;
    const std::vector<ibv_gid_entry> gids_;
    Alarm& alarm_;

    std::mutex mutex_;
    Counters counters_;
    net::Stack stack_;
};

}  // namespace rpdk
