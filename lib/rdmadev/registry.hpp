#pragma once

#include <memory>
#include <string_view>

#include <rpdk/device.hpp>

#include "rdmadev/device_arguments.hpp"
#include "rdmadev/driver.hpp"

namespace rpdk {

/// What every device's instance name starts with; the driver's name follows.
inline constexpr std::string_view device_prefix = "rdma_";

/// A driver announces itself by defining one of these at namespace scope.
class DriverRegistration {
public:
    /// `lcores` is how many workers the device should have unless its arguments say otherwise.
    using Open = driver::Created<driver::Device> (*)(const DeviceArguments& arguments, unsigned lcores);

    enum class Needs : std::uint8_t { nothing, eal };

    DriverRegistration(std::string_view name, Open open, Needs needs);
};

/// Whether the driver that `specification` names runs only where DPDK's EAL does.
[[nodiscard]] bool needs_eal(std::string_view specification);

/// Opens the device that `specification` names. It keeps `environment` alive, which is the EAL or null.
Result<Device> open_device(std::string_view specification, unsigned lcores, std::shared_ptr<const void> environment);

}  // namespace rpdk
