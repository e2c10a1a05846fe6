#pragma once

#include <rpdk/work.hpp>

#include "caller.hpp"

namespace rpdk {

template <class T>
T must(Result<T> result, Caller caller = {}) {
    if (!result) { caller.give_up(result.error().message()); }
    if constexpr (!std::is_void_v<T>) { return std::move(*result); }
}

inline void must(PostStatus status, Caller caller = {}) { must(to_result(status), caller); }

}  // namespace rpdk
