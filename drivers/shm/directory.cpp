#include "shm/directory.hpp"

#include <fcntl.h>
#include <isa-l/crc64.h>

#include <algorithm>

#include "base/failures.hpp"

namespace rpdk::shm {

Result<std::shared_ptr<Directory>> Directory::open(std::string scope) {
    constexpr const char* path = "/proc/thread-self/ns/net";
    auto directory = std::make_shared<Directory>();
    directory->scope_ = std::move(scope);
    for (Descriptor* const descriptor : {&directory->holder_, &directory->asker_}) {
        *descriptor = Descriptor{[] { return ::open(path, O_RDONLY | O_CLOEXEC); }};
        if (!*descriptor) { return system_failure(errno, fmt::format("cannot open {}", path), "shm needs /proc"); }
    }
    return directory;
}

Result<Directory::Entry> Directory::announce(std::string_view topic, Station station) {
    const std::int64_t offset = offset_of(topic) + station.number;
    std::unique_lock lock{mutex_};
    if (!set_lock(offset, F_RDLCK)) { return system_failure(errno, fmt::format("cannot announce {}", topic)); }
    ++copies_[offset];
    lock.unlock();
    return Entry{this, [self = shared_from_this(), offset](const void* /*unused*/) {
                     const std::lock_guard relock{self->mutex_};
                     if (--self->copies_[offset] != 0) { return; }
                     self->copies_.erase(offset);
                     self->set_lock(offset, F_UNLCK);
                 }};
}

bool Directory::has(std::string_view topic, Station station) const {
    const std::int64_t offset = offset_of(topic) + station.number;
    return any_lock_in({offset, offset + 1}).has_value();
}

/// The kernel names one lock in a range, so each that it names splits the search in two.
std::vector<Station> Directory::stations(std::string_view topic) const {
    const std::int64_t base = offset_of(topic);
    std::vector<Station> found;
    for (std::vector<Range> unsearched{{base, base + Station::count}}; !unsearched.empty();) {
        const Range range = unsearched.back();
        unsearched.pop_back();
        const std::optional<Range> lock = any_lock_in(range);
        if (!lock) { continue; }
        // A device's locks on neighbouring workers merge. One that is any longer is not a device's.
        for (std::int64_t at = lock->first; at < lock->end && lock->end - lock->first <= max_workers; ++at) {
            found.push_back({static_cast<std::uint32_t>(at - base)});
        }
        unsearched.insert(unsearched.end(), {{range.first, lock->first}, {lock->end, range.end}});
    }
    return found;
}

std::int64_t Directory::offset_of(std::string_view topic) const {
    const std::string name = fmt::format("{}/{}", scope_, topic);
    const std::uint64_t hash = crc64_ecma_refl(0, reinterpret_cast<const unsigned char*>(name.data()), name.size());
    return static_cast<std::int64_t>((hash >> 2) / Station::count * Station::count);
}

std::optional<Directory::Range> Directory::any_lock_in(Range range) const {
    flock lock{F_WRLCK, SEEK_SET, range.first, range.end - range.first, 0};
    if (lock.l_len == 0 || fcntl(asker_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) {
        return std::nullopt;
    }
    const bool runs_past = lock.l_len == 0 || lock.l_len > range.end - lock.l_start;
    return Range{std::max(lock.l_start, range.first), runs_past ? range.end : lock.l_start + lock.l_len};
}

bool Directory::set_lock(std::int64_t offset, short type) const {
    flock lock{type, SEEK_SET, offset, 1, 0};
    return fcntl(holder_.get(), F_OFD_SETLK, &lock) == 0;
}

}  // namespace rpdk::shm
