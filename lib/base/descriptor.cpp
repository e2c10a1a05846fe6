#include "base/descriptor.hpp"

#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <set>

#include "base/uncancellable.hpp"

namespace rpdk {
namespace {

struct Registry {
    std::mutex mutex;
    std::set<int> open;
    unsigned generation = 0;
};

/// Never destroyed, since other threads run on during exit().
Registry& registry() {
    static Registry* const instance = [] {
        const auto in_child = [] {
            for (const int number : std::exchange(registry().open, {})) { close(number); }
            ++registry().generation;
            registry().mutex.unlock();
        };
        pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, in_child);
        return new Registry;
    }();
    return *instance;
}

}  // namespace

unsigned fork_generation() noexcept { return registry().generation; }

Descriptor::Descriptor(const std::function<int()>& open) : generation_{fork_generation()} {
    const Uncancellable uncancellable;
    const std::lock_guard lock{registry().mutex};
    number_ = open();
    if (number_ >= 0) { registry().open.insert(number_); }
}

Descriptor::~Descriptor() {
    if (!*this) { return; }
    const int earlier = errno;
    const Uncancellable uncancellable;
    const std::lock_guard lock{registry().mutex};
    registry().open.erase(number_);
    close(number_);
    errno = earlier;
}

}  // namespace rpdk
