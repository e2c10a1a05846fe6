#include "rdmadev/registry.hpp"

#include <algorithm>
#include <map>

#include "base/failures.hpp"
#include "rdmadev/access.hpp"

namespace rpdk {
namespace {

struct Driver {
    DriverRegistration::Open open;
    DriverRegistration::Needs needs;
};

auto& drivers() {
    static std::map<std::string, Driver> by_prefix;
    return by_prefix;
}

driver::Created<driver::Device> probe(std::string_view specification, unsigned lcores, bool has_eal) {
    if (!has_eal && needs_eal(specification)) {
        return fail(std::errc::operation_not_permitted, "it needs DPDK's EAL", "open it through rpdk::Eal");
    }
    const DeviceArguments arguments = RPDK_TRY(DeviceArguments::parse(specification));
    std::vector<std::string> known;
    for (const auto& [prefix, driver] : drivers()) {
        if (arguments.instance().starts_with(prefix)) { return driver.open(arguments, lcores); }
        known.push_back(prefix + "N");
    }
    return fail(std::errc::no_such_device, "no driver has this name", "the devices are " + comma_separated(known));
}

}  // namespace

DriverRegistration::DriverRegistration(std::string_view name, Open open, Needs needs) {
    drivers().emplace(fmt::format("{}{}", device_prefix, name), Driver{open, needs});
}

bool needs_eal(std::string_view specification) {
    return std::ranges::any_of(drivers(), [&](const auto& pair) {
        return specification.starts_with(pair.first) && pair.second.needs == DriverRegistration::Needs::eal;
    });
}

Result<Device> open_device(std::string_view specification, unsigned lcores, std::shared_ptr<const void> environment) {
    driver::Created<driver::Device> device = probe(specification, lcores, environment != nullptr);
    if (!device) {
        Error& error = device.error();
        error.cause = fmt::format("{}: {}", specification.substr(0, specification.find(',')), error.cause);
    }
    return internal::Access::adopt<Device>(std::move(device), {std::move(environment)});
}

}  // namespace rpdk
