#pragma once

#include <fstream>
#include <string>
#include <vector>

#include "base/bytes.hpp"

namespace rpdk {

/// The frames of a little-endian pcap file in tests/captures.
inline std::vector<std::vector<std::byte>> read_capture(const std::string& name) {
    struct Record {
        std::uint32_t seconds, microseconds, length, original_length;
    };
    std::ifstream file{RPDK_CAPTURES "/" + name, std::ios::binary};
    file.ignore(24);
    std::vector<std::vector<std::byte>> frames;
    for (Record record{}; file.read(reinterpret_cast<char*>(&record), sizeof record);) {
        file.read(reinterpret_cast<char*>(frames.emplace_back(record.length).data()), record.length);
    }
    return frames;
}

}  // namespace rpdk
