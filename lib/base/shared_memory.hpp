#pragma once

#include <cstdint>
#include <optional>

#include <rpdk/error.hpp>

#include "base/bytes.hpp"
#include "base/descriptor.hpp"

namespace rpdk {

/// A file in memory that has no name, and so goes with the last process that holds it. It can never shrink.
/// `flags` are more for memfd_create().
Result<Descriptor> create_memory_file(const char* label, std::size_t size, unsigned flags = 0);

/// The whole of such a file, mapped.
class SharedMemory {
public:
    /// It refuses a file that could shrink, since touching what has gone would kill us.
    static Result<SharedMemory> map(const Descriptor& file);

    SharedMemory() = default;
    SharedMemory(SharedMemory&& other) noexcept : bytes_{std::exchange(other.bytes_, {})} {}
    SharedMemory& operator=(SharedMemory&& other) noexcept {
        std::swap(bytes_, other.bytes_);
        return *this;
    }
    ~SharedMemory();

    [[nodiscard]] MutableBytes bytes() const noexcept { return bytes_; }

private:
    MutableBytes bytes_;
};

inline constexpr std::size_t hugepage_bytes = std::size_t{2} << 20;

/// Where memory from Buffer::allocate() lies, for another process to map. The file is the Buffer's.
struct BufferPlace {
    int file;
    std::uint64_t serial;  ///< No other Buffer of this process ever has it.
    std::uint64_t offset;
};

/// Nothing unless one Buffer holds all of the range.
[[nodiscard]] std::optional<BufferPlace> find_buffer(const std::byte* start, std::uint64_t length);
[[nodiscard]] bool any_buffers() noexcept;

}  // namespace rpdk
