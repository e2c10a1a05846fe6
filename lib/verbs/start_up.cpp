#include "verbs/start_up.hpp"

#include <numa.h>
#include <rte_lcore.h>
#include <unistd.h>

#include <algorithm>
#include <iomanip>
#include <sstream>

#include <rpdk/eal.hpp>

#include "base/log.hpp"
#include "rdmadev/registry.hpp"
#include "verbs/threads.hpp"

namespace rpdk::verbs {
namespace {

Result<CommandLine> read_command_line() {
    const char* const variable = secure_getenv("RPDK_EAL_ARGS");
    std::istringstream text{variable != nullptr ? variable : ""};
    std::vector<std::string> words{program_invocation_short_name};
    while (!(text >> std::ws).eof()) {
        if (!(text >> std::quoted(words.emplace_back()))) { return invalid("RPDK_EAL_ARGS has an unclosed quote"); }
    }
    CommandLine line = RPDK_TRY(CommandLine::split(words));
    if (line.program.size() > 1) { return invalid("RPDK_EAL_ARGS goes on after --", "give it only EAL arguments"); }
    return line;
}

/// Takes `-l LIST` out of the line.
Result<std::optional<cpu_set_t>> take_cpus(CommandLine& line) {
    std::vector<std::string>& words = line.eal;
    const auto option = std::find_if(words.begin() + 1, words.end(), [](auto& word) { return word.starts_with("-l"); });
    if (option == words.end()) { return std::nullopt; }
    const bool apart = *option == "-l" && option + 1 != words.end();
    const std::string list = apart ? option[1] : option->substr(2);
    words.erase(option, option + (apart ? 2 : 1));

    const bool is_list = !list.empty() && list.find_first_not_of("0123456789,-") == std::string::npos;
    const std::unique_ptr<bitmask, void (*)(bitmask*)> mask{is_list ? numa_parse_cpustring_all(list.c_str()) : nullptr,
                                                            numa_bitmask_free};
    if (mask == nullptr) { return invalid(fmt::format("-l is '{}'", list), "list CPUs of this host, like 0,2-3"); }
    cpu_set_t cpus{};
    for (unsigned cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (numa_bitmask_isbitset(mask.get(), cpu) != 0) { CPU_SET(cpu, &cpus); }
    }
    return cpus;
}

/// One lcore, free to run wherever the calling thread may.
std::string roaming_lcore() {
    cpu_set_t cpus{};
    sched_getaffinity(0, sizeof cpus, &cpus);
    std::string list;
    for (unsigned cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (CPU_ISSET(cpu, &cpus)) { list += fmt::format("{}{}", list.empty() ? "" : ",", cpu); }
    }
    return fmt::format("--lcores=0@({})", list);
}

/// The EAL parses its arguments with getopt(), which the program may be in the middle of.
class GetoptKeeper {
public:
    /// What is left of a word like -abc is hidden in libc, so it is drawn out here, and fed back in afterwards.
    GetoptKeeper() {
        opterr = 0;
        optind = 1;
        for (std::string operand = "x"; optind == 1 && step(operand) != -1;) { rest_ += static_cast<char>(optopt); }
    }
    GetoptKeeper(const GetoptKeeper&) = delete;
    GetoptKeeper& operator=(const GetoptKeeper&) = delete;
    ~GetoptKeeper() {
        static std::string word;  // libc keeps a pointer into it.
        opterr = 0;
        optind = 0;
        step(word = "-x" + rest_);
        std::tie(optind, opterr, optopt, optarg) = visible_;
    }

private:
    static int step(std::string& word) {
        std::array<char*, 3> words{program_invocation_short_name, word.data(), nullptr};
        return getopt(2, words.data(), "");
    }

    std::tuple<int, int, int, char*> visible_{optind, opterr, optopt, optarg};
    std::string rest_;
};

}  // namespace

Result<StartUp> StartUp::from_environment() {
    StartUp start_up;
    CommandLine& line = start_up.line_ = RPDK_TRY(read_command_line());
    start_up.cpus_ = RPDK_TRY(take_cpus(line));
    if (line.devices.empty()) {
        if (line.gives("--vdev") || line.gives("-a")) {
            return fail(std::errc::no_such_device, "the EAL arguments name a port, but no RDMA device",
                        "add one, such as --vdev rdma_roce0,port=PORT,ip=192.0.2.1/24");
        }
        line.devices = {"rdma_shm0"};
    }
    if (line.eal.size() > 1 && std::ranges::none_of(line.devices, needs_eal)) {
        log_notice("no device needs an EAL, so these go unused: " + comma_separated(std::span{line.eal}.subspan(1)));
    }
    return start_up;
}

/// On a thread of its own, since the EAL pins the one that starts it.
Result<std::shared_ptr<const void>> StartUp::start_eal() {
    const bool places_lcores = line_.gives("-c") || line_.gives("--lcores");
    const bool names_files = line_.gives("--file-prefix") || line_.gives("--proc-type") || line_.gives("--in-memory");
    std::vector<std::string> words = line_.eal;
    words.insert(words.begin() + 1, "--log-level=lib.*:error");
    if (!names_files) { words.insert(words.begin() + 1, "--in-memory"); }
    // The program did not ask for a listening socket, and the EAL does not start if it cannot make one.
    if (!line_.gives("--telemetry")) { words.insert(words.begin() + 1, "--no-telemetry"); }
    const bool picks_devices =
        line_.gives("-a") || line_.gives("--allow") || line_.gives("-b") || line_.gives("--block");
    if (!picks_devices) { words.insert(words.begin() + 1, "--no-pci"); }

    const GetoptKeeper keeper;
    Result<std::shared_ptr<const void>> running;
    const auto start = [&] {
        if (!places_lcores) { words.insert(words.begin() + 1, roaming_lcore()); }
        running = Eal::start(words).map([](Eal eal) { return std::make_shared<Eal>(std::move(eal)); });
        lcore_ = rte_lcore_id();
        if (places_lcores) { sched_getaffinity(0, sizeof(cpu_set_t), &cpus_.emplace()); }
    };
    RPDK_TRY(start_thread("rpdk-eal", cpus_, start)).join();
    return running;
}

}  // namespace rpdk::verbs
