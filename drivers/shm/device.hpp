#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "common/ib_device.hpp"
#include "rdmadev/device_arguments.hpp"
#include "shm/host_ports.hpp"
#include "shm/link.hpp"

namespace rpdk::shm {

/// An InfiniBand port whose fabric is shared memory. Each opening is a port of its own, with its own LID.
class Device final : public IbDevice<Link> {
public:
    struct Identity {
        std::string scope;  ///< Devices meet only within one.
        std::uint16_t lid = 0;
        bool as_ethernet = false;
    };

    static driver::Created<driver::Device> open(const DeviceArguments& arguments, unsigned lcores);

    Device(DeviceInfo description, Identity identity, std::shared_ptr<Directory> directory);
    ~Device() override;

    [[nodiscard]] ibv_port_attr query_port(std::uint8_t port) override;
    Result<> modify_port(std::uint8_t port, const PortChange& change) override;
    [[nodiscard]] std::span<const ibv_gid_entry> gids(std::uint8_t /*port*/) const override { return {&gid_, 1}; }
    Result<ibv_ah_attr> path_to(const IpAddress& destination) const override { return ports_.path_to(destination); }
    Result<Route> route(const ibv_ah_attr& path, const Flow& flow) override;

    // ---- For links.

    [[nodiscard]] std::string_view scope() const noexcept { return identity_.scope; }
    [[nodiscard]] std::uint16_t lid() const noexcept { return identity_.lid; }
    [[nodiscard]] Directory& directory() const noexcept { return *directory_; }

    void add_borrower(const std::shared_ptr<Inlet>& inlet);

    /// These are for worker 0, after a turn.
    void note_gone(std::uint16_t peer);
    [[nodiscard]] bool has_untold_deaths() const noexcept { return !gone_.empty(); }
    void serve(Time now) noexcept {
        if (!serving_ && alarm.take(now)) [[unlikely]] { run_services(now); }
    }

private:
    [[nodiscard]] std::uint32_t shape_qp_number(std::uint32_t random, unsigned owner) const override {
        return (random & ~qp_worker(qp_worker.mask)) | qp_worker(owner);
    }
    void run_services(Time now) noexcept;
    void recall_loans();

    const Identity identity_;
    const ibv_gid_entry gid_;
    const std::shared_ptr<Directory> directory_;
    Directory::Entry presence_;
    HostPorts ports_;
    std::vector<std::uint16_t> gone_;
    bool serving_ = false;  ///< The services poll a CQ, and so give worker 0 a turn within its turn.

    std::mutex borrowers_mutex_;
    std::vector<std::weak_ptr<Inlet>> borrowers_;
};

}  // namespace rpdk::shm
