#pragma once

#include <string>
#include <system_error>
#include <type_traits>
#include <utility>

namespace tl {
template <class T, class E>
class [[nodiscard]] expected;
}  // namespace tl

#include <tl/expected.hpp>

namespace rpdk {

/// Why a control call failed. The code is for programs; the cause and the remedy are for people.
struct Error {
    std::errc code{};
    std::string cause{};
    std::string remedy{};

    /// "cause; remedy"
    [[nodiscard]] std::string message() const { return remedy.empty() ? cause : cause + "; " + remedy; }
};

template <class T = void>
using Result = tl::expected<T, Error>;

/// A failed Result of any type.
using Failure = tl::unexpected<Error>;

[[nodiscard]] inline Failure fail(std::errc code, std::string cause, std::string remedy = {}) {
    return Failure{Error{code, std::move(cause), std::move(remedy)}};
}

namespace internal {
template <class T>
T unwrap([[maybe_unused]] Result<T>&& result) {
    if constexpr (!std::is_void_v<T>) { return std::move(*result); }
}
}  // namespace internal

}  // namespace rpdk

/// Yields the value of a Result, or returns its error from the enclosing function.
#define RPDK_TRY(...)                                                                 \
    __extension__({                                                                   \
        auto rpdk_result = (__VA_ARGS__);                                             \
        if (!rpdk_result) { return ::rpdk::Failure{std::move(rpdk_result.error())}; } \
        ::rpdk::internal::unwrap(std::move(rpdk_result));                             \
    })
