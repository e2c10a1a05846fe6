#include "base/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/failures.hpp"

namespace rpdk {
namespace {

Failure cannot_map(std::size_t size) {
    return system_failure(errno, fmt::format("cannot map {} bytes of shared memory", size), "ask for less");
}

/// Moves a mapping to where hugepages can be mapped as such. To map the file there in the first place would be unsafe:
/// a MAP_FIXED that fails leaves a hole, which another thread may fill before we clean up.
Result<MutableBytes> align(MutableBytes mapped) {
    const std::size_t size = mapped.size();
    // Writable, so that the kernel refuses an absurd size here, which for shared memory it does not.
    void* const wide = mmap(nullptr, size + hugepage_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wide == MAP_FAILED) { return cannot_map(size); }
    if (reinterpret_cast<std::uintptr_t>(mapped.data()) % hugepage_bytes == 0) {
        munmap(wide, size + hugepage_bytes);
        return mapped;
    }
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(wide) % hugepage_bytes;
    std::byte* const start = static_cast<std::byte*>(wide) + lead;
    munmap(wide, lead);
    munmap(start + size, hugepage_bytes - lead);
    if (mremap(mapped.data(), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED) {
        return cannot_map(size);
    }
    return MutableBytes{start, size};
}

}  // namespace

Result<Descriptor> create_memory_file(const char* label, std::size_t size, unsigned flags) {
    Descriptor file{[&] { return memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING | flags); }};
    if (!file || ftruncate(file.get(), static_cast<off_t>(size)) != 0 ||
        fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) {
        return system_failure(errno, fmt::format("cannot make {} bytes of shared memory", size),
                              "check ulimit -n and -f");
    }
    return file;
}

Result<SharedMemory> SharedMemory::map(const Descriptor& file) {
    struct stat status {};
    const int seals = fcntl(file.get(), F_GET_SEALS);
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(file.get(), &status) != 0) {
        return invalid("the shared memory is missing, or not sealed");
    }
    const auto size = static_cast<std::size_t>(status.st_size);

    void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (start == MAP_FAILED) { return cannot_map(size); }
    SharedMemory memory;
    memory.bytes_ = {static_cast<std::byte*>(start), size};
    if (size >= hugepage_bytes) { memory.bytes_ = RPDK_TRY(align(memory.bytes_)); }
    return memory;
}

SharedMemory::~SharedMemory() {
    if (!bytes_.empty()) { munmap(bytes_.data(), bytes_.size()); }
}

}  // namespace rpdk
