#include <gtest/gtest.h>

#include <filesystem>
#include <random>
#include <set>

#include "captures.hpp"
#include "ib/psn.hpp"
#include "ib/retry_timer.hpp"
#include "ib/roce.hpp"
#include "support/reference_icrc.hpp"

namespace rpdk::ib {
namespace {

using namespace std::chrono_literals;

std::optional<RoceFrame> parse_roce(Bytes bytes) {
    const auto frame = net::Frame::parse(bytes);
    return frame && RoceFrame::is_meant(*frame) ? RoceFrame::parse(*frame) : std::nullopt;
}

std::uint32_t icrc_by(IcrcFunction* kernel, Framing framing, Bytes packet) {
    const std::byte* const start = packet.data();
    std::uint32_t crc = 0;
    kernel({framing, static_cast<std::uint32_t>(packet.size()), {&start, 1}}, &crc);
    return crc;
}

bool is_intact(const RoceFrame& frame, IcrcFunction* kernel = best_icrc()) {
    return icrc_by(kernel, frame.framing, frame.covered()) ==
           load<std::uint32_t>(std::to_address(frame.covered().end()));
}

TEST(Captures, EveryPacketFromLinuxParsesWithARightIcrc) {
    std::set<Operation> seen;
    std::size_t total = 0;
    for (const auto& entry : std::filesystem::directory_iterator{RPDK_CAPTURES}) {
        if (!entry.path().filename().string().starts_with("rxe-")) { continue; }
        for (const auto& bytes : read_capture(entry.path().filename())) {
            SCOPED_TRACE(testing::Message() << entry.path() << ", packet " << ++total);
            const std::optional<RoceFrame> frame = parse_roce(bytes);
            ASSERT_TRUE(frame);
            EXPECT_TRUE(is_intact(*frame));
            EXPECT_TRUE(is_intact(*frame, portable_icrc));
            seen.insert(Packet::parse(frame->transport).value().operation());
        }
    }
    EXPECT_EQ(total, 119U);
    EXPECT_EQ(seen, (std::set{Operation::send, Operation::write, Operation::read, Operation::atomic,
                              Operation::read_response, Operation::ack, Operation::atomic_ack}));
}

TEST(Captures, FieldsReadAsWiresharkReadsThem) {
    const auto frames = read_capture("rxe-rc-write.pcap");
    const RoceFrame frame = parse_roce(frames.front()).value();
    const Packet first = Packet::parse(frame.transport).value();
    EXPECT_EQ(frame.header.source().str(), "192.0.2.2");
    EXPECT_EQ(first.opcode(), write_first);
    EXPECT_EQ(first.destination_qp(), 0x12U);
    EXPECT_EQ(first.pkey(), 0xffff);
    EXPECT_EQ(first.extension<Reth>().length, 2500U);
    EXPECT_EQ(first.payload().size(), 1024U);
}

TEST(Captures, OnlyTheBitsThatRoutersChangeEscapeTheChecks) {
    const auto good = read_capture("rxe-rc-fetch-add.pcap").front();
    constexpr std::size_t ip = 14;
    const std::set<std::size_t> unprotected{ip + 26, ip + 27, ip + 32};  // UDP's checksum, the BTH's congestion bits.
    for (std::size_t bit = ip * 8; bit < good.size() * 8; ++bit) {
        auto bytes = good;
        bytes[bit / 8] ^= std::byte{1} << bit % 8;
        const std::optional<RoceFrame> frame = parse_roce(bytes);
        EXPECT_EQ(frame && is_intact(*frame), unprotected.contains(bit / 8)) << "byte " << bit / 8;
    }
}

TEST(Captures, NoTruncatedFrameParses) {
    const auto good = read_capture("rxe-ud-send.pcap").front();
    for (auto end = good.begin(); end != good.end(); ++end) {
        EXPECT_FALSE(parse_roce(std::vector(good.begin(), end)));
    }
}

TEST(Icrc, BothKernelsAgreeWithZlibAtEveryLengthAndFraming) {
    std::mt19937 random{1};
    std::vector<std::byte> bytes(14 + 4200);
    for (std::byte& byte : bytes) { byte = static_cast<std::byte>(random()); }
    for (const auto& [framing, shortest] : {std::pair{Framing::ipv4, 40}, {Framing::grh, 52}, {Framing::ipv6, 60}}) {
        bytes[14] = std::byte{framing == Framing::ipv4 ? std::uint8_t{0x45} : std::uint8_t{0x63}};
        for (std::size_t length = shortest; length <= 4200; length += 4) {
            const Bytes packet{&bytes[14], length};
            const std::uint32_t expected = reference_icrc(packet, framing != Framing::grh);
            ASSERT_EQ(icrc_by(best_icrc(), framing, packet), expected) << length;
            ASSERT_EQ(icrc_by(portable_icrc, framing, packet), expected) << length;
        }
    }
}

TEST(Packets, EveryOpcodeAtEveryShortLengthAndPadStaysInBounds) {
    std::set<unsigned> known;
    for (unsigned opcode = 0; opcode < 256; ++opcode) {
        for (std::size_t length = 4; length <= 64; ++length) {
            for (unsigned pad = 0; pad < 4; ++pad) {
                std::vector<std::byte> bytes(length);
                store(bytes.data(), Be32{Bth::opcode(opcode) | Bth::pad(pad)});
                const std::optional<Packet> packet = Packet::parse(bytes);
                if (!packet) { continue; }
                known.insert(opcode);
                ASSERT_EQ(packet->payload().data() + packet->payload().size() + pad, bytes.data() + length);
                ASSERT_LE(packet->payload().size(), length - sizeof(Bth));
                ASSERT_TRUE(packet->has(OpcodeInfo::payload) || packet->payload().empty());
            }
        }
    }
    EXPECT_EQ(known.size(), 23U + 12 + 2 + 1);  // RC, UC, UD and the CNP.
}

TEST(Packets, PaddingIsZeroWhateverTheBufferHeld) {
    std::vector bytes(32, std::byte{0xaa});
    const BthFields bth{
        .opcode = send_only, .pkey = 0xffff, .qp = 0x123456, .psn = 7, .payload_bytes = 1, .ack_request = true};
    *bth.write(bytes.data()) = std::byte{0x55};
    bytes.resize(bth.packet_bytes());
    const std::array<std::uint8_t, 16> expected{4, 0x70, 0xff, 0xff, 0, 0x12, 0x34, 0x56, 0x80, 0, 0, 7, 0x55, 0, 0, 0};
    EXPECT_TRUE(std::ranges::equal(bytes, bytes_of(expected)));
}

TEST(Psns, CompareAcrossTheWrapAndHalfTheSpaceIsBehind) {
    EXPECT_EQ(Psn<24>{2} - Psn<24>{0xffffff}, 3);
    EXPECT_EQ((Psn<24>{0xffffff} + 1).wire(), 0U);
    EXPECT_EQ(Psn<24>{0x7fffff} - Psn<24>{0}, 0x7fffff);
    EXPECT_LT(Psn<24>{0x800000} - Psn<24>{0}, 0);
    EXPECT_EQ(Psn<31>{0x800000} - Psn<31>{0}, 0x800000);
}

TEST(Timeouts, FollowTheSpecificationsTables) {
    EXPECT_EQ(timeout_of(14), 67'108'864ns);
    const std::map<unsigned, Duration> delays{{0, 655360us}, {1, 10us},   {2, 20us},   {3, 30us},
                                              {5, 60us},     {12, 640us}, {13, 960us}, {31, 491520us}};
    for (const auto& [code, delay] : delays) { EXPECT_EQ(rnr_delay_of(code), delay) << code; }
}

TEST(Mtu, IsTheLargestThatFitsTheLink) {
    EXPECT_EQ(roce_mtu_within(1500), IBV_MTU_1024);
    EXPECT_EQ(roce_mtu_within(4179), IBV_MTU_2048);
    EXPECT_EQ(roce_mtu_within(4180), IBV_MTU_4096);
    EXPECT_EQ(roce_mtu_within(300), std::nullopt);
}

}  // namespace
}  // namespace rpdk::ib
