// What a roce device puts on the wire, and what it does with what it finds there.

#include <map>
#include <random>

#include "switch.hpp"

namespace rpdk::roce {
namespace {

using ib::Operation;

struct Variant {
    const char* name;
    std::string network;
    std::string options;
    std::uint16_t ether_type;
    std::uint16_t vlan = 0;
};

/// Two joined RC QPs that have already exchanged a WRITE.
class Wire : public Switched, public testing::WithParamInterface<Variant> {
protected:
    Wire() {
        join(a, b, {.service_level = 5, .traffic_class = 0x68});
        a.memory[0] = std::byte{1};
        EXPECT_EQ(complete(a, b, a.request(IBV_WR_RDMA_WRITE, 5, b)).status, IBV_WC_SUCCESS);
        settle();
        write = *std::ranges::find_if(carried, [](const Frame& frame) { return frame.carries(Operation::write); });
    }

    Device open_host(unsigned port) {
        return open(port, "ip=" + GetParam().network + std::to_string(port + 1) + GetParam().options);
    }

    /// The WRITE again, as the next in sequence and with other data.
    [[nodiscard]] Frame next_write() const {
        Frame frame = write;
        frame.at(frame.roce().transport)[11] = std::byte{1};
        frame.at(frame.packet().payload())[0] = std::byte{2};
        frame.reseal();
        return frame;
    }

    /// The counters of `b` that a frame moves, other than those of packets.
    std::string effect_of(const Frame& frame) {
        const std::vector<CounterValue> before = b.device.counters();
        inject(1, frame);
        settle();
        std::string moved;
        for (const auto& [name, value] : before) {
            if (!name.ends_with("_packets") && count_of(b.device, name) != value) { moved += name; }
        }
        return moved;
    }

    End a{open_host(0)};
    End b{open_host(1)};
    Frame write;
};

TEST_P(Wire, FramesAreStandard) {
    const bool v2 = GetParam().ether_type != ib::ether_type_roce;
    EXPECT_EQ(write.link().type, GetParam().ether_type);
    EXPECT_EQ(write.link().vlan(), GetParam().vlan);
    EXPECT_EQ(write.link().priority(), GetParam().vlan != 0 ? 5 : 0);
    EXPECT_EQ(write.roce().header.source(), address_of(a.device));
    EXPECT_EQ(write.roce().header.traffic_class(), v2 ? 0x68 | net::ecn_capable : 0x68);
    for (const Frame& frame : carried) {
        EXPECT_GE(frame.bytes.size(), net::min_frame);
        if (!frame.is_roce()) { continue; }
        Frame resealed = frame;
        resealed.reseal();
        EXPECT_EQ(frame.bytes, resealed.bytes);
    }
}

TEST_P(Wire, AForgedOrDamagedPacketMovesOneCounterAndNothingElse) {
    const auto changed = [&](const std::function<std::byte*(Frame&)>& where, bool reseal = true) {
        Frame frame = next_write();
        *where(frame) ^= std::byte{0x20};
        if (reseal) { frame.reseal(); }
        return effect_of(frame);
    };
    const auto in_bth = [](std::size_t offset) {
        return [=](Frame& frame) { return frame.at(frame.roce().transport) + offset; };
    };
    const bool v4 = GetParam().ether_type == net::ether_type_ipv4;
    const auto in_ip = [](std::size_t offset) {
        return [=](Frame& frame) { return frame.at(frame.link().payload) + offset; };
    };

    EXPECT_EQ(changed(in_bth(28), false), "rx_drop_icrc");
    EXPECT_EQ(changed(in_bth(0)), "rx_drop_wrong_transport");
    EXPECT_EQ(changed(in_bth(3)), "rx_drop_pkey");
    EXPECT_EQ(changed(in_bth(5)), "rx_drop_unknown_qp");
    EXPECT_EQ(changed(in_ip(v4 ? 15 : 23)), "rx_drop_wrong_source");
    EXPECT_EQ(changed(in_ip(v4 ? 2 : 4)), "rx_drop_malformed");
    EXPECT_EQ(changed([](Frame& frame) { return &frame.bytes[5]; }), "rx_drop_not_ours");
    EXPECT_EQ(b.memory[0], std::byte{1});

    EXPECT_EQ(effect_of(next_write()), "");
    EXPECT_EQ(b.memory[0], std::byte{2});
}

TEST_P(Wire, PaddingAfterThePacketIsIgnored) {
    Frame frame = next_write();
    frame.bytes.resize(frame.bytes.size() + 7);
    EXPECT_EQ(effect_of(frame), "");
    EXPECT_EQ(b.memory[0], std::byte{2});
}

TEST_P(Wire, RandomDamageWithARightIcrcNeverEscapesTheRegionOrStopsTheDevice) {
    std::vector<std::byte> arena(3 * 4096);
    const MemoryRegion middle =
        must(b.pd.register_memory(std::span{arena}.subspan(4096, 4096), IBV_ACCESS_LOCAL_WRITE | access_remote));
    std::mt19937 random{1};
    for (int round = 0; round < 3000; ++round) {
        if (b.qp.state() != IBV_QPS_RTS || round % 4 == 0) {
            ibv_qp_attr reset{};
            must(b.qp.modify(reset, IBV_QP_STATE));
            b.ready(address_of(a.device), a.qp.number());
            must(b.qp.post_receive({.local = middle.slice(4090, 6)}));
        }
        Frame frame = write;
        std::byte* const bth = frame.at(frame.roce().transport);
        store(bth + sizeof(ib::Bth), ib::Reth{middle.address() + 4088 + random() % 16, middle.remote_key(), 5});
        *bth = static_cast<std::byte>(random() % 24);
        for (auto damage = random() % 3; damage != 0; --damage) {
            frame.bytes[18 + random() % (frame.bytes.size() - 18)] = static_cast<std::byte>(random());
        }
        frame.reseal();
        if (random() % 8 == 0) { frame.bytes.resize(random() % frame.bytes.size()); }
        inject(1, frame);
        b.poll();
        forward();
        a.poll();
    }
    EXPECT_EQ(std::count(arena.begin(), arena.begin() + 4096, std::byte{0}), 4096);
    EXPECT_EQ(std::count(arena.end() - 4096, arena.end(), std::byte{0}), 4096);
    EXPECT_GT(count_of(b.device, "rx_drop_access"), 0U);
    EXPECT_GT(count_of(b.device, "rx_drop_invalid_request"), 0U);

    End c{a.device};
    End d{b.device};
    const auto connections = connect(c, d);
    EXPECT_EQ(complete(c, d, c.request(IBV_WR_RDMA_READ, 100, d)).status, IBV_WC_SUCCESS);
}

TEST_P(Wire, ACongestionMarkIsAnsweredByACnpInVersion2Only) {
    tap = [](Frame& frame, unsigned /*to*/) {
        if (!frame.carries(Operation::write)) { return true; }
        frame.at(frame.link().payload)[1] |= frame.roce().header.is_v4() ? std::byte{0x03} : std::byte{0x30};
        frame.reseal();
        return true;
    };
    EXPECT_EQ(complete(a, b, a.request(IBV_WR_RDMA_WRITE, 8, b)).status, IBV_WC_SUCCESS);
    settle();
    const auto cnp = std::ranges::find_if(carried, [](const Frame& frame) { return frame.carries(Operation::cnp); });
    ASSERT_EQ(cnp != carried.end(), GetParam().ether_type != ib::ether_type_roce);
    if (cnp == carried.end()) { return; }

    std::array<std::uint8_t, 28> expected{0x81, 0, 0xff, 0xff};
    store(reinterpret_cast<std::byte*>(&expected[4]), Be32{0x4000'0000 | a.qp.number()});
    EXPECT_TRUE(std::ranges::equal(cnp->roce().transport, bytes_of(expected)));
    EXPECT_GE(count_of(a.device, "rx_cnps"), 1U);
}

INSTANTIATE_TEST_SUITE_P(Framings, Wire,
                         testing::Values(Variant{"ipv4", "192.0.2.", "/24", net::ether_type_ipv4},
                                         Variant{"ipv6", "2001:db8::", "/64", net::ether_type_ipv6},
                                         Variant{"v1", "192.0.2.", "/24,roce=v1", ib::ether_type_roce},
                                         Variant{"vlan", "192.0.2.", "/24,vlan=100", net::ether_type_ipv4, 100}),
                         [](const auto& variant) { return variant.param.name; });

TEST_F(Switched, AnotherVlanIsAnotherNetwork) {
    End a{open(0, "ip=192.0.2.1/24,vlan=100")};
    End b{open(1, "ip=192.0.2.2/24,vlan=200")};
    const Listener listener = must(b.device.listen({.port = 1}));
    Connection connection = must(a.device.connect(a.qp, {address_of(b.device), 1}));
    await([&] { return connection.update() == ConnectionState::failed; });
    EXPECT_EQ(connection.error().code, std::errc::host_unreachable);
    EXPECT_GT(count_of(b.device, "rx_drop_not_ours"), 0U);
}

TEST_F(Switched, APeerBeyondTheSubnetIsReachedThroughTheGateway) {
    // Each has, as a second address, that of the other's gateway.
    End a{open(0, "ip=192.0.2.1/24,ip=198.51.100.254/32,gateway=192.0.2.254")};
    End b{open(1, "ip=198.51.100.1/24,ip=192.0.2.254/32,gateway=198.51.100.254")};
    settle();  // Their announcements would spare them asking.
    const auto connections = connect(a, b);
    EXPECT_EQ(complete(a, b, a.request(IBV_WR_RDMA_READ, 5000, b)).status, IBV_WC_SUCCESS);

    std::set<std::string> asked_for;
    for (const Frame& frame : carried) {
        const net::Frame link = frame.link();
        if (link.type != net::ether_type_arp || link.destination() != net::broadcast_mac) { continue; }
        const auto target = load<net::Ipv4Octets>(&link.payload[24]);
        if (target != load<net::Ipv4Octets>(&link.payload[14])) { asked_for.insert(IpAddress::v4(target).str()); }
    }
    EXPECT_TRUE(asked_for.contains("192.0.2.254"));
    EXPECT_FALSE(asked_for.contains("198.51.100.1"));
}

TEST_F(Switched, ADatagramWaitsForItsAddressToResolve) {
    End a{open(0, "ip=192.0.2.1/24"), IBV_QPT_UD};
    End b{open(1, "ip=192.0.2.2/24"), IBV_QPT_UD};
    a.ready();
    b.ready();
    b.post_receive(100);
    const Time quiet_until = Clock::now() + 20ms;
    tap = [&](Frame&, unsigned) { return Clock::now() > quiet_until; };
    const AddressHandle handle = must(a.pd.create_address_handle(must(a.device.path_to(address_of(b.device)))));
    must(a.qp.post({.local = a.region.slice(0, 8), .destination = handle.to(b.qp.number(), End::qkey)}));
    await([&] { return !b.completions.empty(); }, {&b});
    EXPECT_EQ(b.completions.front().byte_len, grh_bytes + 8);
}

TEST_F(Switched, TrafficToItselfStaysOffTheWire) {
    End a{open(0, "ip=192.0.2.1/24")};
    End b{a.device, IBV_QPT_RC, 1};
    const auto connections = connect(a, b);
    a.memory[99999] = std::byte{7};
    EXPECT_EQ(complete(a, b, a.request(IBV_WR_RDMA_WRITE, 100000, b)).status, IBV_WC_SUCCESS);
    EXPECT_EQ(b.memory[99999], std::byte{7});
    EXPECT_TRUE(std::ranges::none_of(carried, &Frame::is_roce));
}

}  // namespace
}  // namespace rpdk::roce
