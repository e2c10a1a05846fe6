#include <rpdk/address.hpp>

#include <arpa/inet.h>

#include "base/failures.hpp"

namespace rpdk {

Result<IpAddress> IpAddress::parse(std::string_view text) {
    const std::string terminated{text};
    std::array<std::uint8_t, 4> octets{};
    if (inet_pton(AF_INET, terminated.c_str(), octets.data()) == 1) { return v4(octets); }
    IpAddress address;
    if (inet_pton(AF_INET6, terminated.c_str(), address.bytes.data()) == 1) { return address; }
    return invalid(fmt::format("'{}' is not an IP address", text), "write it like 192.0.2.1 or 2001:db8::1");
}

std::string IpAddress::str() const {
    std::array<char, INET6_ADDRSTRLEN> text{};
    return is_v4() ? inet_ntop(AF_INET, v4_octets().data(), text.data(), text.size())
                   : inet_ntop(AF_INET6, bytes.data(), text.data(), text.size());
}

std::string Endpoint::str() const {
    return address.is_v4() ? fmt::format("{}:{}", address.str(), port) : fmt::format("[{}]:{}", address.str(), port);
}

}  // namespace rpdk
