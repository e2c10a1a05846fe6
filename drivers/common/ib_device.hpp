#pragma once

#include <memory>
#include <vector>

#include "base/alarm.hpp"
#include "base/random.hpp"
#include "common/ib_worker.hpp"
#include "common/management_service.hpp"
#include "common/port_state.hpp"

namespace rpdk {

/// What any device that runs the InfiniBand transport on the host reports. The driver adds its name and GUID.
[[nodiscard]] DeviceInfo ib_device_info(unsigned workers);

inline constexpr std::uint32_t ib_max_qps = 1 << 17;
inline constexpr std::uint32_t ib_max_address_handles = 1 << 17;

/// A one-port device that runs the InfiniBand transport on the host. A driver derives from it, makes the workers, and
/// says how a path becomes a route.
template <class Link>
class IbDevice : public HostDevice {
public:
    using Qp = IbQp<Link>;
    using Route = typename Link::Route;

    IbDevice(DeviceInfo description, ibv_mtu mtu) : HostDevice{std::move(description)}, mtu_{mtu} {}

    virtual Result<Route> route(const ibv_ah_attr& path, const Flow& flow) = 0;

    [[nodiscard]] ibv_mtu mtu() const noexcept { return mtu_; }
    IbWorker<Link>& worker(unsigned index) final { return *workers_[index]; }

    Result<> modify_port(std::uint8_t /*port*/, const PortChange& change) override { return port_state.modify(change); }

    Result<Location> locate(const Endpoint& peer, ServiceSpace space, const Endpoint& local) final {
        return management_->locate(peer, space, local);
    }
    driver::Created<driver::Reservation> reserve(const Endpoint& local, ServiceSpace space) final {
        return management_->reserve(local, space);
    }
    driver::Created<driver::Connection> connect(const driver::ConnectingQp& qp, const Endpoint& peer,
                                                ServiceSpace space, const ConnectionOptions& options) final {
        return management_->connect(qp, peer, space, options);
    }
    driver::Created<driver::MadAgent> open_mad_agent(std::uint8_t /*port*/, std::uint8_t management_class) final {
        return management_->open_agent(management_class);
    }

    [[nodiscard]] std::uint64_t counter(Counter counter) const override {
        std::uint64_t total = management_ != nullptr ? management_->counters()[counter] : 0;  // It asks as it starts.
        for (const auto& each : workers_) { total += each->counters[counter]; }
        return total;
    }

    driver::Created<driver::Qp> create_qp(std::uint64_t domain, const driver::QpSetup& setup) final {
        const unsigned owner = static_cast<IbWorker<Link>&>(setup.send_cq->worker).index;
        const auto draw = [&] {
            std::uint32_t number = 0;
            while (number <= ib::gsi_qp || number == multicast_qp) {
                number = shape_qp_number(secure_random() >> 8, owner);
            }
            return number;
        };
        // QP1 is the first to be made, so its slot is free.
        const std::uint32_t number =
            RPDK_TRY(qps_.reserve([&] { return setup.type == qp_type_gsi ? ib::gsi_qp : draw(); }));
        auto qp = std::make_unique<Qp>(*this, domain, setup, number);
        qps_.publish(number, qp.get());
        return qp;
    }

    driver::Created<driver::Ah> create_ah(std::uint64_t domain, const ibv_ah_attr& path) final {
        Route first = RPDK_TRY(route(path, {}));
        const std::uint32_t handle = RPDK_TRY(routes_.reserve(secure_random));
        return std::make_unique<Ah>(*this, path, RouteEntry{handle, domain, std::move(first)});
    }

    // ---- For workers, inside a Quiescence::Section.

    [[nodiscard]] Qp* find_qp(std::uint32_t number) const noexcept {
        Qp* const qp = qps_.find(number);
        return qp != nullptr && qp->number() == number ? qp : nullptr;
    }

    [[nodiscard]] const Route* find_route(std::uint32_t handle, std::uint64_t domain) const noexcept {
        const RouteEntry* const entry = routes_.find(handle);
        return entry != nullptr && entry->handle == handle && entry->domain == domain ? &entry->route : nullptr;
    }

    /// For a QP that is being destroyed: other workers look at it to learn whose it is.
    void retire_qp(std::uint32_t number) {
        qps_.release(number);
        if (workers_.size() > 1) { quiescence.wait(); }
    }

    /// When the services next have work.
    Alarm alarm;
    PortState port_state{*this, 1};

protected:
    /// A driver may encode a QP's worker in its number.
    [[nodiscard]] virtual std::uint32_t shape_qp_number(std::uint32_t random, unsigned /*worker*/) const {
        return random;
    }

    template <class... LinkArguments>
    void add_worker(std::uint32_t window, LinkArguments&&... arguments) {
        workers_.push_back(std::make_unique<IbWorker<Link>>(*this, static_cast<unsigned>(workers_.size()), window,
                                                            std::forward<LinkArguments>(arguments)...));
    }

    /// Once the workers are there.
    Result<> start(Locator* locator = nullptr) {
        RPDK_TRY(Quiescence::enable());
        management_ = RPDK_TRY(ManagementService::start(*this, 1, mtu_, alarm, locator));
        return {};
    }

    [[nodiscard]] ManagementService* management() const noexcept { return management_.get(); }

    /// From the driver's destructor, while what its links use is still there.
    void stop() noexcept {
        // Connections that were destroyed last have left their farewells.
        const Time deadline = Clock::now() + std::chrono::milliseconds{50};
        while (management_ != nullptr && management_->has_unsent() && Clock::now() < deadline) { worker(0).poll(); }
        management_.reset();
        workers_.clear();
    }

private:
    struct RouteEntry {
        std::uint32_t handle;
        std::uint64_t domain;
        Route route;
    };

    class Ah final : public driver::Ah {
    public:
        Ah(IbDevice& owner, const ibv_ah_attr& destination, RouteEntry entry)
            : driver::Ah{owner, destination}, owner_{owner}, entry_{std::make_unique<RouteEntry>(std::move(entry))} {
            handle = entry_->handle;
            owner_.routes_.publish(handle, entry_.get());
        }

        ~Ah() override {
            owner_.routes_.release(handle);
            owner_.quiescence.wait();
        }

        Result<> modify(const ibv_ah_attr& destination) override {
            Route next = RPDK_TRY(owner_.route(destination, {}));
            auto entry = std::make_unique<RouteEntry>(RouteEntry{handle, entry_->domain, std::move(next)});
            owner_.routes_.publish(handle, entry.get());
            owner_.quiescence.wait();
            entry_ = std::move(entry);
            return {};
        }

        [[nodiscard]] driver::Reachability reachability() const noexcept override {
            return entry_->route.reachability();
        }

    private:
        IbDevice& owner_;
        std::unique_ptr<RouteEntry> entry_;
    };

    ibv_mtu mtu_;
    IdTable<Qp> qps_{"QPs", ib_max_qps, 0};
    IdTable<const RouteEntry> routes_{"address handles", ib_max_address_handles, 0};
    std::vector<std::unique_ptr<IbWorker<Link>>> workers_;
    std::unique_ptr<ManagementService> management_;
};

}  // namespace rpdk
