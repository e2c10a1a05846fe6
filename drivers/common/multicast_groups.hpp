#pragma once

#include <atomic>
#include <map>
#include <span>
#include <vector>

#include <rpdk/address.hpp>

#include "base/failures.hpp"

namespace rpdk {

/// Which of one worker's QPs are attached to each group.
template <class Qp>
class MulticastGroups {
public:
    static constexpr std::size_t max_groups = 8192;
    static constexpr std::size_t max_members = 1024;

    Result<> add(const IpAddress& group, Qp* qp) {
        const std::size_t count = members(group).size();
        if (count == max_members || (count == 0 && groups_.size() == max_groups)) {
            return fail(std::errc::not_enough_memory,
                        fmt::format("a worker may have {} multicast groups, of {} QPs each", max_groups, max_members),
                        "detach some");
        }
        groups_[group].push_back(qp);
        any_ = true;
        return {};
    }

    void remove(const IpAddress& group, Qp* qp) {
        const auto found = groups_.find(group);
        std::erase(found->second, qp);
        if (found->second.empty()) { groups_.erase(found); }
        any_ = !groups_.empty();
    }

    [[nodiscard]] std::span<Qp* const> members(const IpAddress& group) const noexcept {
        const auto found = groups_.find(group);
        return found == groups_.end() ? std::span<Qp* const>{} : found->second;
    }

    /// The one call that other workers may make.
    [[nodiscard]] bool any() const noexcept { return any_; }

private:
    std::map<IpAddress, std::vector<Qp*>> groups_;
    std::atomic<bool> any_{false};
};

}  // namespace rpdk
