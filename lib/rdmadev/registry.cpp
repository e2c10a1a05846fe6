#include "rdmadev/registry.hpp"

#include <map>

#include "base/failures.hpp"
#include "rdmadev/access.hpp"

namespace rpdk {
namespace {

auto& drivers() {
    static std::map<std::string, DriverRegistration::Open> by_prefix;
    return by_prefix;
}

driver::Created<driver::Device> probe(std::string_view specification, unsigned lcores) {
    const DeviceArguments arguments = RPDK_TRY(DeviceArguments::parse(specification));
    std::vector<std::string> known;
    for (const auto& [prefix, open] : drivers()) {
        if (arguments.instance().starts_with(prefix)) { return open(arguments, lcores); }
        known.push_back(prefix + "N");
    }
    return fail(std::errc::no_such_device, "no driver has this name", "the devices are " + comma_separated(known));
}

}  // namespace

DriverRegistration::DriverRegistration(std::string_view name, Open open) {
    drivers().emplace(fmt::format("{}{}", device_prefix, name), open);
}

Result<Device> open_device(std::string_view specification, unsigned lcores, std::shared_ptr<const void> environment) {
    driver::Created<driver::Device> device = probe(specification, lcores);
    if (!device) {
        Error& error = device.error();
        error.cause = fmt::format("{}: {}", specification.substr(0, specification.find(',')), error.cause);
    }
    return internal::Access::adopt<Device>(std::move(device), {std::move(environment)});
}

}  // namespace rpdk
