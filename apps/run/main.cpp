// rpdk-run: runs an unmodified verbs program on RPDK's devices. See doc/rpdk-run.md.

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iomanip>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

namespace {

namespace fs = std::filesystem;
using Words = std::span<char* const>;

// As env and the shells have them.
constexpr int exit_own_failure = 125;
constexpr int exit_cannot_execute = 126;
constexpr int exit_not_found = 127;

constexpr const char* help = R"(Usage: rpdk-run [EAL_ARGS --] PROGRAM [ARGS]

Runs a program that uses libibverbs or librdmacm on RPDK's devices.

EAL_ARGS name the devices. Without them the program gets those of RPDK_EAL_ARGS,
or else one shared-memory device, rdma_shm0.

  rpdk-run ibv_devinfo
  rpdk-run --vdev rdma_shm0,fabric=mine -- ib_write_bw localhost
  rpdk-run -a 0000:5e:00.0 --vdev rdma_roce0,port=0000:5e:00.0,ip=192.0.2.1/24 -- rping -s

The exit status is the program's, or 125 if rpdk-run itself fails, 126 if the
program cannot be run, and 127 if it is not found.
)";

[[noreturn]] void die(const std::string& cause, const char* remedy, int status = exit_own_failure) {
    std::fprintf(stderr, "rpdk-run: %s; %s\n", cause.c_str(), remedy);
    std::exit(status);
}

struct CommandLine {
    Words eal;
    Words program;
};

/// EAL arguments start with an option, so a `--` that follows a program's name is that program's.
CommandLine split(Words words) {
    if (words.empty() || words.front()[0] != '-') { return {.eal = {}, .program = words}; }
    const auto divider = std::find(words.begin(), words.end(), std::string_view{"--"});
    if (divider == words.end()) {
        die("the EAL arguments have no end", "put '--' between them and the program, or see --help");
    }
    return {.eal = {words.begin(), divider}, .program = {divider + 1, words.end()}};
}

/// In the form that the shim splits again.
std::string join(Words words) {
    std::ostringstream text;
    const char* space = "";
    for (const std::string_view word : words) {
        text << space;
        space = " ";
        if (word.empty() || word.find_first_of("\" \t\n\v\f\r") != std::string_view::npos) {
            text << std::quoted(word);
        } else {
            text << word;
        }
    }
    return text.str();
}

struct Libraries {
    fs::path verbs_folder;
    fs::path redirector;
};

/// Finds them from where this program is, so that a build tree or an installation can be moved.
Libraries find_libraries() {
    const fs::path here = fs::read_symlink("/proc/self/exe").parent_path();
    const fs::path installed = (here / fs::path{RPDK_VERBS_DIR}.lexically_relative(RPDK_BIN_DIR)).lexically_normal();
    Libraries found = fs::exists(here / RPDK_REDIRECTOR)
                          ? Libraries{here.parent_path().parent_path() / "lib/verbs", here / RPDK_REDIRECTOR}
                          : Libraries{installed, installed / RPDK_REDIRECTOR};

    // With one of them missing, the loader would quietly take the system's.
    for (const fs::path& file :
         {found.verbs_folder / "libibverbs.so.1", found.verbs_folder / "librdmacm.so.1", found.redirector}) {
        if (access(file.c_str(), R_OK) != 0) {
            die(file.string() + ": " + std::strerror(errno),
                "build or install RPDK again, and move it only as a whole");
        }
    }
    if (found.verbs_folder.native().find_first_of(":;$") != std::string::npos) {
        die("the dynamic loader cannot search " + found.verbs_folder.string(),
            "move RPDK to a path without ':', ';' or '$'");
    }
    return found;
}

std::string variable(const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "";
}

enum class Place { first, last };

/// Gives `entry` that place in a list of the loader's, and no other, so that nesting adds nothing.
void add_to_list(const char* name, const std::string& entry, Place place) {
    std::string list = variable(name);
    list = list.empty() ? ":" : ':' + list + ':';
    if (const std::size_t old = list.find(':' + entry + ':'); old != std::string::npos) {
        list.erase(old, entry.size() + 1);
    }
    setenv(name, (place == Place::first ? entry + list.substr(0, list.size() - 1) : list.substr(1) + entry).c_str(), 1);
}

void set_environment(Words eal) {
    if (!eal.empty()) {
        setenv("RPDK_EAL_ARGS", join(eal).c_str(), 1);
    } else if (variable("RPDK_EAL_ARGS").empty()) {
        setenv("RPDK_EAL_ARGS", "--vdev rdma_shm0", 1);
    }

    auto [verbs_folder, redirector] = find_libraries();
    // LD_PRELOAD splits at spaces, but a bare name in it is looked up in LD_LIBRARY_PATH, which does not.
    if (redirector.native().find(' ') != std::string::npos) {
        add_to_list("LD_LIBRARY_PATH", redirector.parent_path(), Place::first);
        redirector = redirector.filename();
    }
    add_to_list("LD_LIBRARY_PATH", verbs_folder, Place::first);
    add_to_list("LD_PRELOAD", redirector, Place::last);  // Sanitizers insist on being first.
}

[[noreturn]] void become(Words program) {
    execvp(program.front(), program.data());
    const int code = errno;
    const std::string cause = std::string{"cannot run '"} + program.front() + "': " + std::strerror(code);
    if (code == ENOENT) { die(cause, "check its name and PATH", exit_not_found); }
    die(cause, "give an executable file", exit_cannot_execute);
}

}  // namespace

int main(int argc, char** argv) try {
    const std::string_view first = argc > 1 ? argv[1] : "";
    if (first == "--help" || first == "-h") { return std::fputs(help, stdout) < 0 ? exit_own_failure : 0; }
    if (first == "--version") { return std::puts("rpdk-run " RPDK_VERSION) < 0 ? exit_own_failure : 0; }

    const CommandLine line = split({argv + 1, argv + argc});
    if (line.program.empty()) { die("there is no program to run", "name one, as in 'rpdk-run ibv_devinfo'"); }
    set_environment(line.eal);
    become(line.program);
} catch (const fs::filesystem_error& error) {
    die(error.what(), "rpdk-run needs /proc, and must be able to read its own folder");
}
