#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <utility>

namespace rpdk::perf {

/// fmt::print() throws once the terminal or the pipe has gone, which would skip the farewell to the peer.
template <class... Arguments>
void print(std::FILE* stream, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    std::fputs(fmt::format(format, std::forward<Arguments>(arguments)...).c_str(), stream);
}

}  // namespace rpdk::perf
