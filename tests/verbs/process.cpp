#include "process.hpp"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

namespace rpdk::verbs_test {
namespace {

/// A function's distance from this is the same in each run of the program, so it can name a role.
std::intptr_t origin() { return reinterpret_cast<std::intptr_t>(&origin); }

int status_of(const std::function<void()>& work) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    EXPECT_NO_THROW(work());
    return testing::Test::HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS;
}

bool ends_well(pid_t pid) {
    int status = 0;
    await([&] { return waitpid(pid, &status, WNOHANG) == pid; });
    return status == 0;
}

}  // namespace

void Line::tell(std::uint64_t number) const {
    EXPECT_EQ(send(descriptor, &number, sizeof number, MSG_NOSIGNAL), ssize_t{sizeof number});
}

std::uint64_t Line::hear(Caller caller) const {
    std::uint64_t number = 0;
    if (!readable(descriptor) || read(descriptor, &number, sizeof number) <= 0) { caller.give_up("no answer"); }
    return number;
}

Child::Child(Role role, const std::string& its_eal_arguments, Words launcher) {
    Words command = std::move(launcher);
    command.insert(command.end(),
                   {"env", "RPDK_EAL_ARGS=" + its_eal_arguments, std::filesystem::canonical("/proc/self/exe"),
                    "role=" + std::to_string(reinterpret_cast<std::intptr_t>(role) - origin())});
    std::vector<char*> words(command.size() + 1);
    std::ranges::transform(command, words.begin(), [](std::string& word) { return word.data(); });

    std::array<int, 2> ends{};
    ok(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()));
    descriptor = ends[0];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], parent.descriptor);
    const int status = posix_spawnp(&pid_, words[0], &actions, nullptr, words.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    ok(status);
}

Child::~Child() {
    kill();
    close(descriptor);
}

void Child::kill() {
    if (pid_ == 0) { return; }
    ::kill(pid_, SIGKILL);
    int status = 0;
    waitpid(std::exchange(pid_, 0), &status, 0);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << "it had already ended, with status " << status;
}

bool Child::passes() {
    const bool passed = ends_well(pid_);
    pid_ = 0;
    return passed;
}

int Child::play(const char* role) { return status_of(reinterpret_cast<Role>(origin() + std::stol(role))); }

bool passes_in_fork(const std::function<void()>& work) {
    std::fflush(nullptr);
    const pid_t pid = fork();
    if (pid != 0) { return ends_well(pid); }
    const int status = status_of(work);
    // A sanitizer would take what the parent's threads hold for leaks.
    if (sanitized) { _exit(status); }
    std::exit(status);
}

std::set<std::string> entries_of(const std::string& folder) {
    std::set<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator{folder}) { names.insert(entry.path().filename()); }
    return names;
}

std::vector<std::string> lines_of(const std::string& file) {
    std::vector<std::string> lines;
    std::ifstream stream{file};
    for (std::string line; std::getline(stream, line);) { lines.push_back(line); }
    return lines;
}

Census Census::take() {
    Census census{.descriptors = entries_of("/proc/self/fd").size()};
    for (const std::string& line : lines_of("/proc/self/maps")) {
        const bool shared = line[line.find(' ') + 4] == 's';  // As in "7f00-7f01 rw-s".
        census.shared_mappings += shared ? 1 : 0;
    }
    return census;
}

}  // namespace rpdk::verbs_test
