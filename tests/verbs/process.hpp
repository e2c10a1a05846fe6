#pragma once

#include <sys/types.h>

#include <set>

#include "fixture.hpp"

namespace rpdk::verbs_test {

using Words = std::vector<std::string>;

/// One end of a socket that carries numbers.
struct Line {
    void tell(std::uint64_t number = 0) const;
    std::uint64_t hear(Caller caller = {}) const;

    int descriptor = -1;
};

/// A child's line to the test.
inline constexpr Line parent{3};

/// This program executed afresh, to run one function. It does not outlive its owner.
class Child : public Line {
public:
    using Role = void (*)();

    /// A `launcher` is the start of a command that executes the rest.
    explicit Child(Role role, const std::string& its_eal_arguments = eal_arguments(), Words launcher = {});
    Child(const Child&) = delete;
    Child& operator=(const Child&) = delete;
    ~Child();

    void kill();

    /// Waits for its end. Any failed expectation, exception or report of a sanitizer makes this false.
    [[nodiscard]] bool passes();

    /// The child's main(), given its one argument.
    static int play(const char* role);

private:
    pid_t pid_ = 0;
};

/// Runs `work` in a fork, which then calls exit(), and says whether it passed.
bool passes_in_fork(const std::function<void()>& work);

std::set<std::string> entries_of(const std::string& folder);
std::vector<std::string> lines_of(const std::string& file);

/// What a process holds.
struct Census {
    static Census take();
    friend bool operator==(Census, Census) = default;
    friend void PrintTo(Census census, std::ostream* out) {
        *out << census.descriptors << " descriptors and " << census.shared_mappings << " shared mappings";
    }

    std::size_t descriptors = 0;
    std::size_t shared_mappings = 0;
};

}  // namespace rpdk::verbs_test
