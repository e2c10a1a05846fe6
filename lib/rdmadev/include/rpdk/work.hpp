#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include <rpdk/error.hpp>

namespace rpdk {

/// Fast registration, which user verbs lack: the opcode of its request and of its completion.
inline constexpr ibv_wr_opcode wr_fast_register = IBV_WR_DRIVER1;
inline constexpr auto wc_fast_register = static_cast<ibv_wc_opcode>(64);

/// Every datagram's receive buffer starts with room for its network header; an IPv4 header fills the last 20 bytes.
inline constexpr std::uint32_t grh_bytes = sizeof(ibv_grh);

/// Which header that is. The completion of a datagram has it in `vendor_err`.
enum class NetworkHeader : std::uint8_t { grh, ipv6, ipv4 };

/// The destination QP of a multicast datagram.
inline constexpr std::uint32_t multicast_qp = 0xffffff;

/// Local memory of a request: nothing, one entry held by value, or a view of several that lasts until the enqueue.
class ScatterList {
public:
    constexpr ScatterList() noexcept = default;
    constexpr ScatterList(const ibv_sge& entry) noexcept : one_{entry}, count_{1} {}
    constexpr ScatterList(std::span<const ibv_sge> entries) noexcept : many_{entries.data()}, count_{entries.size()} {}

    [[nodiscard]] constexpr std::span<const ibv_sge> entries() const noexcept {
        return {many_ != nullptr ? many_ : &one_, count_};
    }

private:
    ibv_sge one_{};
    const ibv_sge* many_ = nullptr;
    std::size_t count_ = 0;
};

/// Unregistered bytes, for a request with IBV_SEND_INLINE.
[[nodiscard]] inline ibv_sge inline_bytes(std::span<const std::byte> bytes) noexcept {
    return {reinterpret_cast<std::uintptr_t>(bytes.data()), static_cast<std::uint32_t>(bytes.size()), 0};
}

struct RemoteMemory {
    std::uint64_t address = 0;
    std::uint32_t key = 0;

    [[nodiscard]] constexpr RemoteMemory operator+(std::uint64_t offset) const noexcept {
        return {address + offset, key};
    }
};

struct AtomicOperands {
    std::uint64_t compare_add = 0;
    std::uint64_t swap = 0;
};

/// Where a datagram goes; AddressHandle::to() makes one.
struct Destination {
    std::uint32_t handle = 0;
    std::uint32_t qp = 0;
    std::uint32_t qkey = 0;
};

/// A SEND, WRITE, READ, atomic or local invalidation.
struct SendRequest {
    std::uint64_t id = 0;
    ibv_wr_opcode opcode = IBV_WR_SEND;
    unsigned flags = 0;  ///< ibv_send_flags
    ScatterList local{};
    RemoteMemory remote{};
    std::uint32_t immediate = 0;  ///< In network byte order, as in ibv_wc.
    std::uint32_t invalidate_key = 0;
    AtomicOperands atomic{};
    Destination destination{};
};

struct ReceiveRequest {
    std::uint64_t id = 0;
    ScatterList local{};
};

/// Gives a memory window a range of a region. A length of zero unbinds a window of type 1.
struct BindRequest {
    std::uint64_t id = 0;
    unsigned flags = 0;
    std::uint32_t key = 0;         ///< The window's key with a low byte of your choice: see ibv_inc_rkey().
    std::uint32_t region_key = 0;  ///< The region's local key.
    std::uint64_t address = 0;     ///< In the region's addressing.
    std::uint64_t length = 0;
    unsigned access = 0;  ///< Remote rights, and IBV_ACCESS_ZERO_BASED.
};

/// Equal, aligned pages that need not be adjacent. The memory starts `address % page_size` bytes into the first.
struct PageList {
    std::span<std::byte* const> pages{};
    std::uint32_t page_size = 4096;  ///< A power of two, 4096 at least.
    std::uint64_t address = 0;       ///< What requests call its first byte.
    std::uint64_t length = 0;
};

/// Gives an invalid fast region its memory. Like a send buffer, the array of pages must last until the request is done.
struct FastRegisterRequest {
    std::uint64_t id = 0;
    unsigned flags = 0;
    std::uint32_t key = 0;  ///< The region's key with a low byte of your choice.
    PageList memory{};
    unsigned access = 0;  ///< IBV_ACCESS_LOCAL_WRITE and remote rights. A fast region takes no windows.
};

/// The answer to posting a request. One that is refused changes nothing.
enum class [[nodiscard]] PostStatus : std::uint8_t{
    ok,
    queue_full,
    wrong_state,
    unsupported_opcode,  ///< The device lacks it.
    wrong_opcode,        ///< The QP's type has no such operation.
    wrong_flags,
    too_many_entries,
    too_long,
    inline_too_long,
    atomic_length,
    no_read_depth,
    bad_page_list,
    has_shared_queue,
};

/// The status as a Result, with its code, cause and remedy. It allocates on failure, so test for queue_full first.
Result<> to_result(PostStatus status);

}  // namespace rpdk
