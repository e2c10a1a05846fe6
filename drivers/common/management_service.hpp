#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "base/alarm.hpp"
#include "common/mad_channel.hpp"
#include "ib/connection_manager.hpp"

namespace rpdk {

/// Connections and management agents on a port's QP1, for any driver that has one. Worker 0 polls it; the rest may be
/// called from any thread.
class ManagementService final : MadChannel::Client, ib::cm::ConnectionManager::Observer {
public:
    /// It rings `alarm` when it needs a poll. The driver does so too, when QP1 has received.
    static Result<std::unique_ptr<ManagementService>> start(driver::Device& device, std::uint8_t port, ibv_mtu mtu,
                                                            Alarm& alarm);

    ManagementService(driver::Device& device, std::uint8_t port, ibv_mtu mtu, Alarm& alarm);

    driver::Created<driver::Listener> listen(const Endpoint& local, const ListenOptions& options);
    driver::Created<driver::Connection> connect(const std::shared_ptr<driver::Qp>& qp, const Endpoint& peer,
                                                const ConnectionOptions& options);
    driver::Created<driver::MadAgent> open_agent(std::uint8_t management_class);

    /// Polls a CQ of worker 0, which must not call this again from within.
    void poll(Time now);

    [[nodiscard]] bool has_unsent() const noexcept { return channel_.has_unsent(); }
    [[nodiscard]] const Counters& counters() const noexcept { return counters_; }

private:
    class Agent;
    class Connection;
    class Listener;
    using Admission = ib::cm::ConnectionManager::Admission;

    void take(const Mad& mad, Time now) override;
    void undeliverable(const Mad& mad, Time now) override;

    void send(const Mad& mad) override;
    Admission admit(ib::cm::Session& session) override;
    void changed(ib::cm::Session& session) override;

    [[nodiscard]] Listener* find_listener(const Endpoint& local) const;

    driver::Device& device_;
    std::uint8_t port_;
    Alarm& alarm_;

    std::mutex mutex_;
    Counters counters_;
    MadChannel channel_;
    ib::cm::ConnectionManager manager_;
    std::multimap<std::uint16_t, Listener*> listeners_;
    std::map<std::uint8_t, Agent*> agents_;
};

}  // namespace rpdk
