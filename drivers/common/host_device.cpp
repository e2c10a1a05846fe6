#include "common/host_device.hpp"

#include "common/host_queues.hpp"

namespace rpdk {
namespace {

class HostMr final : public driver::Mr {
public:
    HostMr(driver::Pd& domain, const driver::RegionSetup& memory, KeyTable::Key key) noexcept
        : Mr{domain, memory}, key_{std::move(key)} {
        local_key = remote_key = key_.value();
    }

    Result<> reregister(driver::Pd& domain, const driver::RegionSetup& memory) override;

private:
    KeyTable::Key key_;
};

class HostMw final : public driver::Mw {
public:
    HostMw(ibv_mw_type window_type, KeyTable::Key allocated) noexcept : Mw{window_type}, key_{std::move(allocated)} {
        key = key_.value();
    }

private:
    KeyTable::Key key_;
};

class HostPd final : public driver::Pd {
public:
    explicit HostPd(HostDevice& owner) noexcept : Pd{owner}, host_{owner}, serial_{owner.next_serial()} {}

    Result<> take_over(KeyTable::Key& key, const driver::RegionSetup& setup) {
        return host_.keys.replace_region(key, serial_, setup);
    }

    driver::Created<driver::Mr> register_memory(const driver::RegionSetup& setup) override {
        return std::make_unique<HostMr>(*this, setup, RPDK_TRY(host_.keys.add_region(serial_, setup)));
    }
    driver::Created<driver::Mw> allocate_window(ibv_mw_type type) override {
        return std::make_unique<HostMw>(type, RPDK_TRY(host_.keys.add_window(serial_, type)));
    }
    driver::Created<driver::Srq> create_srq(driver::Worker& worker, const SrqConfig& config) override {
        return std::make_unique<HostSrq>(worker, serial_, config);
    }
    driver::Created<driver::Ah> create_ah(const ibv_ah_attr& path) override { return host_.create_ah(serial_, path); }
    driver::Created<driver::Qp> create_qp(const driver::QpSetup& setup) override {
        return host_.create_qp(serial_, setup);
    }

private:
    HostDevice& host_;
    std::uint64_t serial_;
};

Result<> HostMr::reregister(driver::Pd& domain, const driver::RegionSetup& memory) {
    return static_cast<HostPd&>(domain).take_over(key_, memory);
}

}  // namespace

DeviceInfo host_device_info(unsigned workers) {
    DeviceInfo info{.workers = workers, .max_message = 1U << 31, .max_inline = 1024, .max_fast_region_pages = 65536};
    ibv_device_attr& limits = info.attributes;
    std::string_view{RPDK_VERSION}.copy(limits.fw_ver, sizeof limits.fw_ver - 1);
    limits.vendor_id = 0xffffff;  // The OUI that stands for none.
    limits.phys_port_cnt = 1;
    limits.max_mr_size = std::uint64_t{1} << 47;
    limits.page_size_cap = 0xfffff000;
    limits.max_mr = limits.max_mw = KeyTable::capacity;
    limits.max_qp_wr = 1 << 16;
    limits.max_srq_wr = 1 << 20;
    limits.max_cqe = 1 << 22;
    limits.max_sge = limits.max_sge_rd = limits.max_srq_sge = 32;
    limits.max_pd = limits.max_cq = limits.max_srq = INT32_MAX;  // Only memory limits these.
    limits.atomic_cap = IBV_ATOMIC_GLOB;                         // They are the processor's own.
    limits.device_cap_flags = IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_SRQ_RESIZE | IBV_DEVICE_MEM_WINDOW |
                              IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS |
                              IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_CURR_QP_STATE_MOD;
    return info;
}

driver::Created<driver::Pd> HostDevice::create_pd() { return std::make_unique<HostPd>(*this); }

driver::Created<driver::Cq> HostWorker::create_cq(std::uint32_t depth, void* context) {
    return std::make_unique<HostCq>(*this, depth, context);
}

}  // namespace rpdk
