#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "shm/addresses.hpp"

namespace rpdk::shm {

/// Who listens at which port, and who is in which multicast group, with no daemon and no file to clean up.
///
/// An entry is a read lock on one byte of the network namespace's own file, at an offset made of the topic's hash and
/// the station. So the kernel answers at once, keeps namespaces apart, and drops the entries of a process that dies.
/// Any thread may use it.
class Directory : public std::enable_shared_from_this<Directory> {
public:
    /// It stands until its last copy is destroyed.
    using Entry = std::shared_ptr<const void>;

    /// Topics of different scopes never meet.
    static Result<std::shared_ptr<Directory>> open(std::string scope);

    Result<Entry> announce(std::string_view topic, Station station);
    [[nodiscard]] bool has(std::string_view topic, Station station) const;
    [[nodiscard]] std::vector<Station> stations(std::string_view topic) const;

private:
    struct Range {
        std::int64_t first;
        std::int64_t end;
    };

    [[nodiscard]] std::int64_t offset_of(std::string_view topic) const;
    [[nodiscard]] std::optional<Range> any_lock_in(Range range) const;
    bool set_lock(std::int64_t offset, short type) const;

    std::string scope_;
    Descriptor holder_;
    Descriptor asker_;  ///< A descriptor does not see its own locks.
    std::mutex mutex_;
    std::map<std::int64_t, unsigned> copies_;
};

}  // namespace rpdk::shm
