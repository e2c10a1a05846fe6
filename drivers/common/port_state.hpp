#pragma once

#include <atomic>
#include <mutex>

#include "rdmadev/driver.hpp"

namespace rpdk {

/// The part of a port that the host keeps: whether it is up, its capability mask, and its violation counts.
class PortState {
public:
    PortState(driver::Device& device, std::uint8_t port) noexcept
        : device_{device}, port_{port}, events_{device.events, nullptr, port} {}

    /// Workers check this once for each burst.
    [[nodiscard]] bool enabled() const noexcept { return enabled_.load(std::memory_order_relaxed); }

    /// The link's first state raises no event.
    void set_link(bool up);

    Result<> modify(const PortChange& change);

    /// All but the link's own layer, speed and MTU.
    [[nodiscard]] ibv_port_attr query() const;

private:
    [[nodiscard]] bool active() const noexcept { return link_up_.value_or(false) && enabled(); }
    void announce(bool was_active) noexcept;

    driver::Device& device_;
    std::uint8_t port_;
    mutable std::mutex mutex_;
    EventSource events_;
    std::optional<bool> link_up_;
    std::atomic<bool> enabled_{true};
    std::uint32_t capabilities_ = IBV_PORT_CM_SUP;
    std::uint64_t qkey_violations_forgiven_ = 0;
    std::uint64_t pkey_violations_forgiven_ = 0;
};

}  // namespace rpdk
