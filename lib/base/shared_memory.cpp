#include "base/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/failures.hpp"

namespace rpdk {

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

    // A hugepage is mapped as one only at an aligned address. The reservation is writable so that the kernel refuses
    // an absurd size here, which for shared memory it does not.
    void* const wide = mmap(nullptr, size + hugepage_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wide == MAP_FAILED) { return system_failure(errno, fmt::format("cannot map {} bytes", size), "ask for less"); }
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(wide) % hugepage_bytes;
    SharedMemory memory;
    memory.bytes_ = {static_cast<std::byte*>(wide) + lead, size};
    munmap(wide, lead);
    munmap(memory.bytes_.data() + size, hugepage_bytes - lead);
    if (mmap(memory.bytes_.data(), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) == MAP_FAILED) {
        return system_failure(errno, fmt::format("cannot map {} bytes of shared memory", size));
    }
    return memory;
}

SharedMemory::~SharedMemory() {
    if (!bytes_.empty()) { munmap(bytes_.data(), bytes_.size()); }
}

}  // namespace rpdk
