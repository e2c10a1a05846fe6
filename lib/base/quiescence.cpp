#include "base/quiescence.hpp"

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/failures.hpp"

namespace rpdk {

Result<> Quiescence::enable() {
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) != 0) {
        return system_failure(errno, "the kernel refuses membarrier()", "allow that call in the seccomp profile");
    }
    return {};
}

void Quiescence::wait() const noexcept {
    syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0);
    for (const Reader& reader : readers_) {
        const std::uint32_t seen = reader.phase.load(std::memory_order_acquire);
        while (seen % 2 != 0 && reader.phase.load(std::memory_order_acquire) == seen) { sched_yield(); }
    }
}

}  // namespace rpdk
