#include "network.hpp"

#include "common/ib_device.hpp"
#include "rdmadev/access.hpp"
#include "rdmadev/paths.hpp"

namespace rpdk::sim {
namespace {

struct SimRoute {
    IpAddress peer;

    [[nodiscard]] static driver::Reachability reachability() noexcept { return driver::Reachability::reachable; }
};

struct Arrival {
    const Flight& flight;

    [[nodiscard]] ib::Origin origin() const noexcept { return {.congested = flight.congested}; }
    [[nodiscard]] bool came_by(const SimRoute& route) const noexcept { return route.peer == flight.from; }
    [[nodiscard]] static bool is_for_us() noexcept { return true; }
    [[nodiscard]] IpAddress destination() const noexcept { return flight.to; }
};

template <unsigned PsnBits>
class Link : public LinkDefaults {
public:
    using Route = SimRoute;
    static constexpr unsigned psn_bits = PsnBits;

    Link(IbWorker<Link>& worker, Network& network, const IpAddress& address)
        : worker_{worker}, network_{network}, address_{address} {}

    [[nodiscard]] Time now() const noexcept { return network_.now(); }
    [[nodiscard]] unsigned room() const noexcept { return burst - sent_; }
    [[nodiscard]] unsigned aim(const Route& route, std::uint32_t /*qp*/) noexcept { return peer_ = route.peer, burst; }
    [[nodiscard]] std::byte* start_packet(std::uint32_t /*bytes*/) noexcept { return buffer_.data(); }

    void send_packet(std::uint32_t bytes) noexcept {
        ++sent_;
        network_.send({address_, peer_, {buffer_.begin(), buffer_.begin() + bytes}});
    }

    void flush() noexcept { sent_ = 0; }
    void after_turn(Time /*now*/) noexcept {}

    bool receive() noexcept {
        for (unsigned i = 0; i < burst; ++i) {
            const std::optional<Flight> flight = network_.receive(address_);
            if (!flight) { return false; }
            const ib::Packet packet = flight->packet();
            worker_.deliver(static_cast<IbDevice<Link>&>(worker_.device).find_qp(packet.destination_qp()), {&packet, 1},
                            Arrival{*flight});
        }
        return true;
    }

private:
    static constexpr unsigned burst = 32;

    IbWorker<Link>& worker_;
    Network& network_;
    IpAddress address_;
    IpAddress peer_;
    unsigned sent_ = 0;
    std::array<std::byte, 4096 + ib::max_payload_header> buffer_{};
};

template <unsigned PsnBits>
class Host final : public IbDevice<Link<PsnBits>> {
public:
    Host(Network& network, const IpAddress& address, std::uint32_t window)
        : IbDevice<Link<PsnBits>>{ib_device_info(1), IBV_MTU_4096}, gid_{address.gid(), 0, 1, IBV_GID_TYPE_IB, 0} {
        this->add_worker(window, network, address);
        must(this->start());
    }
    ~Host() override { this->stop(); }

    ibv_port_attr query_port(std::uint8_t /*port*/) override {
        ibv_port_attr attributes = this->port_state.query();
        attributes.active_mtu = this->mtu();
        return attributes;
    }
    [[nodiscard]] std::span<const ibv_gid_entry> gids(std::uint8_t /*port*/) const override { return {&gid_, 1}; }
    Result<ibv_ah_attr> path_to(const IpAddress& destination) const override { return global_path(gid_, destination); }
    Result<SimRoute> route(const ibv_ah_attr& path, const Flow& /*flow*/) override {
        return SimRoute{IpAddress::from_gid(path.grh.dgid)};
    }

private:
    ibv_gid_entry gid_;
};

}  // namespace

Device Network::add_host(std::uint32_t window, bool long_psns) {
    const IpAddress address = IpAddress::v4({192, 0, 2, ++hosts_});
    using internal::Access;
    return long_psns ? Access::wrap<Device>(std::make_shared<Host<31>>(*this, address, window))
                     : Access::wrap<Device>(std::make_shared<Host<24>>(*this, address, window));
}

bool Network::run(const std::function<bool()>& done, Duration limit) {
    for (const Time end = now_ + limit; !done();) {
        if (now_ > end) { return false; }
        // Time passes faster the longer the wire is quiet, so that a timer is never late by more than 2%.
        Time next = now_ + std::max<Duration>(1us, (now_ - last_activity_) / 50);
        for (const auto& [address, queue] : in_flight_) {
            if (!queue.empty()) { next = std::clamp(queue.begin()->first, now_ + 1us, next); }
        }
        now_ = next;
    }
    return true;
}

void Network::send(Flight flight) {
    last_activity_ = now_;
    if ((tap && !tap(flight)) || dice.chance(faults.loss)) { return; }
    const auto arrival = [this] {
        return now_ + latency + (dice.chance(faults.reordering) ? dice.below(300) * 1us : 0us);
    };
    auto& queue = in_flight_[flight.to];
    if (dice.chance(faults.duplication)) { queue.emplace(arrival(), flight); }
    queue.emplace(arrival(), std::move(flight));
}

std::optional<Flight> Network::receive(const IpAddress& at) {
    auto& queue = in_flight_[at];
    if (queue.empty() || queue.begin()->first > now_) { return std::nullopt; }
    last_activity_ = now_;
    return std::move(queue.extract(queue.begin()).mapped());
}

}  // namespace rpdk::sim
