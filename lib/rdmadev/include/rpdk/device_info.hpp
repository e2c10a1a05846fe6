#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace rpdk {

/// What a device may lack. A call that needs a missing capability fails with EOPNOTSUPP. RC, SEND, WRITE, READ and
/// connections are always there.
enum class Capability : std::uint8_t {
    uc,
    ud,  ///< With address handles.
    address_handle_modify,
    multicast,
    management_datagrams,
    send_immediate,
    write_immediate,
    atomics,
    invalidate,  ///< Local, and send-with-invalidate.
    reregistration,
    fast_registration,
    page_list_regions,
    dma_regions,
    windows_type1,
    windows_type2,
    cq_resize,
    srq,
    srq_resize,
    srq_limit,
    send_queue_drain,
    port_modify,
    loopback,  ///< Two QPs of one device can talk.
};
inline constexpr unsigned capability_count = static_cast<unsigned>(Capability::loopback) + 1;

[[nodiscard]] std::string_view name(Capability capability) noexcept;

class Capabilities {
public:
    constexpr Capabilities() noexcept = default;
    constexpr Capabilities(std::initializer_list<Capability> list) noexcept {
        for (const Capability capability : list) { bits_ |= bit(capability); }
    }

    [[nodiscard]] constexpr bool has(Capability capability) const noexcept { return (bits_ & bit(capability)) != 0; }
    friend constexpr bool operator==(Capabilities, Capabilities) = default;

private:
    static constexpr std::uint64_t bit(Capability capability) noexcept {
        return std::uint64_t{1} << static_cast<unsigned>(capability);
    }

    std::uint64_t bits_ = 0;
};

/// Bytes of private data that each step of a connection can carry.
struct PrivateDataLimits {
    std::uint32_t connect = 0;
    std::uint32_t accept = 0;
    std::uint32_t reject = 0;
};

struct DeviceInfo {
    std::string name{};
    std::string driver{};
    ibv_transport_type transport = IBV_TRANSPORT_IB;
    int numa_node = -1;  ///< -1 if the device is on none.
    unsigned workers = 1;
    Capabilities capabilities{};
    ibv_device_attr attributes{};  ///< Its limits, and phys_port_cnt. Ports count from 1.
    std::uint32_t max_message = 0;
    std::uint32_t max_inline = 0;
    std::uint32_t max_fast_region_pages = 0;
    PrivateDataLimits private_data{};
};

/// The payload bytes that an ibv_mtu stands for.
[[nodiscard]] constexpr std::uint32_t mtu_bytes(ibv_mtu mtu) noexcept { return 128U << mtu; }

}  // namespace rpdk
