// Binding, resolving addresses and routes, and multicast groups.

#include <algorithm>
#include <cstring>

#include "base/bytes.hpp"
#include "verbs/cm/id.hpp"

namespace rpdk::verbs::cm {
namespace {

constexpr std::uint8_t exactly = 2;  ///< A path record's selector.

void show(const Endpoint& endpoint, bool as_v4, sockaddr_storage& storage) {
    storage = {};
    if (as_v4) {
        const sockaddr_in v4{AF_INET, htons(endpoint.port), std::bit_cast<in_addr>(endpoint.address.v4_octets()), {}};
        std::memcpy(&storage, &v4, sizeof v4);
    } else {
        const sockaddr_in6 v6{AF_INET6, htons(endpoint.port), 0, std::bit_cast<in6_addr>(endpoint.address), 0};
        std::memcpy(&storage, &v6, sizeof v6);
    }
}

IpAddress loopback(bool v4) { return v4 ? IpAddress::v4({127, 0, 0, 1}) : std::bit_cast<IpAddress>(in6addr_loopback); }

bool is_loopback(const IpAddress& address) {
    return address.is_v4() ? address.v4_octets()[0] == 127 : address == loopback(false);
}

/// Unspecified while the id has none.
Endpoint shown(const sockaddr& address) { return address.sa_family == AF_UNSPEC ? Endpoint{} : *endpoint_of(&address); }

ibv_port_attr port_of(const Adapter& adapter) { return adapter.engine.device.query_port().value_or(ibv_port_attr{}); }

/// Such devices all have the host's addresses, so one of them may find that another holds an endpoint for us.
bool has_hosts_addresses(const Adapter& adapter) {
    return (port_of(adapter).port_cap_flags & IBV_PORT_IP_BASED_GIDS) == 0;
}

/// An address goes to the first device that has it, and a wildcard to all.
Result<> reserve(Id& id, Endpoint local) {
    Result<> outcome;
    bool holds_on_host = false;
    for (Adapter& adapter : id.library.adapters) {
        Result<Reservation> reserved = adapter.engine.device.reserve(local, id.space());
        if (reserved) {
            local = reserved->local();
            holds_on_host |= has_hosts_addresses(adapter);
            id.bindings.emplace_back(id, adapter, std::move(*reserved));
            if (!local.address.is_unspecified()) { break; }
            continue;
        }
        const bool may_be_ours = holds_on_host && has_hosts_addresses(adapter);
        outcome = Failure{std::move(reserved.error())};
        if (outcome.error().code == std::errc::address_in_use && !may_be_ours) {
            id.unbind();
            break;
        }
    }
    return id.bindings.empty() ? outcome : Result<>{};
}

/// Takes the id's own device, or else the first that has a way there.
Result<> resolve(Id& id, Endpoint peer, bool as_v4) {
    const Endpoint local = shown(id.route.addr.src_addr);
    if (peer.address.is_unspecified()) {
        peer.address = local.address.is_unspecified() ? loopback(as_v4) : local.address;
    }
    Error error;
    for (Adapter& adapter : id.library.adapters) {
        if (id.adapter != nullptr && id.adapter != &adapter) { continue; }
        const Result<Location> location =
            under_control(adapter.engine, [&] { return adapter.engine.device.locate(peer, id.space(), local); });
        if (location) {
            id.use(adapter);
            id.show_endpoints(location->local, peer, as_v4);
            id.show_path(location->path, port_of(adapter).active_mtu);
            return {};
        }
        error = location.error();
    }
    return Failure{std::move(error)};
}

Result<Outcome> join(Id& id, const sockaddr* address, bool send_only, void* context) {
    const Endpoint group = RPDK_TRY(endpoint_of(address));
    RPDK_TRY(id.require_device());
    if (!id.is_datagram()) { return invalid("only an id of RDMA_PS_UDP or RDMA_PS_IPOIB can join a group"); }
    if (!group.address.is_multicast()) {
        return invalid(group.address.str() + " is not a multicast address", "give one such as 239.1.1.1 or ff05::1");
    }
    if (std::ranges::count(id.memberships, group.address, &Membership::group) != 0) {
        return fail(std::errc::address_in_use, "the id has joined " + group.address.str() + " already");
    }
    Endpoint local = shown(id.route.addr.src_addr);
    if (local.address.is_v4() != group.address.is_v4()) { local = {}; }
    Engine& engine = id.adapter->engine;
    ibv_ah_attr path =
        RPDK_TRY(under_control(engine, [&] { return engine.device.locate(group, id.space(), local); })).path;
    path.grh.traffic_class = id.traffic_class;
    id.memberships.push_back({group.address, path.dlid, send_only});

    auto joined = id.notice(RDMA_CM_EVENT_MULTICAST_JOIN);
    joined->param.ud = {context, 0, path, multicast_qp, RDMA_UDP_QKEY};
    id.post(std::move(joined));
    return Outcome::event_follows;
}

IpAddress group_in(const Notice& join) { return IpAddress::from_gid(join.param.ud.ah_attr.grh.dgid); }

}  // namespace

Result<Endpoint> endpoint_of(const sockaddr* address) {
    if (address == nullptr) { return invalid("an address is missing"); }
    const auto* const bytes = reinterpret_cast<const std::byte*>(address);
    if (address->sa_family == AF_INET) {
        const auto v4 = load<sockaddr_in>(bytes);
        return Endpoint{IpAddress::v4(std::bit_cast<std::array<std::uint8_t, 4>>(v4.sin_addr)), ntohs(v4.sin_port)};
    }
    if (address->sa_family == AF_INET6) {
        const auto v6 = load<sockaddr_in6>(bytes);
        return Endpoint{std::bit_cast<IpAddress>(v6.sin6_addr), ntohs(v6.sin6_port)};
    }
    if (address->sa_family == AF_IB) { return unsupported("AF_IB addresses"); }
    return invalid(fmt::format("the address is of family {}", address->sa_family), "give AF_INET or AF_INET6");
}

void Id::use(Adapter& device) {
    adapter = &device;
    verbs = device.context.get();
    port_num = 1;
    if (pd == nullptr) { pd = device.pd; }
    route.addr.addr.ibaddr.sgid = device.engine.device.query_gid(port_num, 0).value_or(ibv_gid_entry{}).gid;
    route.addr.addr.ibaddr.pkey = htons(device.engine.device.query_pkey(port_num, 0).value_or(0));
}

void Id::show_endpoints(const Endpoint& local, const Endpoint& peer, bool as_v4) {
    show(local, as_v4, route.addr.src_storage);
    show(peer, as_v4, route.addr.dst_storage);
}

void Id::show_path(const ibv_ah_attr& path, ibv_mtu mtu) {
    rdma_ib_addr& ends = route.addr.addr.ibaddr;
    port_num = path.port_num;
    ends.sgid = adapter->engine.device.query_gid(port_num, path.grh.sgid_index).value_or(ibv_gid_entry{}).gid;
    ends.dgid = path.grh.dgid;

    ibv_sa_path_rec& record = path_record_;
    record.dgid = ends.dgid;
    record.sgid = ends.sgid;
    record.dlid = htons(path.dlid);
    record.slid = htons(port_of(*adapter).lid);
    record.flow_label = htonl(path.grh.flow_label);
    record.hop_limit = path.is_global != 0 ? path.grh.hop_limit : 0;
    record.traffic_class = path.grh.traffic_class;
    record.reversible = record.numb_path = 1;
    record.pkey = ends.pkey;
    record.sl = path.sl;
    record.mtu_selector = record.rate_selector = record.packet_life_time_selector = exactly;
    record.mtu = mtu;
    record.rate = path.static_rate;
    record.packet_life_time = ConnectionOptions{}.ack_timeout - 1;
}

void Id::show_route() {
    route.path_rec = &path_record_;
    route.num_paths = 1;
}

Result<> Id::bind(const sockaddr* address) {
    const Endpoint local = RPDK_TRY(endpoint_of(address));
    RPDK_TRY(require(Stage::idle));
    // As on Linux, a loopback address needs no device. That is how libfabric starts to look for them.
    const Result<> reserved = reserve(*this, local);
    if (!reserved && !(is_loopback(local.address) && reserved.error().code == std::errc::address_not_available)) {
        return Failure{reserved.error()};
    }
    if (reserved && !local.address.is_unspecified()) { use(bindings.front().adapter); }
    show(reserved ? bindings.front().reservation.local() : local, address->sa_family == AF_INET,
         route.addr.src_storage);
    stage = Stage::bound;
    return {};
}

void Id::unbind() {
    while (!bindings.empty()) {
        const Engine::Control control{bindings.front().adapter.engine};
        bindings.pop_front();
    }
}

void Id::take_join(Notice& join) {
    const auto membership = std::ranges::find(memberships, group_in(join), &Membership::group);
    if (qp == nullptr || membership == memberships.end() || membership->send_only) { return; }
    join.status = -ibv_attach_mcast(qp, &join.param.ud.ah_attr.grh.dgid, membership->lid);
    membership->attached = join.status == 0;
    if (!membership->attached) { join.event = RDMA_CM_EVENT_MULTICAST_ERROR; }
}

void Id::detach(Membership& membership) {
    const ibv_gid gid = membership.group.gid();
    if (std::exchange(membership.attached, false) && qp != nullptr) { ibv_detach_mcast(qp, &gid, membership.lid); }
}

extern "C" {

int rdma_bind_addr(rdma_cm_id* id, sockaddr* addr) {
    return call_on(__func__, id, [&](Id& self) { return self.bind(addr).map([] { return Outcome::finished; }); });
}

int rdma_resolve_addr(rdma_cm_id* id, sockaddr* src_addr, sockaddr* dst_addr, int /*timeout_ms*/) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        const Endpoint peer = RPDK_TRY(endpoint_of(dst_addr));
        if (self.stage == Id::Stage::idle && src_addr != nullptr && src_addr->sa_family != AF_UNSPEC) {
            RPDK_TRY(self.bind(src_addr));
            // Nobody asked for this port, and to hold it may cost a descriptor.
            if (shown(*src_addr).port == 0) { self.unbind(); }
        }
        if (self.stage != Id::Stage::idle) { RPDK_TRY(self.require(Id::Stage::bound)); }

        const int code =
            status_of("rdma_resolve_addr", [&] { return resolve(self, peer, dst_addr->sa_family == AF_INET); });
        if (code == 0) { self.stage = Id::Stage::addressed; }
        self.post(self.notice(code == 0 ? RDMA_CM_EVENT_ADDR_RESOLVED : RDMA_CM_EVENT_ADDR_ERROR, -code));
        return Outcome::event_follows;
    });
}

int rdma_resolve_route(rdma_cm_id* id, int /*timeout_ms*/) {
    return call_on(__func__, id, [](Id& self) -> Result<Outcome> {
        RPDK_TRY(self.require(Id::Stage::addressed));
        self.show_route();
        self.route.path_rec->traffic_class = self.traffic_class;
        self.stage = Id::Stage::routed;
        self.post(self.notice(RDMA_CM_EVENT_ROUTE_RESOLVED));
        return Outcome::event_follows;
    });
}

__be16 rdma_get_src_port(rdma_cm_id* id) { return htons(shown(id->route.addr.src_addr).port); }
__be16 rdma_get_dst_port(rdma_cm_id* id) { return htons(shown(id->route.addr.dst_addr).port); }

int rdma_join_multicast(rdma_cm_id* id, sockaddr* addr, void* context) {
    return call_on(__func__, id, [&](Id& self) { return join(self, addr, false, context); });
}

int rdma_join_multicast_ex(rdma_cm_id* id, rdma_cm_join_mc_attr_ex* mc_join_attr, void* context) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        constexpr std::uint32_t both = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        const auto asked = mc_join_attr != nullptr ? *mc_join_attr : rdma_cm_join_mc_attr_ex{};
        if (asked.comp_mask > both) { return unsupported("such attributes of a join"); }
        if (asked.comp_mask != both || asked.join_flags >= RDMA_MC_JOIN_FLAG_RESERVED) {
            return invalid("a join needs an address and one of the RDMA_MC_JOIN_FLAG_* values, both in comp_mask");
        }
        return join(self, asked.addr, asked.join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, context);
    });
}

int rdma_leave_multicast(rdma_cm_id* id, sockaddr* addr) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        const IpAddress group = RPDK_TRY(endpoint_of(addr)).address;
        const auto membership = std::ranges::find(self.memberships, group, &Membership::group);
        if (membership == self.memberships.end()) {
            return fail(std::errc::address_not_available, "the id has not joined " + group.str());
        }
        self.detach(*membership);
        self.memberships.erase(membership);
        self.drop_events(
            [&](const Notice& each) { return each.event == RDMA_CM_EVENT_MULTICAST_JOIN && group_in(each) == group; });
        return Outcome::finished;
    });
}

}  // extern "C"

}  // namespace rpdk::verbs::cm
