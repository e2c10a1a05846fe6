#include "shm/host_ports.hpp"

#include <ifaddrs.h>
#include <netinet/in.h>

#include <algorithm>

#include "base/failures.hpp"
#include "base/uncancellable.hpp"

namespace rpdk::shm {
namespace {

constexpr IpAddress loopback_v4 = IpAddress::v4({127, 0, 0, 1});
constexpr IpAddress loopback_v6{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};

bool names(const sockaddr* socket, const IpAddress& address) {
    if (socket != nullptr && socket->sa_family == AF_INET) {
        const in_addr& v4 = reinterpret_cast<const sockaddr_in*>(socket)->sin_addr;
        return address == IpAddress::v4(std::bit_cast<std::array<std::uint8_t, 4>>(v4));
    }
    return socket != nullptr && socket->sa_family == AF_INET6 &&
           address == std::bit_cast<IpAddress>(reinterpret_cast<const sockaddr_in6*>(socket)->sin6_addr);
}

/// Loopback addresses count even in a namespace whose `lo` is down.
bool is_the_hosts(const IpAddress& address) {
    if (address == loopback_v6 || (address.is_v4() && address.v4_octets()[0] == 127)) { return true; }
    const Uncancellable uncancellable;
    ifaddrs* first = nullptr;
    if (getifaddrs(&first) != 0) { return false; }
    const ifaddrs* each = first;
    while (each != nullptr && !names(each->ifa_addr, address)) { each = each->ifa_next; }
    const bool found = each != nullptr;
    freeifaddrs(first);
    return found;
}

/// All who have claimed the port, at whatever address.
std::string port_topic(ServiceSpace space, std::uint16_t port) {
    return fmt::format("port {}/{}", static_cast<unsigned>(space), port);
}

std::string endpoint_topic(ServiceSpace space, std::uint16_t port, const IpAddress& address = {}) {
    return fmt::format("{} at {}", port_topic(space, port), address.is_unspecified() ? "any" : address.str());
}

}  // namespace

/// It announces before it looks, so of two that claim at once, never both succeed.
Result<Locator::Claim> HostPorts::claim(ServiceSpace space, const Endpoint& local) {
    const bool everywhere = local.address.is_unspecified();
    if (local.address == gid_of(lid_)) { return Claim{}; }
    if (!everywhere && !is_the_hosts(local.address)) {
        return fail(std::errc::address_not_available, local.address.str() + " is not an address of this host",
                    "give one that is, such as 127.0.0.1, or none to listen on all");
    }
    const std::string port = port_topic(space, local.port);
    const std::string endpoint = endpoint_topic(space, local.port, local.address);
    std::array entries{RPDK_TRY(directory_->announce(port, Station::of(lid_, 0))), Directory::Entry{}};
    entries[1] = RPDK_TRY(directory_->announce(endpoint, Station::of(lid_, 0)));
    if (everywhere ? another_has(port) : another_has(endpoint) || another_has(endpoint_topic(space, local.port))) {
        return fail(std::errc::address_in_use, "another process or device already has " + local.str(),
                    "choose another port");
    }
    return std::make_shared<decltype(entries)>(std::move(entries));
}

Result<Locator::Location> HostPorts::locate(ServiceSpace space, const Endpoint& peer) {
    const ibv_ah_attr path = RPDK_TRY(path_to(peer.address));
    if (lid_in(peer.address)) { return Location{path, gid_of(lid_)}; }
    if (peer.address.is_multicast()) { return Location{path, peer.address.is_v4() ? loopback_v4 : loopback_v6}; }
    for (const IpAddress& bound : {peer.address, IpAddress{}}) {
        const std::vector<Station> owners = directory_->stations(endpoint_topic(space, peer.port, bound));
        if (!owners.empty()) { return Location{path_to_gid(gid_of(owners.front().lid())), peer.address}; }
    }
    return Location{path, peer.address};
}

Result<ibv_ah_attr> HostPorts::path_to(const IpAddress& destination) const {
    if (destination.is_multicast() || lid_in(destination)) { return path_to_gid(destination); }
    if (is_the_hosts(destination)) { return path_to_gid(gid_of(lid_)); }
    return fail(std::errc::network_unreachable, destination.str() + " is not an address of this host",
                "shm reaches only this host: give one of its addresses, or use the roce driver");
}

bool HostPorts::another_has(std::string_view topic) const {
    return std::ranges::any_of(directory_->stations(topic), [this](Station each) { return each.lid() != lid_; });
}

}  // namespace rpdk::shm
