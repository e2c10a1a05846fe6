#pragma once

#include <infiniband/verbs.h>

#include <string_view>

#include "rdmadev/driver.hpp"

namespace rpdk {

[[nodiscard]] std::string_view name(ibv_qp_state state) noexcept;

/// The attributes that a QP would have after a change, if the state table and the device's limits allow it.
Result<ibv_qp_attr> plan_change(driver::Device& device, ibv_qp_type type, const ibv_qp_attr& current,
                                const ibv_qp_attr& change, unsigned mask);

}  // namespace rpdk
