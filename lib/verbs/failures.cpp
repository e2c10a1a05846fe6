#include "verbs/failures.hpp"

#include "base/log.hpp"

namespace rpdk::verbs {

int report(std::string_view call, const Error& error) {
    using enum std::errc;
    // Programs meet these as a matter of course: libfabric, for one, binds to each of the host's addresses in turn.
    const bool plain = error.code == operation_not_supported || error.code == device_or_resource_busy ||
                       error.code == address_not_available || error.code == already_connected;
    (plain ? log_info : log_once)(fmt::format("{}: {}", call, error.message()));
    return with_errno(static_cast<int>(error.code));
}

}  // namespace rpdk::verbs
