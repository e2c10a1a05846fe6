#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

namespace rpdk {

/// Every region has this right and no window does, so asking for it keeps a window's key from serving as a local one.
inline constexpr unsigned access_local_read = 1U << 31;
inline constexpr unsigned access_local_write = access_local_read | IBV_ACCESS_LOCAL_WRITE;

/// Whose domain a key is checked against. Receives from an SRQ use the SRQ's.
enum class KeyUser : std::uint8_t { qp, receive };

/// Whether a range runs past the end of the address space.
[[nodiscard]] constexpr bool wraps(std::uint64_t address, std::uint64_t length) noexcept {
    return length != 0 && length - 1 > UINT64_MAX - address;
}

/// A peer may be let write only what the device itself may write (IBTA volume 1, 10.6.3.2).
[[nodiscard]] constexpr bool backs_remote_writes(unsigned region_access, unsigned granted) noexcept {
    return (granted & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) == 0 ||
           (region_access & IBV_ACCESS_LOCAL_WRITE) != 0;
}

/// What a key opens. This is the one key check.
struct Grant {
    std::uint64_t address = 0;
    std::uint64_t length = 0;
    std::uint64_t domain = 0;
    unsigned access = 0;

    /// By subtraction, so that no sum of a peer's numbers can overflow.
    [[nodiscard]] constexpr bool permits(std::uint64_t from_domain, std::uint64_t at, std::uint64_t bytes,
                                         unsigned rights) const noexcept {
        return from_domain == domain && (access & rights) == rights && at >= address && bytes <= length &&
               at - address <= length - bytes;
    }
};

}  // namespace rpdk
