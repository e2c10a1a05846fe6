#pragma once

#include <cstdint>

#include <rpdk/mad.hpp>

#include "base/bytes.hpp"

namespace rpdk::ib {

inline constexpr std::uint32_t gsi_qp = 1;
inline constexpr std::uint32_t gsi_qkey = 0x80010000;

/// IBTA volume 1, 13.4.3.
struct MadHeader {
    static constexpr std::uint8_t current_base_version = 1;

    static constexpr std::uint8_t get = 0x01;
    static constexpr std::uint8_t set = 0x02;
    static constexpr std::uint8_t send = 0x03;
    static constexpr std::uint8_t get_response = 0x81;

    static constexpr std::uint16_t status_unsupported = 0x000c;  ///< The method and attribute (13.4.7).

    std::uint8_t base_version = current_base_version;
    std::uint8_t management_class = 0;
    std::uint8_t class_version = 0;
    std::uint8_t method = 0;
    Be16 status{};
    Be16 class_specific{};
    Be64 transaction{};
    Be16 attribute{};
    Be16 reserved{};
    Be32 modifier{};
};

static_assert(sizeof(MadHeader) == 24);

[[nodiscard]] inline MadHeader header_of(const Mad& mad) noexcept { return load<MadHeader>(mad.bytes.data()); }

}  // namespace rpdk::ib
