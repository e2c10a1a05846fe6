#include <gtest/gtest.h>

#include <deque>

#include "net/stack.hpp"
#include "support/must.hpp"

namespace rpdk::net {
namespace {

using namespace std::chrono_literals;

IpAddress ip(std::string_view text) { return must(IpAddress::parse(text)); }
MacAddress mac(std::uint8_t last) { return {{2, 0, 0, 0, 0, last}}; }

Interface configure(const std::string& arguments, std::uint8_t host = 1) {
    return must(Interface::configure(must(DeviceArguments::parse("x," + arguments)), mac(host)));
}

TEST(Routes, TakeTheLongestPrefixThenTheGateway) {
    const Interface interface =
        configure("ip=192.0.2.1/24,ip=192.0.2.129/25,ip=2001:db8::1/61,gateway=192.0.2.100,gateway=fe80::9");
    const auto route = [&](std::string_view to) {
        const Route found = must(interface.route_to(ip(to)));
        return found.source.str() + " via " + found.next_hop.str();
    };
    EXPECT_EQ(route("192.0.2.127"), "192.0.2.1 via 192.0.2.127");
    EXPECT_EQ(route("192.0.2.128"), "192.0.2.129 via 192.0.2.128");
    EXPECT_EQ(route("198.51.100.1"), "192.0.2.1 via 192.0.2.100");
    EXPECT_EQ(route("2001:db8:0:7::2"), "2001:db8::1 via 2001:db8:0:7::2");
    EXPECT_EQ(route("2001:db8:0:8::2"), "2001:db8::1 via fe80::9");
    EXPECT_EQ(route("fe80::7"), "fe80::ff:fe00:1 via fe80::7");
    EXPECT_EQ(route("239.1.1.1"), "192.0.2.1 via 239.1.1.1");
    EXPECT_EQ(configure("ip=192.0.2.1/24").route_to(ip("198.51.100.1")).error().code, std::errc::network_unreachable);
}

TEST(MulticastAddresses, MapAsTheRfcsSay) {
    EXPECT_EQ(multicast_mac(ip("239.129.2.3")), (MacAddress{{1, 0, 0x5e, 1, 2, 3}}));
    EXPECT_EQ(multicast_mac(ip("ff0e::a0b:c0d")), (MacAddress{{0x33, 0x33, 10, 11, 12, 13}}));
}

struct Host {
    Host(const std::string& arguments, std::uint8_t host) : interface { configure(arguments, host) } {
    }

    void hear(Host& other, Time now) {
        for (const auto& bytes : std::exchange(other.sent, {})) {
            if (const Frame frame = Frame::parse(bytes).value(); interface.accepts(frame)) {
                stack.receive(frame, now);
            }
        }
    }

    Interface interface;
    std::deque<std::vector<std::byte>> sent;
    Stack stack{interface, [this](Bytes frame) { sent.emplace_back(frame.begin(), frame.end()); }};
};

class Resolution : public testing::TestWithParam<const char*> {
protected:
    [[nodiscard]] static IpAddress address(int host) { return ip(GetParam() + std::to_string(host)); }
    [[nodiscard]] static std::string arguments(int host) { return "vlan=7,ip=" + address(host).str() + "/24"; }

    Time now{1s};
    Host asker{arguments(1), 1};
    Host peer{arguments(2), 2};
    std::shared_ptr<const Neighbour> neighbour = must(asker.stack.neighbours().resolve(address(2), now));
};

TEST_P(Resolution, TakesOneExchangeAndTeachesBothEnds) {
    asker.stack.poll(now);
    peer.hear(asker, now);
    asker.hear(peer, now);
    EXPECT_EQ(neighbour->state().reachability, Reachability::reachable);
    EXPECT_EQ(neighbour->state().mac, mac(2));
    EXPECT_EQ(must(peer.stack.neighbours().resolve(address(1), now))->state().mac, mac(1));
}

TEST_P(Resolution, GivesUpAfterThreeSecondsAndRecoversWhenThePeerAppears) {
    const Time start = now;
    while (neighbour->state().reachability == Reachability::resolving) { now = asker.stack.poll(now); }
    EXPECT_GE(now - start, 3s);
    EXPECT_LT(now - start, 4500ms);
    EXPECT_LT(asker.sent.size(), 25U);

    peer.stack.announce(now);
    asker.hear(peer, now);
    EXPECT_EQ(neighbour->state().reachability, Reachability::reachable);
}

TEST_P(Resolution, DoesNotGiveUpForTimeInWhichItWasNotPolled) {
    asker.stack.poll(now + 1min);
    EXPECT_EQ(neighbour->state().reachability, Reachability::resolving);
}

TEST_P(Resolution, FollowsAPeerThatRestartsWithAnotherAddress) {
    for (const std::uint8_t host : {2, 9}) {
        Host restarted{arguments(2), host};
        restarted.stack.announce(now);
        asker.hear(restarted, now);
        EXPECT_EQ(neighbour->state().mac, mac(host));
    }
}

TEST_P(Resolution, NoCutOrCorruptRequestIsAnsweredWronglyOrReadPastItsEnd) {
    asker.stack.poll(now);
    const std::vector<std::byte> good = asker.sent.front();
    const std::size_t needed = address(1).is_v4() ? 46 : good.size();
    for (std::size_t length = max_link_header; length < needed; ++length) {
        const std::vector<std::byte> cut(good.begin(), good.begin() + static_cast<long>(length));
        EXPECT_EQ(peer.stack.receive(Frame::parse(cut).value(), now), Counter::rx_drop_malformed) << length;
    }
    std::vector<std::byte> corrupt = good;
    corrupt[needed - 1] ^= std::byte{1};
    EXPECT_TRUE(peer.stack.receive(Frame::parse(corrupt).value(), now));
    EXPECT_TRUE(peer.sent.empty());
}

INSTANTIATE_TEST_SUITE_P(ArpAndDiscovery, Resolution, testing::Values("192.0.2.", "2001:db8::"));

TEST(NeighbourTables, StayBoundedAndStrangersCannotFillThem) {
    Neighbours table;
    const auto host = [](std::size_t n) {
        return IpAddress::v4({10, 0, static_cast<std::uint8_t>(n >> 8), static_cast<std::uint8_t>(n)});
    };
    for (std::size_t n = 30000; n < 60000; ++n) { table.learn(host(n), mac(1), true, {}); }
    std::vector<std::shared_ptr<const Neighbour>> held;
    while (held.size() < Neighbours::max_entries) { held.push_back(must(table.resolve(host(held.size()), {}))); }
    EXPECT_EQ(table.resolve(host(held.size()), {}).error().code, std::errc::no_buffer_space);
}

}  // namespace
}  // namespace rpdk::net
