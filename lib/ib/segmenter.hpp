#pragma once

#include <array>

#include "ib/packet.hpp"
#include "ib/payload.hpp"

namespace rpdk::ib {

/// By ibv_wr_opcode, and then by whether the packet is the first (1) and the last (2) of its message.
inline constexpr std::array<std::array<Opcode, 4>, IBV_WR_SEND_WITH_INV + 1> data_opcodes{{
    {write_middle, write_first, write_last, write_only},
    {write_middle, write_first, write_last_immediate, write_only_immediate},
    {send_middle, send_first, send_last, send_only},
    {send_middle, send_first, send_last_immediate, send_only_immediate},
    {},
    {},
    {},
    {},
    {},
    {send_middle, send_first, send_last_invalidate, send_only_invalidate},
}};

/// The most packets that our requester asks for in one READ request.
inline constexpr std::uint32_t longest_read_part = 64;

/// A stretch of a message.
struct Segment {
    std::uint32_t offset;
    std::uint32_t size;
    bool last;

    /// The packet that starts at `offset`.
    static Segment at(const SendWqe& wqe, std::uint32_t offset, std::uint32_t mtu) noexcept {
        return {offset, std::min(wqe.length - offset, mtu), wqe.length - offset <= mtu};
    }
};

/// Sends one packet of a SEND or a WRITE, for any service. False if a local key forbids it.
template <Service S, class H>
inline bool send_segment(H& host, const SendWqe& wqe, const Segment& segment, std::uint32_t psn,
                         bool ack_request) noexcept {
    const Settings& settings = host.settings();
    const BthFields bth{.opcode = S | data_opcodes[wqe.opcode][(segment.offset == 0 ? 1 : 0) | (segment.last ? 2 : 0)],
                        .pkey = settings.pkey,
                        .qp = S == Service::ud ? wqe.destination.qp : settings.peer_qp,
                        .psn = psn,
                        .payload_bytes = segment.size,
                        .solicited = segment.last && wqe.has(IBV_SEND_SOLICITED) && wqe.opcode != IBV_WR_RDMA_WRITE,
                        .ack_request = ack_request};
    const OpcodeInfo info = opcode_info[bth.opcode];

    std::byte* at = bth.write(host.start_packet(bth.packet_bytes()));
    if constexpr (S == Service::ud) {
        // A Q_Key with its top bit set stands for the QP's own (10.2.5).
        at = store(at, Deth{wqe.destination.qkey >> 31 != 0 ? settings.qkey : wqe.destination.qkey, settings.qp});
    } else if (info.has(OpcodeInfo::reth)) {
        at = store(store(store(at, Be64{wqe.address}), Be32{wqe.key}), Be32{wqe.length});
    }
    if (info.has(OpcodeInfo::immediate | OpcodeInfo::invalidate)) { at = store(at, wqe.immediate); }
    const auto fill = [&](std::byte* to, Bytes from) { return host.fill(to, from); };
    if (!gather(host, wqe, segment.offset, segment.size, at, fill)) [[unlikely]] { return false; }
    host.send_packet(bth.packet_bytes());
    return true;
}

/// Sends a packet that has headers and no payload to a connected QP's peer.
template <class H, class... Headers>
inline void send_headers(H& host, std::uint8_t opcode, std::uint32_t psn, bool ack_request,
                         const Headers&... headers) noexcept {
    const Settings& settings = host.settings();
    const BthFields bth{.opcode = opcode,
                        .pkey = settings.pkey,
                        .qp = settings.peer_qp,
                        .psn = psn,
                        .ack_request = ack_request,
                        .cnp = opcode == cnp_opcode};
    std::byte* at = bth.write(host.start_packet(bth.packet_bytes()));
    ((at = store(at, headers)), ...);
    host.send_packet(bth.packet_bytes());
}

}  // namespace rpdk::ib
