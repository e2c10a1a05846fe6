#pragma once

#include <memory>

#include "common/ethernet_service.hpp"
#include "common/ib_device.hpp"
#include "roce/ethdev.hpp"
#include "roce/link.hpp"
#include "roce/steering.hpp"

namespace rpdk::roce {

/// RoCE in software, on any DPDK port.
class Device final : public IbDevice<Link> {
public:
    static driver::Created<driver::Device> open(const DeviceArguments& arguments, unsigned lcores);

    Device(DeviceInfo description, ibv_mtu active_mtu, std::unique_ptr<Ethdev> ethdev, net::Interface interface,
           ibv_gid_type version);
    ~Device() override;

    [[nodiscard]] ibv_port_attr query_port(std::uint8_t port) override;
    [[nodiscard]] std::span<const ibv_gid_entry> gids(std::uint8_t /*port*/) const override { return ethernet_.gids(); }
    Result<ibv_ah_attr> path_to(const IpAddress& destination) const override { return ethernet_.path_to(destination); }
    [[nodiscard]] std::uint64_t counter(Counter counter) const override;
    Result<Route> route(const ibv_ah_attr& path, const Flow& flow) override;

    // ---- For links.

    [[nodiscard]] const Ethdev& ethdev() const noexcept { return *ethdev_; }
    [[nodiscard]] const net::Interface& interface() const noexcept { return ethernet_.interface(); }

    /// On worker 0, after each turn.
    void serve(Time now) noexcept {
        if (!serving_ && alarm.take(now)) [[unlikely]] { run_services(now); }
    }

    FrameRing control{256};            ///< What is not RoCE, for worker 0.
    FrameRing outbox{handover_depth};  ///< From workers that have no queue, for worker 0 to send.

private:
    [[nodiscard]] std::uint32_t shape_qp_number(std::uint32_t random, unsigned owner) const override {
        return steering_.qp_number(random, owner);
    }

    void run_services(Time now) noexcept;
    void watch_link(Time now);

    std::unique_ptr<Ethdev> ethdev_;
    Steering steering_;
    EthernetService ethernet_;
    Time next_link_check_{};
    bool announced_ = false;
    bool serving_ = false;  ///< The services poll a CQ, and so give worker 0 a turn within its turn.
};

}  // namespace rpdk::roce
