#include "base/resident.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "base/failures.hpp"

namespace rpdk {

Result<> make_resident(Bytes memory, bool writable) {
    const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
    const std::size_t lead = address % static_cast<std::size_t>(getpagesize());
    const int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    if (memory.empty() || madvise(reinterpret_cast<void*>(address - lead), memory.size() + lead, advice) == 0) {
        return {};
    }
    return fail(std::errc::bad_address,
                fmt::format("the {} bytes at {:#x} are not all {} memory", memory.size(), address,
                            writable ? "mapped, writable" : "mapped, readable"),
                writable ? "check the range, and register read-only memory without write rights" : "check the range");
}

}  // namespace rpdk
