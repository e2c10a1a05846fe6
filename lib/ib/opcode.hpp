#pragma once

#include <array>
#include <cstdint>

#include "ib/headers.hpp"

namespace rpdk::ib {

/// The top three bits of an opcode.
enum class Service : std::uint8_t { rc = 0x00, uc = 0x20, ud = 0x60, notification = 0x80 };

/// The low five (IBTA volume 1, 9.2.1).
enum Opcode : std::uint8_t {
    send_first,
    send_middle,
    send_last,
    send_last_immediate,
    send_only,
    send_only_immediate,
    write_first,
    write_middle,
    write_last,
    write_last_immediate,
    write_only,
    write_only_immediate,
    read_request,
    read_response_first,
    read_response_middle,
    read_response_last,
    read_response_only,
    acknowledge,
    atomic_acknowledge,
    compare_swap,
    fetch_add,
    send_last_invalidate = 0x16,
    send_only_invalidate,
};

[[nodiscard]] constexpr std::uint8_t operator|(Service service, Opcode opcode) noexcept {
    return static_cast<std::uint8_t>(static_cast<unsigned>(service) | static_cast<unsigned>(opcode));
}

/// RoCEv2's congestion notification packet: a BTH and 16 reserved bytes (annex A17.9.3).
inline constexpr std::uint8_t cnp_opcode = 0x81;
inline constexpr std::size_t cnp_reserved_bytes = 16;

enum class Operation : std::uint8_t { none, send, write, read, atomic, read_response, ack, atomic_ack, cnp };

/// What an opcode says of its packet.
struct alignas(4) OpcodeInfo {
    enum Trait : std::uint8_t {
        first = 1,
        last = 2,
        only = first | last,
        payload = 4,
        immediate = 8,
        invalidate = 16,
        reth = 32,
        aeth = 64,
    };

    Operation operation;
    std::uint8_t traits;
    std::uint8_t header_bytes;  ///< From the start of the BTH to the payload.

    [[nodiscard]] constexpr bool has(unsigned any_of) const noexcept { return (traits & any_of) != 0; }
};

namespace detail {

consteval std::array<OpcodeInfo, 256> describe_opcodes() {
    std::array<OpcodeInfo, 256> table{};
    const auto define = [&](unsigned opcode, Operation operation, unsigned traits, std::size_t other_bytes = 0) {
        const std::size_t bytes =
            sizeof(Bth) + other_bytes + ((traits & OpcodeInfo::reth) != 0 ? sizeof(Reth) : 0) +
            ((traits & (OpcodeInfo::aeth | OpcodeInfo::immediate | OpcodeInfo::invalidate)) != 0 ? sizeof(Be32) : 0);
        table[opcode] = {operation, static_cast<std::uint8_t>(traits), static_cast<std::uint8_t>(bytes)};
    };
    using enum OpcodeInfo::Trait;
    for (const Service service : {Service::rc, Service::uc}) {
        define(service | send_first, Operation::send, payload | first);
        define(service | send_middle, Operation::send, payload);
        define(service | send_last, Operation::send, payload | last);
        define(service | send_last_immediate, Operation::send, payload | last | immediate);
        define(service | send_only, Operation::send, payload | only);
        define(service | send_only_immediate, Operation::send, payload | only | immediate);
        define(service | write_first, Operation::write, payload | first | reth);
        define(service | write_middle, Operation::write, payload);
        define(service | write_last, Operation::write, payload | last);
        define(service | write_last_immediate, Operation::write, payload | last | immediate);
        define(service | write_only, Operation::write, payload | only | reth);
        define(service | write_only_immediate, Operation::write, payload | only | reth | immediate);
    }
    define(read_request, Operation::read, only | reth);
    define(read_response_first, Operation::read_response, payload | first | aeth);
    define(read_response_middle, Operation::read_response, payload);
    define(read_response_last, Operation::read_response, payload | last | aeth);
    define(read_response_only, Operation::read_response, payload | only | aeth);
    define(acknowledge, Operation::ack, only | aeth);
    define(atomic_acknowledge, Operation::atomic_ack, only | aeth, sizeof(Be64));
    define(compare_swap, Operation::atomic, only, sizeof(AtomicEth));
    define(fetch_add, Operation::atomic, only, sizeof(AtomicEth));
    define(send_last_invalidate, Operation::send, payload | last | invalidate);
    define(send_only_invalidate, Operation::send, payload | only | invalidate);
    define(Service::ud | send_only, Operation::send, payload | only, sizeof(Deth));
    define(Service::ud | send_only_immediate, Operation::send, payload | only | immediate, sizeof(Deth));
    define(cnp_opcode, Operation::cnp, only, cnp_reserved_bytes);
    return table;
}

}  // namespace detail

inline constexpr std::array<OpcodeInfo, 256> opcode_info = detail::describe_opcodes();

/// The most that stands between the network header and a payload.
inline constexpr std::size_t max_payload_header = opcode_info[write_only_immediate].header_bytes;

/// The longest headers of any packet.
inline constexpr std::size_t max_header = opcode_info[compare_swap].header_bytes;

}  // namespace rpdk::ib
