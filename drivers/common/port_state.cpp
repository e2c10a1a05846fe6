#include "common/port_state.hpp"

namespace rpdk {

void PortState::set_link(bool up) {
    const std::lock_guard lock{mutex_};
    const bool was_active = active();
    if (std::exchange(link_up_, up).has_value()) { announce(was_active); }
}

Result<> PortState::modify(const PortChange& change) {
    const std::lock_guard lock{mutex_};
    capabilities_ = (capabilities_ | change.set_capabilities) & ~change.clear_capabilities;
    if (change.reset_violations) {
        qkey_violations_forgiven_ = device_.counter(Counter::rx_drop_qkey);
        pkey_violations_forgiven_ = device_.counter(Counter::rx_drop_pkey);
    }
    const bool was_active = active();
    enabled_ = change.enabled.value_or(enabled());
    announce(was_active);
    return {};
}

void PortState::announce(bool was_active) noexcept {
    if (active() != was_active) { events_.raise(active() ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR); }
}

ibv_port_attr PortState::query() const {
    // PortPhysicalState (IBTA volume 1, 14.2.5.6).
    constexpr std::uint8_t polling = 2;
    constexpr std::uint8_t disabled = 3;
    constexpr std::uint8_t link_up = 5;

    const std::lock_guard lock{mutex_};
    ibv_port_attr attributes{};
    attributes.state = active() ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
    attributes.phys_state = active() ? link_up : enabled() ? polling : disabled;
    attributes.port_cap_flags = capabilities_;
    attributes.max_msg_sz = device_.info.max_message;
    attributes.gid_tbl_len = static_cast<int>(device_.gids(port_).size());
    attributes.pkey_tbl_len = static_cast<std::uint16_t>(device_.pkeys(port_).size());
    attributes.qkey_viol_cntr =
        static_cast<std::uint32_t>(device_.counter(Counter::rx_drop_qkey) - qkey_violations_forgiven_);
    attributes.bad_pkey_cntr =
        static_cast<std::uint32_t>(device_.counter(Counter::rx_drop_pkey) - pkey_violations_forgiven_);
    attributes.max_vl_num = 1;
    return attributes;
}

}  // namespace rpdk
