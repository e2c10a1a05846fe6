#include <rpdk/domain.hpp>

#include "base/failures.hpp"
#include "rdmadev/access.hpp"
#include "rdmadev/paths.hpp"
#include "rdmadev/protection.hpp"

namespace rpdk {

using driver::RegionSetup;
using internal::Access;
using internal::driver_of;

namespace {

/// The rights and options that drivers act on. Hints are dropped, as verbs allow.
Result<unsigned> check_access(unsigned access) {
    constexpr unsigned hints = unsigned{IBV_ACCESS_OPTIONAL_RANGE} | IBV_ACCESS_HUGETLB;
    constexpr unsigned known = IBV_ACCESS_LOCAL_WRITE | access_remote | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED;
    if ((access & IBV_ACCESS_ON_DEMAND) != 0) {
        return fail(std::errc::operation_not_supported, "there is no on-demand paging",
                    "leave out IBV_ACCESS_ON_DEMAND");
    }
    if (const unsigned unknown = access & ~(known | hints); unknown != 0) {
        return invalid(fmt::format("access flags {:#x} are unknown", unknown), "use ibv_access_flags");
    }
    if (!backs_remote_writes(access, access)) {
        return invalid("remote writes and atomics need local write access", "add IBV_ACCESS_LOCAL_WRITE");
    }
    return access & known;
}

Result<RegionSetup> contiguous(const DeviceInfo& device, MutableBytes memory, unsigned access,
                               std::optional<std::uint64_t> address) {
    const auto start = reinterpret_cast<std::uintptr_t>(memory.data());
    RegionSetup setup{.access = RPDK_TRY(check_access(access)), .length = memory.size(), .memory = memory.data()};
    setup.address = (access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : address.value_or(start);
    RPDK_TRY(check_limit("the region's length", setup.length, device.attributes.max_mr_size));
    if (wraps(setup.address, setup.length)) {
        return invalid("the region runs past the end of the address space", "give it a lower address");
    }
    return setup;
}

Result<driver::QpSetup> qp_setup(const driver::Device& device, const QpConfig& config) {
    const CompletionQueue* const receive_cq = config.receive_cq != nullptr ? config.receive_cq : config.send_cq;
    if (config.send_cq == nullptr || !*config.send_cq || !*receive_cq) {
        return invalid("a QP needs a CQ", "set QpConfig::send_cq");
    }
    if (config.srq != nullptr && !*config.srq) { return invalid("QpConfig::srq is an empty owner"); }

    const bool shared = config.srq != nullptr;
    const driver::QpSetup setup{.type = config.type,
                                .send_cq = &driver_of(*config.send_cq),
                                .receive_cq = &driver_of(*receive_cq),
                                .srq = shared ? &driver_of(*config.srq) : nullptr,
                                .cap = {.max_send_wr = config.send_depth,
                                        .max_recv_wr = shared ? 0 : config.receive_depth,
                                        .max_send_sge = config.max_send_sge,
                                        .max_recv_sge = shared ? 0 : config.max_receive_sge,
                                        .max_inline_data = config.max_inline},
                                .signal_all = config.signal_all,
                                .context = config.context};
    const driver::Worker& worker = setup.send_cq->worker;
    if (&worker.device != &device || &setup.receive_cq->worker != &worker ||
        (shared && &setup.srq->worker != &worker)) {
        return invalid("a QP's CQs and SRQ must belong to one worker of its domain's device");
    }

    const ibv_device_attr& limits = device.info.attributes;
    RPDK_TRY(check_limit("send_depth", setup.cap.max_send_wr, limits.max_qp_wr));
    RPDK_TRY(check_limit("receive_depth", setup.cap.max_recv_wr, limits.max_qp_wr));
    RPDK_TRY(check_limit("max_send_sge", setup.cap.max_send_sge, limits.max_sge));
    RPDK_TRY(check_limit("max_receive_sge", setup.cap.max_recv_sge, limits.max_sge));
    RPDK_TRY(check_limit("max_inline", setup.cap.max_inline_data, device.info.max_inline));
    return setup;
}

Result<> check_qp_type(const driver::Device& device, ibv_qp_type type) {
    if (type == IBV_QPT_RC) { return {}; }
    if (type == IBV_QPT_UC) { return device.require(Capability::uc); }
    if (type == IBV_QPT_UD) { return device.require(Capability::ud); }
    if (type == qp_type_gsi) {
        RPDK_TRY(device.require(Capability::management_datagrams));
        return fail(std::errc::device_or_resource_busy, "the connection service holds QP1",
                    "use Device::open_mad_agent()");
    }
    return fail(std::errc::operation_not_supported, fmt::format("there is no QP type {}", static_cast<unsigned>(type)),
                "use RC, UC or UD");
}

}  // namespace

Result<MemoryRegion> MemoryRegion::create(const std::shared_ptr<driver::Pd>& domain, const RegionSetup& setup) {
    MemoryRegion region = RPDK_TRY(Access::adopt<MemoryRegion>(domain->register_memory(setup), {domain}));
    region.copy_keys();
    return region;
}

void MemoryRegion::copy_keys() noexcept {
    address_ = object_->setup.address;
    length_ = object_->setup.length;
    local_key_ = object_->local_key;
    remote_key_ = object_->remote_key;
}

Result<> MemoryRegion::reregister(const RegionChange& change) {
    driver::Mr& region = *object_;
    const driver::Device& device = region.pd->device;
    RPDK_TRY(device.require(Capability::reregistration));
    if (region.setup.kind != RegionSetup::Kind::contiguous) {
        return invalid("only a region from register_memory() can be re-registered");
    }
    driver::Pd* const domain = change.domain != nullptr ? Access::object(*change.domain).get() : region.pd;
    if (domain == nullptr || &domain->device != &device) { return invalid("the new domain is not on the same device"); }

    const MutableBytes memory = change.memory.value_or(MutableBytes{region.setup.memory, region.setup.length});
    const bool keeps_address = !change.memory && (region.setup.access & IBV_ACCESS_ZERO_BASED) == 0;
    const RegionSetup setup = RPDK_TRY(contiguous(device.info, memory, change.access.value_or(region.setup.access),
                                                  keeps_address ? std::optional{region.setup.address} : std::nullopt));
    RPDK_TRY(region.reregister(*domain, setup));
    region.pd = domain;
    region.setup = setup;
    if (change.domain != nullptr) { region.parents = {Access::object(*change.domain)}; }
    copy_keys();
    return {};
}

std::uint32_t MemoryWindow::key() const noexcept { return object_->key; }
ibv_mw_type MemoryWindow::type() const noexcept { return object_->type; }

Destination AddressHandle::to(std::uint32_t qp, std::uint32_t qkey) const noexcept {
    return {object_->handle, qp, qkey};
}

ibv_ah_attr AddressHandle::query() const noexcept { return object_->path; }

Result<> AddressHandle::modify(const ibv_ah_attr& path) {
    RPDK_TRY(object_->device.require(Capability::address_handle_modify));
    RPDK_TRY(check_path(object_->device, path));
    RPDK_TRY(object_->modify(path));
    object_->path = path;
    return {};
}

Result<MemoryRegion> ProtectionDomain::register_memory(std::span<std::byte> memory, unsigned access,
                                                       std::optional<std::uint64_t> address) const {
    return MemoryRegion::create(object_, RPDK_TRY(contiguous(object_->device.info, memory, access, address)));
}

Result<MemoryRegion> ProtectionDomain::register_pages(const PageList& memory, unsigned access) const {
    RPDK_TRY(object_->device.require(Capability::page_list_regions));
    const unsigned rights = RPDK_TRY(check_access(access));
    const std::uint64_t pages = pages_used(memory);
    if (pages == 0) { return Failure{to_result(PostStatus::bad_page_list).error()}; }
    if ((rights & IBV_ACCESS_ZERO_BASED) != 0 && memory.address != 0) {
        return invalid("a zero-based page list starts at address 0");
    }
    return MemoryRegion::create(object_, {.kind = RegionSetup::Kind::page_list,
                                          .access = rights,
                                          .address = memory.address,
                                          .length = memory.length,
                                          .pages = memory.pages.first(pages),
                                          .page_size = memory.page_size});
}

Result<MemoryRegion> ProtectionDomain::register_dma(unsigned access) const {
    RPDK_TRY(object_->device.require(Capability::dma_regions));
    const unsigned rights = RPDK_TRY(check_access(access));
    return MemoryRegion::create(object_, {.kind = RegionSetup::Kind::dma, .access = rights, .length = UINT64_MAX});
}

Result<MemoryRegion> ProtectionDomain::allocate_fast_region(std::uint32_t max_pages) const {
    RPDK_TRY(object_->device.require(Capability::fast_registration));
    RPDK_TRY(check_range("max_pages", max_pages, 1, object_->device.info.max_fast_region_pages));
    return MemoryRegion::create(object_, {.kind = RegionSetup::Kind::fast, .max_pages = max_pages});
}

Result<MemoryWindow> ProtectionDomain::allocate_window(ibv_mw_type type) const {
    RPDK_TRY(check_range("the window's type", type, IBV_MW_TYPE_1, IBV_MW_TYPE_2));
    RPDK_TRY(object_->device.require(type == IBV_MW_TYPE_1 ? Capability::windows_type1 : Capability::windows_type2));
    return Access::adopt<MemoryWindow>(object_->allocate_window(type), {object_});
}

Result<AddressHandle> ProtectionDomain::create_address_handle(const ibv_ah_attr& path) const {
    RPDK_TRY(object_->device.require(Capability::ud));
    RPDK_TRY(check_path(object_->device, path));
    return Access::adopt<AddressHandle>(object_->create_ah(path), {object_});
}

Result<SharedReceiveQueue> ProtectionDomain::create_srq(const Worker& worker, const SrqConfig& config) const {
    const driver::Device& device = object_->device;
    RPDK_TRY(device.require(Capability::srq));
    if (&driver_of(worker).device != &device) { return invalid("the worker and the domain are on different devices"); }
    RPDK_TRY(check_range("the SRQ's depth", config.depth, 1, device.info.attributes.max_srq_wr));
    RPDK_TRY(check_limit("the SRQ's max_sge", config.max_sge, device.info.attributes.max_srq_sge));
    return Access::adopt<SharedReceiveQueue>(object_->create_srq(driver_of(worker), config), {object_});
}

Result<QueuePair> ProtectionDomain::create_qp(const QpConfig& config) const {
    RPDK_TRY(check_qp_type(object_->device, config.type));
    const driver::QpSetup setup = RPDK_TRY(qp_setup(object_->device, config));
    std::vector<std::shared_ptr<const void>> parents{object_, Access::object(*config.send_cq)};
    if (config.receive_cq != nullptr) { parents.emplace_back(Access::object(*config.receive_cq)); }
    if (config.srq != nullptr) { parents.emplace_back(Access::object(*config.srq)); }
    return Access::adopt<QueuePair>(object_->create_qp(setup), parents);
}

}  // namespace rpdk
