#pragma once

#include <atomic>
#include <cstdint>

#include "base/quiescence.hpp"
#include "common/key_table.hpp"
#include "rdmadev/driver_queues.hpp"

// A device whose queues and keys are kept by the host, whatever its transport.

namespace rpdk {

/// The limits that all such devices share. The driver adds its name, capabilities and private data.
[[nodiscard]] DeviceInfo host_device_info(unsigned workers);

class HostDevice : public driver::Device {
public:
    using Device::Device;

    driver::Created<driver::Pd> create_pd() final;

    virtual driver::Created<driver::Qp> create_qp(std::uint64_t domain, const driver::QpSetup& setup) = 0;
    virtual driver::Created<driver::Ah> create_ah(std::uint64_t domain, const ibv_ah_attr& path) = 0;

    /// A number that no other object of this device ever has.
    [[nodiscard]] std::uint64_t next_serial() noexcept { return ++serials_; }

    Quiescence quiescence;
    KeyTable keys{quiescence};

private:
    std::atomic<std::uint64_t> serials_{0};
};

class HostWorker : public driver::Worker {
public:
    explicit HostWorker(HostDevice& owner) : Worker{owner}, reader_{owner.quiescence.add_reader()} {}

    driver::Created<driver::Cq> create_cq(std::uint32_t depth, void* context) final;

    Counters counters;

    /// Hold it while using keys, or any other table of the device.
    [[nodiscard]] Quiescence::Section enter() noexcept { return Quiescence::Section{reader_}; }

private:
    Quiescence::Reader& reader_;
};

}  // namespace rpdk
