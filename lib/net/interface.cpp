#include "net/interface.hpp"

#include <algorithm>

#include "base/failures.hpp"

namespace rpdk::net {
namespace {

constexpr unsigned address_bits(bool v4) { return v4 ? 32 : 128; }

IpAddress link_local_address(std::uint64_t guid) {
    IpAddress address{{0xfe, 0x80}};
    std::memcpy(&address.bytes[8], &guid, sizeof guid);
    return address;
}

}  // namespace

Result<Subnet> Subnet::parse(std::string_view text) {
    const std::size_t slash = text.find('/');
    const IpAddress address = RPDK_TRY(IpAddress::parse(text.substr(0, slash)));
    if (slash == std::string_view::npos) {
        return invalid(fmt::format("ip={} has no prefix length", text),
                       fmt::format("write it like ip={}/{}", text, address.is_v4() ? 24 : 64));
    }
    if (address.is_unspecified() || address.is_multicast()) {
        return invalid(fmt::format("ip={} is not the address of one host", text), "give a unicast address");
    }
    return Subnet{
        address, RPDK_TRY(parse_number("the prefix length", text.substr(slash + 1), 0, address_bits(address.is_v4())))};
}

bool Subnet::contains(const IpAddress& other) const noexcept {
    const unsigned bits = 128 - address_bits(address.is_v4()) + prefix_bits;
    const unsigned whole = bits / 8;
    return other.is_v4() == address.is_v4() && std::memcmp(&address, &other, whole) == 0 &&
           (bits % 8 == 0 || (address.bytes[whole] ^ other.bytes[whole]) >> (8 - bits % 8) == 0);
}

Result<Interface> Interface::configure(const DeviceArguments& arguments, const MacAddress& mac) {
    Interface interface;
    interface.mac_ = mac;
    interface.vlan_ = static_cast<std::uint16_t>(RPDK_TRY(arguments.number("vlan", 1, 4094)).value_or(0));
    for (const std::string& text : arguments.all("ip")) { RPDK_TRY(interface.add_subnet(text)); }
    if (interface.subnets_.empty()) { return invalid("it has no address", "add one, such as ip=192.0.2.1/24"); }
    if (const IpAddress link_local = link_local_address(interface.guid()); !interface.owns(link_local)) {
        interface.subnets_.push_back({link_local, 64});
    }
    for (const std::string& text : arguments.all("gateway")) { RPDK_TRY(interface.add_gateway(text)); }
    return interface;
}

Result<> Interface::add_subnet(std::string_view text) {
    const Subnet subnet = RPDK_TRY(Subnet::parse(text));
    if (owns(subnet.address)) { return invalid(fmt::format("ip={} is given twice", text), "give it once"); }
    subnets_.push_back(subnet);
    return {};
}

Result<> Interface::add_gateway(std::string_view text) {
    const IpAddress gateway = RPDK_TRY(IpAddress::parse(text));
    if (subnet_of(gateway) == nullptr || owns(gateway)) {
        return invalid(fmt::format("gateway={} is not another host on this link", text),
                       "give a router's address within the subnet of an ip=");
    }
    if (std::ranges::any_of(gateways_, [&](const IpAddress& other) { return other.is_v4() == gateway.is_v4(); })) {
        return invalid(fmt::format("gateway={} is the second of its kind", text), "give one for each IP version");
    }
    gateways_.push_back(gateway);
    return {};
}

std::uint64_t Interface::guid() const noexcept {
    const auto [a, b, c, d, e, f] = mac_.bytes;
    return std::bit_cast<std::uint64_t>(
        std::array<std::uint8_t, 8>{static_cast<std::uint8_t>(a ^ 2), b, c, 0xff, 0xfe, d, e, f});
}

bool Interface::owns(const IpAddress& address) const noexcept {
    return std::ranges::any_of(subnets_, [&](const Subnet& subnet) { return subnet.address == address; });
}

const Subnet* Interface::subnet_of(const IpAddress& address) const noexcept {
    const Subnet* best = nullptr;
    for (const Subnet& subnet : subnets_) {
        if (subnet.contains(address) && (best == nullptr || subnet.prefix_bits > best->prefix_bits)) { best = &subnet; }
    }
    return best;
}

Result<Route> Interface::route_to(const IpAddress& destination) const {
    if (owns(destination)) { return Route{destination, destination}; }
    if (const Subnet* subnet = subnet_of(destination)) { return Route{subnet->address, destination}; }

    const auto same_version = [&](const IpAddress& address) { return address.is_v4() == destination.is_v4(); };
    const auto first = std::ranges::find_if(subnets_, same_version, &Subnet::address);
    if (first != subnets_.end() && destination.is_multicast()) { return Route{first->address, destination}; }
    if (const auto gateway = std::ranges::find_if(gateways_, same_version); gateway != gateways_.end()) {
        // A link-local source would not cross the router.
        return Route{gateway->is_link_local() ? first->address : subnet_of(*gateway)->address, *gateway};
    }
    return fail(std::errc::network_unreachable, "there is no route to " + destination.str(),
                "give the device an ip= in that subnet, or a gateway=");
}

std::vector<ibv_gid_entry> Interface::gid_table(std::uint8_t port, ibv_gid_type preferred) const {
    std::vector<ibv_gid_entry> table;
    const ibv_gid_type other = preferred == IBV_GID_TYPE_ROCE_V2 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
    for (const ibv_gid_type type : {preferred, other}) {
        for (const Subnet& subnet : subnets_) {
            table.push_back({subnet.address.gid(), static_cast<std::uint32_t>(table.size()), port, type, 0});
        }
    }
    return table;
}

}  // namespace rpdk::net
