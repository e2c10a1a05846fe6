#pragma once

#include <cstdint>
#include <optional>

#include "ib/headers.hpp"
#include "ib/opcode.hpp"

namespace rpdk::ib {

/// A view of a packet whose opcode is known and whose length suits it. Only these reach the transport.
class Packet {
public:
    /// Makes this a view of `bytes`, which run from the BTH to the end of the padding and must not change meanwhile.
    /// If it returns false the packet is malformed, and this must not be used.
    [[nodiscard]] bool assign(Bytes bytes) noexcept { return assign(bytes, bytes.data()); }

    /// The same for bytes that their sender can still change. All but the payload is read from `headers`, a private
    /// copy of the first max_header bytes.
    [[nodiscard]] bool assign(Bytes bytes, const std::byte* headers) noexcept {
        if (bytes.size() < sizeof(Bth) || bytes.size() % 4 != 0) { return false; }
        const std::uint32_t first = load<Be32>(headers);
        const OpcodeInfo& info = opcode_info[Bth::opcode.get(first)];
        const std::size_t overhead = info.header_bytes + Bth::pad.get(first);
        headers_ = headers;
        bytes_ = bytes.data();
        first_ = first;
        payload_bytes_ = static_cast<std::uint32_t>(bytes.size() - overhead);
        info_ = info;
        return info.operation != Operation::none && Bth::version.get(first) == 0 && bytes.size() >= overhead &&
               (info.has(OpcodeInfo::payload) || bytes.size() == info.header_bytes);
    }

    [[nodiscard]] static std::optional<Packet> parse(Bytes bytes) noexcept {
        Packet packet{};
        return packet.assign(bytes) ? std::optional{packet} : std::nullopt;
    }

    [[nodiscard]] std::uint8_t opcode() const noexcept { return static_cast<std::uint8_t>(Bth::opcode.get(first_)); }
    [[nodiscard]] Service service() const noexcept { return static_cast<Service>(opcode() & 0xe0); }
    [[nodiscard]] Operation operation() const noexcept { return info_.operation; }
    [[nodiscard]] bool has(unsigned any_trait) const noexcept { return info_.has(any_trait); }
    [[nodiscard]] bool is_first() const noexcept { return has(OpcodeInfo::first); }
    [[nodiscard]] bool is_last() const noexcept { return has(OpcodeInfo::last); }
    [[nodiscard]] bool is_response() const noexcept { return operation() >= Operation::read_response; }

    [[nodiscard]] bool solicited() const noexcept { return Bth::solicited.get(first_) != 0; }
    [[nodiscard]] std::uint16_t pkey() const noexcept { return static_cast<std::uint16_t>(Bth::pkey.get(first_)); }
    [[nodiscard]] std::uint32_t destination_qp() const noexcept { return Bth::qp.get(bth().destination); }
    [[nodiscard]] bool ack_requested() const noexcept { return Bth::ack_request.get(bth().sequence) != 0; }

    /// The whole word: Psn keeps as many bits as its fabric has.
    [[nodiscard]] std::uint32_t sequence() const noexcept { return bth().sequence; }

    /// The header after the BTH, which the opcode must have: a Reth, AtomicEth, Deth or Aeth.
    template <class Header>
    [[nodiscard]] const Header& extension() const noexcept {
        return view<Header>(headers_ + sizeof(Bth));
    }

    /// The immediate, or the key to invalidate, in network byte order.
    [[nodiscard]] std::uint32_t immediate() const noexcept { return load<std::uint32_t>(headers_end() - 4); }

    /// What an atomic found in memory.
    [[nodiscard]] std::uint64_t original_value() const noexcept { return load<Be64>(headers_end() - 8); }

    [[nodiscard]] Bytes payload() const noexcept { return {bytes_ + info_.header_bytes, payload_bytes_}; }

private:
    [[nodiscard]] const Bth& bth() const noexcept { return view<Bth>(headers_); }
    [[nodiscard]] const std::byte* headers_end() const noexcept { return headers_ + info_.header_bytes; }

    const std::byte* headers_;
    const std::byte* bytes_;
    std::uint32_t first_;
    std::uint32_t payload_bytes_;
    OpcodeInfo info_;
};

/// What the layers under the transport know of a packet.
struct Origin {
    Bytes network_header{};  ///< A GRH, an IPv6 header or an IPv4 header; empty within an InfiniBand subnet.
    std::uint16_t source_lid = 0;
    std::uint8_t service_level = 0;
    bool congested = false;  ///< A switch has marked it.
};

/// A BTH to be written.
struct BthFields {
    std::uint8_t opcode = 0;
    std::uint16_t pkey = 0;
    std::uint32_t qp = 0;
    std::uint32_t psn = 0;
    std::uint32_t payload_bytes = 0;
    bool solicited = false;
    bool ack_request = false;
    bool cnp = false;

    /// Writes the BTH and the padding, and returns where the next header goes. Write the rest afterwards.
    std::byte* write(std::byte* to) const noexcept {
        if (payload_bytes % 4 != 0) { store(to + packet_bytes() - 4, std::uint32_t{0}); }
        // With no alternate path a QP is always in the migrated state (17.2.8); a CNP speaks for no such state.
        const std::uint32_t first = Bth::opcode(opcode) | Bth::solicited(solicited ? 1 : 0) |
                                    Bth::migrated(cnp ? 0 : 1) | Bth::pad(-payload_bytes) | Bth::pkey(pkey);
        const std::uint32_t destination = Bth::qp(qp) | Bth::backward_congestion(cnp ? 1 : 0);
        return store(store(store(to, Be32{first}), Be32{destination}),
                     Be32{Bth::ack_request(ack_request ? 1 : 0) | psn});
    }

    [[nodiscard]] std::uint32_t packet_bytes() const noexcept {
        return opcode_info[opcode].header_bytes + ((payload_bytes + 3) & ~3U);
    }
};

}  // namespace rpdk::ib
