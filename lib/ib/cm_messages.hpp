#pragma once

#include <array>
#include <cstdint>

#include <rpdk/address.hpp>

#include "ib/mad.hpp"

// The messages of the connection manager (IBTA volume 1, 12.6), each as it follows the MAD header.

namespace rpdk::ib::cm {

inline constexpr std::uint8_t management_class = 0x07;
inline constexpr std::uint8_t class_version = 2;

template <std::size_t Size>
using Data = std::array<std::byte, Size>;

/// Every message of a connection starts so. "Local" is the sender's.
struct Ids {
    Be32 local{};
    Be32 remote{};
};

/// Many words hold a QP number or a PSN, and something else in their last byte.
inline constexpr Bits<31, 8> number{};
inline constexpr Bits<7, 0> last_byte{};

struct Path {
    static constexpr Bits<31, 12> flow_label{};
    static constexpr Bits<7, 4> service_level{};
    static constexpr Bits<3, 3> subnet_local{};  ///< No GRH.
    static constexpr Bits<7, 3> ack_timeout{};

    Be16 local_lid{};
    Be16 remote_lid{};
    IpAddress local_gid{};
    IpAddress remote_gid{};
    Be32 flow_and_rate{};
    std::uint8_t traffic_class = 0;
    std::uint8_t hop_limit = 0;
    std::uint8_t level = 0;
    std::uint8_t timeout = 0;
};

/// What RDMA's IP service puts at the start of a request's private data (annex A11.4). An IPv4 address fills the last
/// four bytes of its field, and the rest is zero.
struct IpService {
    static constexpr Bits<7, 4> ip_version{};

    /// The service ids of port 0 in each port space (A11.3).
    static constexpr std::uint64_t tcp_ports = 0x0106'0000;
    static constexpr std::uint64_t udp_ports = 0x0111'0000;

    std::uint8_t version = 0;
    std::uint8_t ip = 0;
    Be16 source_port{};
    IpAddress source{};
    IpAddress destination{};
};

struct Request {
    static constexpr std::uint16_t attribute = 0x10;
    static constexpr Bits<7, 3> response_timeout{};  ///< In both `timeout_and_service` and `psn_and_retries`.
    static constexpr Bits<2, 1> transport{};         ///< 0 is RC.
    static constexpr Bits<2, 0> retry_count{};       ///< In both `psn_and_retries` and `mtu_and_rnr`.
    static constexpr Bits<7, 4> mtu{};
    static constexpr Bits<7, 4> max_resends{};
    static constexpr Bits<3, 3> srq{};

    Ids ids{};
    Be64 service_id{};
    std::array<std::uint8_t, 8> guid{};
    Be32 reserved{};
    Be32 qkey{};
    Be32 qp_and_resources{};
    Be32 initiator_depth{};
    Be32 timeout_and_service{};
    Be32 psn_and_retries{};
    Be16 pkey{};
    std::uint8_t mtu_and_rnr = 0;
    std::uint8_t resends_and_srq = 0;
    Path primary{};
    Path alternate{};
    IpService ip{};
    Data<56> data{};
};

/// Which message an MRA or a rejection answers.
enum class Answered : std::uint8_t { request, reply, other };
inline constexpr Bits<7, 6> answered{};

/// Message receipt acknowledgement: "wait longer".
struct Receipt {
    static constexpr std::uint16_t attribute = 0x11;
    static constexpr Bits<7, 3> service_timeout{};

    Ids ids{};
    std::uint8_t message = 0;
    std::uint8_t timeout = 0;
    Data<222> data{};
};

enum class Reason : std::uint16_t {
    none = 0,
    timeout = 4,
    invalid_id = 6,
    invalid_service = 8,
    invalid_transport = 9,
    invalid_mtu = 26,
    consumer = 28,
};

struct Rejection {
    static constexpr std::uint16_t attribute = 0x12;
    static constexpr Bits<7, 1> info_length{};

    Ids ids{};
    std::uint8_t message = 0;
    std::uint8_t length = 0;
    Be16 reason{};
    Data<72> info{};
    Data<148> data{};
};

struct Reply {
    static constexpr std::uint16_t attribute = 0x13;
    static constexpr Bits<7, 3> ack_delay{};
    static constexpr Bits<7, 5> rnr_retry_count{};
    static constexpr Bits<4, 4> srq{};

    Ids ids{};
    Be32 qkey{};
    Be32 qp{};
    Be32 reserved{};
    Be32 psn{};
    std::uint8_t responder_resources = 0;
    std::uint8_t initiator_depth = 0;
    std::uint8_t delay = 0;
    std::uint8_t rnr_and_srq = 0;
    std::array<std::uint8_t, 8> guid{};
    Data<196> data{};
};

struct ReadyToUse {
    static constexpr std::uint16_t attribute = 0x14;

    Ids ids{};
    Data<224> data{};
};

struct DisconnectRequest {
    static constexpr std::uint16_t attribute = 0x15;

    Ids ids{};
    Be32 remote_qp{};
    Data<220> data{};
};

struct DisconnectReply {
    static constexpr std::uint16_t attribute = 0x16;

    Ids ids{};
    Data<224> data{};
};

/// Service id resolution (12.11): asks which UD QP serves a port.
struct LookupRequest {
    static constexpr std::uint16_t attribute = 0x17;

    Be32 id{};
    Be16 pkey{};
    Be16 reserved{};
    Be64 service_id{};
    IpService ip{};
    Data<180> data{};
};

enum class LookupStatus : std::uint8_t { found, no_service, rejected };

struct LookupReply {
    static constexpr std::uint16_t attribute = 0x18;

    Be32 id{};  ///< The request's.
    LookupStatus status{};
    std::uint8_t info_length = 0;
    Be16 reserved{};
    Be32 qp{};
    Be64 service_id{};
    Be32 qkey{};
    Data<72> info{};
    Data<136> data{};
};

template <class Message>
[[nodiscard]] Message decode(const Mad& mad) noexcept {
    static_assert(sizeof(MadHeader) + sizeof(Message) == mad_bytes);
    return load<Message>(&mad.bytes[sizeof(MadHeader)]);
}

template <class Message>
[[nodiscard]] Mad encode(const ibv_ah_attr& path, std::uint64_t transaction, const Message& message) noexcept {
    static_assert(sizeof(MadHeader) + sizeof(Message) == mad_bytes);
    Mad mad{.path = path};
    const MadHeader header{.management_class = management_class,
                           .class_version = class_version,
                           .method = MadHeader::send,
                           .transaction = transaction,
                           .attribute = Message::attribute};
    store(store(mad.bytes.data(), header), message);
    return mad;
}

}  // namespace rpdk::ib::cm
