#pragma once

#include <zlib.h>

#include <cstdint>
#include <span>
#include <vector>

namespace rpdk {

/// The ICRC as the specification words it, by zlib, sharing nothing with the library's. `packet` runs from the
/// network header to the end of the padding.
inline std::uint32_t reference_icrc(std::span<const std::byte> packet, bool has_udp) {
    std::vector<unsigned char> bytes(8, 0xff);
    for (const std::byte byte : packet) { bytes.push_back(std::to_integer<unsigned char>(byte)); }
    unsigned char* header = &bytes[8];
    if (header[0] >> 4 == 4) {
        header[1] = header[8] = header[10] = header[11] = 0xff;
        header += 20;
    } else {
        header[0] |= 0x0f;
        header[1] = header[2] = header[3] = header[7] = 0xff;
        header += 40;
    }
    if (has_udp) {
        header[6] = header[7] = 0xff;
        header += 8;
    }
    header[4] = 0xff;
    return static_cast<std::uint32_t>(crc32_z(0, bytes.data(), bytes.size()));
}

}  // namespace rpdk
