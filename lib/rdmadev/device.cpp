#include <rpdk/device.hpp>

#include "base/failures.hpp"
#include "rdmadev/access.hpp"
#include "rdmadev/paths.hpp"
#include "rdmadev/registry.hpp"

namespace rpdk {

using internal::Access;
using internal::driver_of;

std::string_view name(Capability capability) noexcept {
    static constexpr auto names = std::to_array<std::string_view>({"uc",
                                                                   "ud",
                                                                   "address_handle_modify",
                                                                   "multicast",
                                                                   "management_datagrams",
                                                                   "send_immediate",
                                                                   "write_immediate",
                                                                   "atomics",
                                                                   "invalidate",
                                                                   "reregistration",
                                                                   "fast_registration",
                                                                   "page_list_regions",
                                                                   "dma_regions",
                                                                   "windows_type1",
                                                                   "windows_type2",
                                                                   "cq_resize",
                                                                   "srq",
                                                                   "srq_resize",
                                                                   "srq_limit",
                                                                   "send_queue_drain",
                                                                   "port_modify",
                                                                   "loopback"});
    static_assert(names.size() == capability_count);
    return names[static_cast<unsigned>(capability)];
}

Result<CompletionQueue> Worker::create_cq(std::uint32_t depth, void* context) const {
    driver::Worker& worker = driver_of(*this);
    RPDK_TRY(check_range("the CQ's depth", depth, 1, worker.device.info.attributes.max_cqe));
    return Access::adopt<CompletionQueue>(worker.create_cq(depth, context), {object_});
}

Time Worker::doze() const noexcept { return driver_of(*this).doze(); }

int Worker::descriptor() const noexcept { return driver_of(*this).descriptor(); }

Result<Device> Device::open(std::string_view specification) { return open_device(specification, 1, nullptr); }

const DeviceInfo& Device::info() const noexcept { return object_->info; }

Result<ibv_port_attr> Device::query_port(std::uint8_t port) const {
    RPDK_TRY(check_port(*object_, port));
    return object_->query_port(port);
}

Result<> Device::modify_port(std::uint8_t port, const PortChange& change) const {
    RPDK_TRY(object_->require(Capability::port_modify));
    RPDK_TRY(check_port(*object_, port));
    return object_->modify_port(port, change);
}

Result<ibv_gid_entry> Device::query_gid(std::uint8_t port, std::uint32_t index) const {
    RPDK_TRY(check_port(*object_, port));
    RPDK_TRY(check_limit("the GID index", index, object_->gids(port).size() - 1));
    return object_->gids(port)[index];
}

Result<std::uint16_t> Device::query_pkey(std::uint8_t port, std::uint32_t index) const {
    RPDK_TRY(check_port(*object_, port));
    RPDK_TRY(check_limit("the P_Key index", index, object_->pkeys(port).size() - 1));
    return object_->pkeys(port)[index];
}

Result<ibv_ah_attr> Device::path_to(const IpAddress& destination) const {
    if (destination.is_unspecified()) { return invalid("there is no path to the unspecified address"); }
    return object_->path_to(destination);
}

Result<ibv_ah_attr> Device::reply_path(std::uint8_t port, const ibv_wc& completion,
                                       std::span<const std::byte, grh_bytes> grh) const {
    RPDK_TRY(object_->require(Capability::ud));
    RPDK_TRY(check_port(*object_, port));
    return rpdk::reply_path(*object_, port, completion, grh);
}

Result<Worker> Device::worker(unsigned index) const {
    if (index >= info().workers) {
        return invalid(fmt::format("{} has no worker {}, only {}", info().name, index, info().workers),
                       "give the EAL more lcores, or the device workers=N");
    }
    // A worker is part of its device, and shares its lifetime.
    return Access::wrap<Worker>(std::shared_ptr<driver::Worker>{object_, &object_->worker(index)});
}

Result<ProtectionDomain> Device::create_pd() const {
    return Access::adopt<ProtectionDomain>(object_->create_pd(), {object_});
}

Result<MadAgent> Device::open_mad_agent(std::uint8_t port, std::uint8_t management_class) const {
    RPDK_TRY(object_->require(Capability::management_datagrams));
    RPDK_TRY(check_port(*object_, port));
    return Access::adopt<MadAgent>(object_->open_mad_agent(port, management_class), {object_});
}

std::optional<Event> Device::next_event() const { return object_->events.next(); }

bool Device::has_events() const noexcept { return object_->events.any(); }

std::vector<CounterValue> Device::counters() const {
    std::vector<CounterValue> values;
    for (std::size_t i = 0; i < counter_names.size(); ++i) {
        values.push_back({counter_names[i], object_->counter(static_cast<Counter>(i))});
    }
    return values;
}

Result<> MadAgent::send(const Mad& mad) {
    RPDK_TRY(check_path(object_->device, mad.path));
    RPDK_TRY(check_range("the path's port", mad.path.port_num, object_->port, object_->port));
    return object_->send(mad);
}

std::optional<Mad> MadAgent::receive() { return object_->receive(); }

}  // namespace rpdk
