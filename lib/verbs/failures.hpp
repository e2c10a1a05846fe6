#pragma once

#include <cerrno>
#include <new>
#include <string_view>

#include "base/failures.hpp"

// From a Result to what a C caller expects.
namespace rpdk::verbs {

/// Sets errno, and returns it. An errno names no field or remedy, so the message goes to the log: once for each kind,
/// since programs find limits by trying them. Some, like EOPNOTSUPP, say enough by themselves.
int report(std::string_view call, const Error& error);

[[nodiscard]] inline Failure unsupported(std::string_view what) {
    return fail(std::errc::operation_not_supported, fmt::format("RPDK has no {}", what));
}

inline int with_errno(int code) noexcept { return errno = code; }

template <class Body>
auto catching(Body body) -> decltype(body()) try {
    return body();
} catch (const std::bad_alloc&) { return fail(std::errc::not_enough_memory, "out of memory"); }

/// Zero or an errno, from a body that gives a Result<>.
template <class Body>
int status_of(std::string_view call, Body body) {
    const Result<> result = catching(body);
    return result ? 0 : report(call, result.error());
}

/// The same as zero or -1.
template <class Body>
int sign_of(std::string_view call, Body body) {
    return status_of(call, body) == 0 ? 0 : -1;
}

/// An object or null, from a body that gives a Result<T*>.
template <class Body>
auto pointer_from(std::string_view call, Body body) {
    const auto result = catching(body);
    if (!result) { report(call, result.error()); }
    return result.value_or(nullptr);
}

}  // namespace rpdk::verbs
