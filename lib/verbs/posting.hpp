#pragma once

#include "verbs/objects.hpp"

// What the two ways of posting share.
namespace rpdk::verbs {

/// The errno for a request that was refused.
[[gnu::cold]] int refusal(std::string_view call, PostStatus status);

[[nodiscard]] inline BindRequest bind_request(std::uint64_t id, unsigned flags, std::uint32_t key,
                                              const ibv_mw_bind_info& range) noexcept {
    return {id, flags, key, range.mr != nullptr ? range.mr->lkey : 0, range.addr, range.length, range.mw_access_flags};
}

/// Without a handle the request completes in error, as for one that is wrong.
[[nodiscard]] inline Destination destination(const ibv_ah* ah, std::uint32_t qp, std::uint32_t qkey) noexcept {
    return {ah != nullptr ? ah->handle : 0, qp, qkey};
}

}  // namespace rpdk::verbs
