#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "base/alarm.hpp"
#include "common/locator.hpp"
#include "common/mad_channel.hpp"
#include "ib/connection_manager.hpp"

namespace rpdk {

/// Connections and management agents on a port's QP1, for any driver that has one. Worker 0 polls it; the rest may be
/// called from any thread.
class ManagementService final : MadChannel::Client, ib::cm::ConnectionManager::Observer {
public:
    /// It rings `alarm` when it needs a poll. The driver does so too, when QP1 has received. Without a `locator`, the
    /// port's addresses are its GIDs.
    static Result<std::unique_ptr<ManagementService>> start(driver::Device& device, std::uint8_t port, ibv_mtu mtu,
                                                            Alarm& alarm, Locator* locator = nullptr);

    ManagementService(driver::Device& device, std::uint8_t port, ibv_mtu mtu, Alarm& alarm, Locator* locator);

    Result<Location> locate(const Endpoint& peer, ServiceSpace space, const Endpoint& local);
    driver::Created<driver::Reservation> reserve(const Endpoint& local, ServiceSpace space);
    driver::Created<driver::Connection> connect(const driver::ConnectingQp& qp, const Endpoint& peer,
                                                ServiceSpace space, const ConnectionOptions& options);
    driver::Created<driver::MadAgent> open_agent(std::uint8_t management_class);

    /// Polls a CQ of worker 0, which must not call this again from within.
    void poll(Time now);

    /// Takes what QP1 has received, and then ends all connections with that port at once. Call it as poll().
    void peer_gone(std::uint16_t lid, Time now);

    [[nodiscard]] bool has_unsent() const noexcept { return channel_.has_unsent(); }
    [[nodiscard]] const Counters& counters() const noexcept { return counters_; }

private:
    class Agent;
    class Connection;
    class Listener;
    class Reservation;
    using Admission = ib::cm::ConnectionManager::Admission;

    class GidLocator final : public Locator {
    public:
        GidLocator(const driver::Device& device, std::uint8_t port) noexcept : device_{device}, port_{port} {}

        Result<Claim> claim(ServiceSpace space, const Endpoint& local) override;
        Result<Location> locate(ServiceSpace space, const Endpoint& peer) override;

    private:
        const driver::Device& device_;
        std::uint8_t port_;
    };

    void take(const Mad& mad, Time now) override;
    void undeliverable(const Mad& mad, Time now) override;

    void send(const Mad& mad) override;
    Admission admit(ib::cm::Session& session) override;
    void changed(ib::cm::Session& session) override;
    void relocate(ib::cm::Session& session) override;

    driver::Created<driver::Reservation> reserve_exactly(const Endpoint& local, ServiceSpace space);

    // With the mutex held.
    [[nodiscard]] Reservation* find_reservation(const Endpoint& local, ServiceSpace space) const;
    std::unique_ptr<driver::Connection> adopt(ib::cm::Session& request);

    driver::Device& device_;
    std::uint8_t port_;
    Alarm& alarm_;
    GidLocator by_gid_;
    Locator& locator_;
    const bool gids_are_addresses_;

    std::mutex mutex_;
    Counters counters_;
    MadChannel channel_;
    ib::cm::ConnectionManager manager_;
    std::multimap<std::pair<ServiceSpace, std::uint16_t>, Reservation*> reservations_;
    std::map<std::uint8_t, Agent*> agents_;
};

}  // namespace rpdk
