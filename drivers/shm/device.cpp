#include "shm/device.hpp"

#include <sys/epoll.h>
#include <unistd.h>

#include "rdmadev/registry.hpp"

namespace rpdk::shm {
namespace {

/// Rings hold senders back by themselves, so this only has to keep one full.
constexpr std::uint32_t window = RingMemory::slot_count;

const DriverRegistration registration{"shm", Device::open, DriverRegistration::Needs::nothing};

Result<Device::Identity> identify(const DeviceArguments& arguments) {
    const std::string fabric = RPDK_TRY(arguments.text("fabric")).value_or("");
    RPDK_TRY(check_limit("the length of the fabric's name", fabric.size(), 64));
    const std::string link = RPDK_TRY(arguments.text("link")).value_or("infiniband");
    if (link != "infiniband" && link != "ethernet") {
        return invalid(fmt::format("link is '{}'", link), "give infiniband or ethernet");
    }
    const std::uint32_t lid = RPDK_TRY(arguments.number("lid", first_lid, last_lid)).value_or(0);
    return Device::Identity{fmt::format("rpdk-shm/{}/{}", geteuid(), fabric), static_cast<std::uint16_t>(lid),
                            link == "ethernet"};
}

/// To bind the names of a LID's workers is to own it. Without one given, a random LID makes it unlikely that a new
/// process gets packets meant for an old one.
Result<std::vector<Descriptor>> claim_lid(Device::Identity& identity, unsigned workers) {
    const bool given = identity.lid != 0;
    for (unsigned tries = given ? 1 : 1000; tries != 0; --tries) {
        if (!given) { identity.lid = first_lid + arc4random_uniform(last_lid); }
        std::vector<Descriptor> listeners;
        while (Descriptor listener = listen_at(identity.scope, Station::of(identity.lid, listeners.size()))) {
            listeners.push_back(std::move(listener));
            if (listeners.size() == workers) { return listeners; }
        }
        if (errno != EADDRINUSE) { return system_failure(errno, "cannot make a Unix socket"); }
    }
    return fail(std::errc::address_in_use, given ? fmt::format("LID {} is taken", identity.lid) : "no LID is free",
                given ? "give another, or leave lid= out" : "close some devices, or use another fabric=");
}

}  // namespace

driver::Created<driver::Device> Device::open(const DeviceArguments& arguments, unsigned lcores) {
    RPDK_TRY(arguments.allow_only({"fabric", "lid", "link", "workers"}));
    const std::uint32_t workers =
        RPDK_TRY(arguments.number("workers", 1, max_workers)).value_or(std::min(lcores, max_workers));
    Identity identity = RPDK_TRY(identify(arguments));
    std::shared_ptr<Directory> directory = RPDK_TRY(Directory::open(identity.scope));
    std::vector<Descriptor> listeners = RPDK_TRY(claim_lid(identity, workers));

    DeviceInfo info = ib_device_info(workers);
    info.name = RPDK_TRY(arguments.name());
    info.driver = "shm";
    info.attributes.node_guid = info.attributes.sys_image_guid = gid_of(identity.lid).gid().global.interface_id;

    auto device = std::make_unique<Device>(std::move(info), std::move(identity), std::move(directory));
    for (Descriptor& listener : listeners) {
        Descriptor poller{[] { return epoll_create1(EPOLL_CLOEXEC); }};
        if (!poller) { return system_failure(errno, "cannot make an epoll instance"); }
        device->add_worker(window, *device, std::move(listener), std::move(poller));
    }
    device->presence_ = RPDK_TRY(device->directory().announce(devices_topic, Station::of(device->lid(), 0)));
    RPDK_TRY(device->start(&device->ports_));
    return device;
}

Device::Device(DeviceInfo description, Identity identity, std::shared_ptr<Directory> directory)
    : IbDevice{std::move(description), IBV_MTU_4096},
      identity_{std::move(identity)},
      gid_{gid_of(lid()).gid(), 0, 1, identity_.as_ethernet ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_IB, 0},
      directory_{std::move(directory)},
      ports_{directory_, lid()} {
    keys.recall_loans = [this] { recall_loans(); };
    port_state.set_link(true);
}

Device::~Device() { stop(); }

ibv_port_attr Device::query_port(std::uint8_t /*port*/) {
    ibv_port_attr attributes = port_state.query();
    attributes.max_mtu = attributes.active_mtu = mtu();
    // Four lanes of EDR, 100 Gbit/s: programs only weigh devices by it.
    attributes.active_width = 2;
    attributes.active_speed = 32;
    if (identity_.as_ethernet) {
        attributes.link_layer = IBV_LINK_LAYER_ETHERNET;
        attributes.flags = IBV_QPF_GRH_REQUIRED;
    } else {
        attributes.link_layer = IBV_LINK_LAYER_INFINIBAND;
        attributes.lid = attributes.sm_lid = lid();
    }
    return attributes;
}

Result<> Device::modify_port(std::uint8_t port, const PortChange& change) {
    RPDK_TRY(IbDevice::modify_port(port, change));
    if (!port_state.enabled()) {
        quiescence.wait();
        recall_loans();
    }
    return {};
}

Result<Route> Device::route(const ibv_ah_attr& path, const Flow& flow) {
    const IpAddress destination = path.is_global != 0 ? IpAddress::from_gid(path.grh.dgid) : IpAddress{};
    Route route{.lid = lid_in(destination).value_or(path.dlid),
                .service_level = path.sl,
                .has_grh = path.is_global != 0 && flow.service == ib::Service::ud,
                .directory = directory_.get()};
    if (destination.is_multicast()) {
        route.lid = 0;
    } else if (route.lid < first_lid || route.lid > last_lid) {
        return invalid(fmt::format("the path has the LID {}, and no GID of a shm device", path.dlid),
                       "set dlid or grh.dgid to the peer's");
    }
    route.grh = {htobe32(6U << 28 | std::uint32_t{path.grh.traffic_class} << 20 | path.grh.flow_label),
                 0,
                 next_header_bth,
                 path.grh.hop_limit,
                 gid_.gid,
                 destination.gid()};

    // A QP is changed on its worker's thread. Dialling now has the ring accepted before the first packet.
    if (flow.service != ib::Service::ud) {
        worker(qp_worker.get(flow.qp)).link.outlet_to(Station::of(route.lid, qp_worker.get(flow.peer_qp)));
    }
    return route;
}

void Device::note_gone(std::uint16_t peer) {
    gone_.push_back(peer);
    alarm.ring();
}

void Device::run_services(Time now) noexcept {
    serving_ = true;
    // Telling of one takes a turn, which may add another.
    for (; !gone_.empty(); gone_.erase(gone_.begin())) { management()->peer_gone(gone_.front(), now); }
    management()->poll(now);
    serving_ = false;
}

void Device::add_borrower(const std::shared_ptr<Inlet>& inlet) {
    const std::lock_guard lock{borrowers_mutex_};
    std::erase_if(borrowers_, [](const std::weak_ptr<Inlet>& each) { return each.expired(); });
    borrowers_.push_back(inlet);
}

void Device::recall_loans() {
    // Workers must not wait for the mutex while this waits for a peer.
    const auto borrowers = [this] {
        const std::lock_guard lock{borrowers_mutex_};
        return borrowers_;
    }();
    for (const std::weak_ptr<Inlet>& each : borrowers) {
        if (const std::shared_ptr<Inlet> inlet = each.lock()) { inlet->recall(); }
    }
}

}  // namespace rpdk::shm
