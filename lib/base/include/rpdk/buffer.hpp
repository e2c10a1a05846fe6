#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include <rpdk/error.hpp>

namespace rpdk {

/// The NUMA node of the calling thread.
inline constexpr int local_node = -1;

/// Zeroed, resident memory on one NUMA node: reserved hugepages if enough are free, else ordinary pages that the
/// kernel is asked to merge into huge ones. It is taken in units of 2 MiB, so allocate arenas, not messages.
///
/// It is shared memory, with a file descriptor of its own. A peer on `shm` that has the key of a region in it copies
/// to and from it directly, and a forked child shares it rather than getting a copy.
class Buffer {
public:
    static Result<Buffer> allocate(std::size_t size, int numa_node = local_node);

    Buffer() = default;
    Buffer(Buffer&& other) noexcept : bytes_{std::exchange(other.bytes_, {})}, hugepages_{other.hugepages_} {}
    Buffer& operator=(Buffer&& other) noexcept {
        std::swap(bytes_, other.bytes_);
        std::swap(hugepages_, other.hugepages_);
        return *this;
    }
    ~Buffer();

    [[nodiscard]] std::span<std::byte> bytes() const noexcept { return bytes_; }
    [[nodiscard]] std::byte* data() const noexcept { return bytes_.data(); }
    [[nodiscard]] std::size_t size() const noexcept { return bytes_.size(); }
    [[nodiscard]] bool on_hugepages() const noexcept { return hugepages_; }

private:
    Buffer(std::span<std::byte> bytes, bool hugepages) noexcept : bytes_{bytes}, hugepages_{hugepages} {}

    std::span<std::byte> bytes_;
    bool hugepages_ = false;
};

}  // namespace rpdk
