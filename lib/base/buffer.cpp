#include <rpdk/buffer.hpp>

#include <linux/mman.h>
#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>

#include <atomic>
#include <map>
#include <mutex>

#include "base/failures.hpp"
#include "base/resident.hpp"
#include "base/shared_memory.hpp"

namespace rpdk {
namespace {

constexpr std::size_t max_buffer_bytes = std::size_t{1} << 46;

struct Backing {
    Descriptor file;
    SharedMemory memory;
    std::uint64_t serial = 0;
};

struct Backings {
    std::mutex mutex;
    std::map<const std::byte*, Backing, std::greater<>> by_start;
    std::atomic<std::uint64_t> made{0};
};

/// Never destroyed, so that a static Buffer can be.
Backings& backings() {
    static auto* const instance = new Backings;
    return *instance;
}

Result<Backing> back(std::size_t size, unsigned flags) {
    Descriptor file = RPDK_TRY(create_memory_file("rpdk-buffer", size + -size % hugepage_bytes, flags));
    SharedMemory memory = RPDK_TRY(SharedMemory::map(file));
    return Backing{std::move(file), std::move(memory)};
}

/// A preference, not a rule: a full node, or a container that forbids mbind(), still gets memory.
void prefer_node(MutableBytes memory, int node) {
    bitmask* const nodes = numa_bitmask_setbit(numa_allocate_nodemask(), node);
    mbind(memory.data(), memory.size(), MPOL_PREFERRED, nodes->maskp, nodes->size + 1, 0);
    numa_bitmask_free(nodes);
}

/// The kernel merges shared pages only on request, and only in ranges that have one. It may decline.
void merge_pages(MutableBytes memory) {
    for (std::size_t at = 0; at < memory.size(); at += hugepage_bytes) { memory[at] = std::byte{}; }
    madvise(memory.data(), memory.size(), MADV_COLLAPSE);
}

}  // namespace

Result<Buffer> Buffer::allocate(std::size_t size, int numa_node) {
    RPDK_TRY(check_range("the buffer's size", size, 1, max_buffer_bytes));
    if (numa_node < local_node || numa_node > numa_max_node()) {
        return invalid(fmt::format("there is no NUMA node {}", numa_node),
                       fmt::format("give a node from 0 to {}", numa_max_node()));
    }
    Result<Backing> huge = back(size, MFD_HUGETLB | MAP_HUGE_2MB);
    const bool hugepages = huge.has_value();
    Backing backing = hugepages ? std::move(*huge) : RPDK_TRY(back(size, 0));
    const MutableBytes memory = backing.memory.bytes();
    if (numa_node != local_node) { prefer_node(memory, numa_node); }
    if (!hugepages) { merge_pages(memory); }
    if (!make_resident(memory.first(size), true)) {
        return fail(std::errc::not_enough_memory, fmt::format("there are not {} bytes free", size), "ask for less");
    }
    const std::lock_guard lock{backings().mutex};
    backing.serial = ++backings().made;
    backings().by_start.emplace(memory.data(), std::move(backing));
    return Buffer{memory.first(size), hugepages};
}

Buffer::~Buffer() {
    if (bytes_.empty()) { return; }
    // Unmapping may be slow, and so follows the unlocking.
    const auto backing = [this] {
        const std::lock_guard lock{backings().mutex};
        return backings().by_start.extract(bytes_.data());
    }();
}

std::optional<BufferPlace> find_buffer(const std::byte* start, std::uint64_t length) {
    const std::lock_guard lock{backings().mutex};
    const auto found = backings().by_start.lower_bound(start);
    if (found == backings().by_start.end()) { return std::nullopt; }
    const Backing& backing = found->second;
    const std::uint64_t offset = start - found->first;
    const std::uint64_t size = backing.memory.bytes().size();
    if (!backing.file || offset >= size || length > size - offset) { return std::nullopt; }
    return BufferPlace{backing.file.get(), backing.serial, offset};
}

bool any_buffers() noexcept { return backings().made.load(std::memory_order_relaxed) != 0; }

}  // namespace rpdk
