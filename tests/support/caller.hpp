#pragma once

#include <stdexcept>
#include <string>

namespace rpdk {

/// The line of the test that called a helper. A helper that cannot go on throws, which fails that test alone.
struct Caller {
    Caller(const char* its_file = __builtin_FILE(), int its_line = __builtin_LINE()) : file{its_file}, line{its_line} {}

    [[noreturn]] void give_up(const std::string& reason) const {
        throw std::runtime_error{std::string{file} + ":" + std::to_string(line) + ": " + reason};
    }

    const char* file;
    int line;
};

}  // namespace rpdk
