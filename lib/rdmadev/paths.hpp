#pragma once

#include <infiniband/verbs.h>

#include "rdmadev/driver.hpp"

namespace rpdk {

inline constexpr std::uint8_t default_hop_limit = 64;

/// The GRH's next header when a BTH follows at once, as in InfiniBand and RoCEv1.
inline constexpr std::uint8_t next_header_bth = 0x1b;

Result<> check_port(const driver::Device& device, std::uint8_t port);
Result<> check_path(driver::Device& device, const ibv_ah_attr& path);

[[nodiscard]] ibv_ah_attr global_path(const ibv_gid_entry& source, const IpAddress& destination) noexcept;

Result<ibv_ah_attr> reply_path(const driver::Device& device, std::uint8_t port, const ibv_wc& completion,
                               std::span<const std::byte, grh_bytes> grh);

}  // namespace rpdk
