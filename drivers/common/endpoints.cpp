// The endpoints of a ManagementService: finding those of peers, and reserving and listening at our own.

#include <algorithm>

#include "base/failures.hpp"
#include "base/random.hpp"
#include "common/management_service.hpp"

namespace rpdk {
namespace {

using ib::cm::Session;

/// From the dynamic range (RFC 6335, 6).
std::uint16_t random_port() { return static_cast<std::uint16_t>(secure_random() | 0xc000); }

IpAddress address_of(const ibv_gid_entry& entry) { return IpAddress::from_gid(entry.gid); }

}  // namespace

Result<Locator::Claim> ManagementService::GidLocator::claim(ServiceSpace /*space*/, const Endpoint& local) {
    if (local.address.is_unspecified() || std::ranges::count(device_.gids(port_), local.address, address_of) != 0) {
        return nullptr;
    }
    return fail(std::errc::address_not_available,
                fmt::format("{} is not an address of {}", local.address.str(), device_.info.name),
                "give one of its ip= addresses, or none for all");
}

Result<Locator::Location> ManagementService::GidLocator::locate(ServiceSpace /*space*/, const Endpoint& peer) {
    const ibv_ah_attr path = RPDK_TRY(device_.path_to(peer.address));
    return Location{path, address_of(device_.gids(port_)[path.grh.sgid_index])};
}

class ManagementService::Reservation final : public driver::Reservation {
public:
    /// With the mutex held.
    Reservation(ManagementService& service, const Endpoint& endpoint, ServiceSpace space, Locator::Claim claim)
        : driver::Reservation{service.device_, endpoint},
          service_{service},
          claim_{std::move(claim)},
          entry_{service.reservations_.emplace(std::pair{space, endpoint.port}, this)} {}

    ~Reservation() override {
        const std::lock_guard lock{service_.mutex_};
        service_.reservations_.erase(entry_);
    }

    driver::Created<driver::Listener> listen(const ListenOptions& options) override;

    Listener* listener = nullptr;  ///< The mutex guards it.

private:
    ManagementService& service_;
    Locator::Claim claim_;
    decltype(reservations_)::iterator entry_;
};

class ManagementService::Listener final : public driver::Listener {
public:
    /// With the mutex held.
    Listener(ManagementService& service, Reservation& place, const ListenOptions& options)
        : service_{service},
          place_{place},
          backlog_{options.backlog},
          events_{service.device_.events, options.context} {
        local = place.local;
        place.listener = this;
    }

    ~Listener() override {
        const std::lock_guard lock{service_.mutex_};
        place_.listener = nullptr;
    }

    std::unique_ptr<driver::Connection> next_request() override {
        // A request whose sender has given up is of no use to the program.
        std::unique_ptr<driver::Connection> request;
        do { request = pop(); } while (request != nullptr && request->update() == ConnectionState::failed);
        return request;
    }

    /// With the mutex held.
    Admission offer(Session& session) {
        if (requests_.size() == backlog_) { return Admission::busy; }
        requests_.push_back(service_.adopt(session));
        waiting_ = true;
        events_.raise(event_request);
        return Admission::admitted;
    }

private:
    std::unique_ptr<driver::Connection> pop() {
        if (!waiting_) { return nullptr; }
        const std::lock_guard lock{service_.mutex_};
        if (requests_.empty()) { return nullptr; }
        std::unique_ptr<driver::Connection> request = std::move(requests_.front());
        requests_.pop_front();
        waiting_ = !requests_.empty();
        return request;
    }

    ManagementService& service_;
    Reservation& place_;
    std::size_t backlog_;
    EventSource events_;
    std::atomic<bool> waiting_{false};  ///< So that a program may look in its polling loop without taking the mutex.
    std::deque<std::unique_ptr<driver::Connection>> requests_;
};

driver::Created<driver::Listener> ManagementService::Reservation::listen(const ListenOptions& options) {
    const std::lock_guard lock{service_.mutex_};
    if (listener != nullptr) { return fail(std::errc::address_in_use, "something already listens at " + local.str()); }
    return std::make_unique<Listener>(service_, *this, options);
}

Result<Location> ManagementService::locate(const Endpoint& peer, ServiceSpace space, const Endpoint& local) {
    const Locator::Location found = RPDK_TRY(locator_.locate(space, peer));
    Location location{{found.source, local.port != 0 ? local.port : random_port()}, found.path};
    if (local.address.is_unspecified() || local.address == found.source) { return location; }

    if (local.address.is_v4() != peer.address.is_v4()) {
        return invalid(fmt::format("{} cannot reach {}", local.address.str(), peer.address.str()),
                       "give addresses of one IP version");
    }
    RPDK_TRY(reserve({local.address}, space));  // Only to learn that the address is ours.
    location.local.address = local.address;
    const auto gids = device_.gids(port_);
    if (const auto gid = std::ranges::find(gids, local.address, address_of); gid != gids.end()) {
        location.path.grh.sgid_index = static_cast<std::uint8_t>(gid->gid_index);
    }
    return location;
}

void ManagementService::relocate(Session& session) {
    if (const Result<Locator::Location> found = locator_.locate(session.space, session.peer)) {
        session.terms.path.dlid = found->path.dlid;
        session.terms.path.grh.dgid = found->path.grh.dgid;
    }
}

driver::Created<driver::Reservation> ManagementService::reserve(const Endpoint& local, ServiceSpace space) {
    if (local.port != 0) { return reserve_exactly(local, space); }
    for (int tries_left = 256;; --tries_left) {
        auto reserved = reserve_exactly({local.address, random_port()}, space);
        if (reserved || reserved.error().code != std::errc::address_in_use || tries_left == 0) { return reserved; }
    }
}

driver::Created<driver::Reservation> ManagementService::reserve_exactly(const Endpoint& local, ServiceSpace space) {
    Locator::Claim claim = RPDK_TRY(locator_.claim(space, local));
    const std::lock_guard lock{mutex_};
    if (find_reservation(local, space) != nullptr) {
        return fail(std::errc::address_in_use, local.str() + " is already in use", "choose another port");
    }
    return std::make_unique<Reservation>(*this, local, space, std::move(claim));
}

/// An unspecified address, on either side, matches any.
ManagementService::Reservation* ManagementService::find_reservation(const Endpoint& local, ServiceSpace space) const {
    const auto [first, last] = reservations_.equal_range({space, local.port});
    const auto found = std::find_if(first, last, [&](const auto& pair) {
        const IpAddress& bound = pair.second->local.address;
        return bound == local.address || bound.is_unspecified() || local.address.is_unspecified();
    });
    return found == last ? nullptr : found->second;
}

ManagementService::Admission ManagementService::admit(Session& session) {
    // The packet's own addresses are better evidence than what the request says.
    if (gids_are_addresses_) {
        session.local.address = address_of(device_.gids(port_)[session.terms.path.grh.sgid_index]);
        session.peer.address = IpAddress::from_gid(session.terms.path.grh.dgid);
    }
    const Reservation* const place = find_reservation(session.local, session.space);
    return place == nullptr || place->listener == nullptr ? Admission::no_listener : place->listener->offer(session);
}

}  // namespace rpdk
