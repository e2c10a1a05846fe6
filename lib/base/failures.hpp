#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>

#include <rpdk/error.hpp>

namespace rpdk {

[[nodiscard]] inline Failure invalid(std::string cause, std::string remedy = {}) {
    return fail(std::errc::invalid_argument, std::move(cause), std::move(remedy));
}

/// Appends the system's text for an errno value to the cause.
[[nodiscard]] inline Failure system_failure(int code, std::string_view cause, std::string remedy = {}) {
    return fail(static_cast<std::errc>(code), fmt::format("{}: {}", cause, std::generic_category().message(code)),
                std::move(remedy));
}

/// For remedies that list the choices.
template <class Names>
[[nodiscard]] std::string comma_separated(const Names& names) {
    std::string text;
    for (const auto& name : names) { text.append(text.empty() ? "" : ", ").append(name); }
    return text;
}

inline Result<> check_range(std::string_view field, std::uint64_t value, std::uint64_t least, std::uint64_t most) {
    if (value >= least && value <= most) { return {}; }
    return invalid(fmt::format("{} is {}", field, value), fmt::format("give a value from {} to {}", least, most));
}

inline Result<> check_limit(std::string_view field, std::uint64_t value, std::uint64_t most) {
    return check_range(field, value, 0, most);
}

}  // namespace rpdk
