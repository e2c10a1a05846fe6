#include "common/management_service.hpp"

#include "base/failures.hpp"

namespace rpdk {

class ManagementService::Agent final : public driver::MadAgent {
public:
    Agent(ManagementService& service, std::uint8_t management_class)
        : MadAgent{service.device_, service.port_}, service_{service}, class_{management_class} {}

    ~Agent() override {
        const std::lock_guard lock{service_.mutex_};
        service_.agents_.erase(class_);
    }

    Result<> send(const Mad& mad) override {
        const ib::MadHeader header = ib::header_of(mad);
        if (header.base_version != ib::MadHeader::current_base_version || header.management_class != class_) {
            return invalid(fmt::format("the datagram has base version {} and class {:#x}", header.base_version,
                                       header.management_class),
                           fmt::format("this agent sends version 1 and class {:#x}", class_));
        }
        const std::lock_guard lock{service_.mutex_};
        service_.alarm_.ring();
        if (service_.channel_.send(mad)) { return {}; }
        return fail(std::errc::no_buffer_space, "too many management datagrams wait to be sent", "poll worker 0");
    }

    std::optional<Mad> receive() override {
        const std::lock_guard lock{service_.mutex_};
        if (received_.empty()) { return std::nullopt; }
        const Mad mad = received_.front();
        received_.pop_front();
        return mad;
    }

    /// With the mutex held. False if too many wait.
    bool offer(const Mad& mad) {
        if (received_.size() == max_waiting) { return false; }
        received_.push_back(mad);
        return true;
    }

private:
    static constexpr std::size_t max_waiting = 256;

    ManagementService& service_;
    std::uint8_t class_;
    std::deque<Mad> received_;
};

Result<std::unique_ptr<ManagementService>> ManagementService::start(driver::Device& device, std::uint8_t port,
                                                                    ibv_mtu mtu, Alarm& alarm, Locator* locator) {
    auto service = std::make_unique<ManagementService>(device, port, mtu, alarm, locator);
    RPDK_TRY(service->channel_.open());
    return service;
}

ManagementService::ManagementService(driver::Device& device, std::uint8_t port, ibv_mtu mtu, Alarm& alarm,
                                     Locator* locator)
    : device_{device},
      port_{port},
      alarm_{alarm},
      by_gid_{device, port},
      locator_{locator != nullptr ? *locator : by_gid_},
      gids_are_addresses_{(device.query_port(port).port_cap_flags & IBV_PORT_IP_BASED_GIDS) != 0},
      channel_{device, port, *this, counters_},
      manager_{
          *this, counters_, {device.info.attributes.node_guid, mtu, device.gids(port), device.query_port(port).lid}} {}

driver::Created<driver::MadAgent> ManagementService::open_agent(std::uint8_t management_class) {
    const std::lock_guard lock{mutex_};
    if (management_class == ib::cm::management_class || agents_.contains(management_class)) {
        return fail(std::errc::device_or_resource_busy,
                    fmt::format("management class {:#x} already has an agent on this port", management_class));
    }
    auto agent = std::make_unique<Agent>(*this, management_class);
    agents_.emplace(management_class, agent.get());
    return agent;
}

void ManagementService::poll(Time now) {
    const std::lock_guard lock{mutex_};
    // Answers first, in case one has come for a timer that is due; whatever the timers then send rings the alarm.
    alarm_.ring_by(channel_.poll(now));
    alarm_.ring_by(manager_.poll(now));
}

void ManagementService::peer_gone(std::uint16_t lid, Time now) {
    const std::lock_guard lock{mutex_};
    channel_.drain(now);
    manager_.peer_gone(lid, now);
    alarm_.ring();
}

void ManagementService::take(const Mad& mad, Time now) {
    ib::MadHeader header = ib::header_of(mad);
    if (header.base_version != ib::MadHeader::current_base_version) { return counters_.add(Counter::rx_drop_mad); }
    if (header.management_class == ib::cm::management_class) { return manager_.receive(mad, now); }
    if (const auto agent = agents_.find(header.management_class); agent != agents_.end()) {
        if (!agent->second->offer(mad)) { counters_.add(Counter::rx_drop_backlog); }
        return;
    }

    // A Get or a Set is always answered (IBTA volume 1, 13.4.6.3).
    counters_.add(Counter::rx_drop_mad);
    if (header.method != ib::MadHeader::get && header.method != ib::MadHeader::set) { return; }
    Mad response = mad;
    header.method = ib::MadHeader::get_response;
    header.status = ib::MadHeader::status_unsupported;
    store(response.bytes.data(), header);
    send(response);
}

void ManagementService::undeliverable(const Mad& mad, Time now) {
    if (ib::header_of(mad).management_class == ib::cm::management_class) { manager_.undeliverable(mad, now); }
}

void ManagementService::send(const Mad& mad) {
    channel_.send(mad);
    alarm_.ring();
}

}  // namespace rpdk
