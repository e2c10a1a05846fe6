#pragma once

#include <vector>

#include <rpdk/device.hpp>

#include "must.hpp"

namespace rpdk {

/// What two QPs agree on when they are joined by hand.
struct Terms {
    ibv_mtu mtu = IBV_MTU_1024;
    std::uint32_t psn = 0;
    std::uint8_t timeout = 14;
    std::uint8_t retry_count = 7;
    std::uint8_t rnr_retry = 7;
    std::uint8_t rnr_delay = 1;
    std::uint8_t reads = 16;
    std::uint8_t service_level = 0;
    std::uint8_t traffic_class = 0;
};

/// A QP with all that it needs, on one worker of a device.
struct End {
    static constexpr std::uint32_t depth = 512;
    static constexpr std::uint32_t qkey = 0x1234;

    explicit End(const Device& its_device, ibv_qp_type type = IBV_QPT_RC, unsigned worker = 0,
                 std::size_t bytes = std::size_t{1} << 20);

    /// Takes the QP to RTS. A datagram QP needs no peer.
    void ready(const IpAddress& peer = {}, std::uint32_t peer_qp = 0, const Terms& terms = {});

    /// A signalled request between the starts of the two ends' memory.
    [[nodiscard]] SendRequest request(ibv_wr_opcode opcode, std::uint32_t length, const End& peer) const;

    void post_receive(std::uint32_t length, std::uint64_t offset = 0);

    /// Polls once, and adds to `completions`.
    void poll();

    Device device;
    std::vector<std::byte> memory;
    ProtectionDomain pd;
    MemoryRegion region;
    CompletionQueue cq;
    QueuePair qp;
    std::vector<ibv_wc> completions;
};

/// GID 0.
IpAddress address_of(const Device& device);

void join(End& a, End& b, const Terms& terms = {});

std::uint64_t count_of(const Device& device, std::string_view counter);

}  // namespace rpdk
