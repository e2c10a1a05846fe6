#pragma once

#include <cstdint>
#include <optional>

#include <rpdk/address.hpp>

#include "base/bytes.hpp"
#include "rdmadev/paths.hpp"

namespace rpdk::shm {

/// The unicast range (IBTA volume 1, 4.1.3).
inline constexpr std::uint16_t first_lid = 1;
inline constexpr std::uint16_t last_lid = 0xbfff;

/// A QP's number holds its worker, so that a sender can put a packet straight into that worker's ring.
inline constexpr Bits<23, 18> qp_worker{};
inline constexpr unsigned max_workers = qp_worker.mask + 1;

/// One worker of one device.
struct Station {
    static constexpr std::uint32_t count = 0x10000 * max_workers;

    std::uint32_t number = 0;

    static constexpr Station of(std::uint16_t lid, unsigned worker) noexcept { return {lid * max_workers + worker}; }
    [[nodiscard]] constexpr std::uint16_t lid() const noexcept { return number / max_workers; }
    [[nodiscard]] constexpr unsigned worker() const noexcept { return number % max_workers; }
    friend constexpr bool operator==(Station, Station) = default;
};

/// The default subnet prefix, and a locally administered GUID that spells RPDK and ends with the LID.
[[nodiscard]] constexpr IpAddress gid_of(std::uint16_t lid) noexcept {
    return {{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 'R', 'P', 'D', 'K', 0, static_cast<std::uint8_t>(lid >> 8),
             static_cast<std::uint8_t>(lid)}};
}

/// Nothing unless it is the GID of a shm device.
[[nodiscard]] inline std::optional<std::uint16_t> lid_in(const IpAddress& gid) noexcept {
    const auto lid = static_cast<std::uint16_t>(gid.bytes[14] << 8 | gid.bytes[15]);
    return gid == gid_of(lid) && lid >= first_lid && lid <= last_lid ? std::optional{lid} : std::nullopt;
}

/// From a device's one GID to another device, or to a multicast group.
[[nodiscard]] inline ibv_ah_attr path_to_gid(const IpAddress& gid) noexcept {
    ibv_ah_attr path = global_path({.gid = {}, .gid_index = 0, .port_num = 1, .gid_type = 0, .ndev_ifindex = 0}, gid);
    path.dlid = lid_in(gid).value_or(last_lid + 1);
    return path;
}

}  // namespace rpdk::shm
