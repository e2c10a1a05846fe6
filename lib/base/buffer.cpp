#include <rpdk/buffer.hpp>

#include <linux/mman.h>
#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>

#include "base/failures.hpp"
#include "base/resident.hpp"

namespace rpdk {
namespace {

constexpr std::size_t hugepage_bytes = std::size_t{2} << 20;
constexpr std::size_t max_buffer_bytes = std::size_t{1} << 46;

constexpr std::size_t whole_hugepages(std::size_t size) { return (size + hugepage_bytes - 1) & ~(hugepage_bytes - 1); }

std::byte* map(std::size_t size, int flags) {
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    return memory == MAP_FAILED ? nullptr : static_cast<std::byte*>(memory);
}

/// Aligned, since the kernel merges ordinary pages only within aligned 2 MiB ranges.
std::byte* map_mergeable(std::size_t size) {
    std::byte* const wide = map(size + hugepage_bytes, 0);
    if (wide == nullptr) { return nullptr; }
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(wide) % hugepage_bytes;
    munmap(wide, lead);
    munmap(wide + lead + size, hugepage_bytes - lead);
    madvise(wide + lead, size, MADV_HUGEPAGE);
    return wide + lead;
}

/// A preference, not a rule: a full node, or a container that forbids mbind(), still gets memory.
void prefer_node(MutableBytes memory, int node) {
    bitmask* const nodes = numa_bitmask_setbit(numa_allocate_nodemask(), node);
    mbind(memory.data(), memory.size(), MPOL_PREFERRED, nodes->maskp, nodes->size + 1, 0);
    numa_bitmask_free(nodes);
}

}  // namespace

Result<Buffer> Buffer::allocate(std::size_t size, int numa_node) {
    RPDK_TRY(check_range("the buffer's size", size, 1, max_buffer_bytes));
    if (numa_node < local_node || numa_node > numa_max_node()) {
        return invalid(fmt::format("there is no NUMA node {}", numa_node),
                       fmt::format("give a node from 0 to {}", numa_max_node()));
    }
    std::byte* const huge = map(whole_hugepages(size), MAP_HUGETLB | MAP_HUGE_2MB);
    std::byte* const memory = huge != nullptr ? huge : map_mergeable(whole_hugepages(size));
    if (memory == nullptr) { return system_failure(errno, fmt::format("cannot map {} bytes", size), "ask for less"); }

    Buffer buffer{{memory, size}, huge != nullptr};
    if (numa_node != local_node) { prefer_node({memory, whole_hugepages(size)}, numa_node); }
    if (!make_resident(buffer.bytes(), true)) {
        return fail(std::errc::not_enough_memory, fmt::format("there are not {} bytes free", size), "ask for less");
    }
    return buffer;
}

Buffer::~Buffer() {
    if (!bytes_.empty()) { munmap(bytes_.data(), whole_hugepages(bytes_.size())); }
}

}  // namespace rpdk
