#include "eal/command_line.hpp"

#include <algorithm>

#include "base/failures.hpp"
#include "rdmadev/registry.hpp"

namespace rpdk {

Result<CommandLine> CommandLine::split(std::span<const std::string> words) {
    if (words.empty()) { return invalid("the command line is empty", "start it with the program's name"); }
    CommandLine line{.eal = {words.front()}, .devices = {}, .program = {words.front()}};
    constexpr std::string_view joined = "--vdev=";
    for (auto word = words.begin() + 1; word != words.end(); ++word) {
        if (*word == "--") {
            line.program.insert(line.program.end(), word + 1, words.end());
            break;
        }
        if (*word == "--vdev" && word + 1 != words.end() && word[1].starts_with(device_prefix)) {
            line.devices.push_back(*++word);
        } else if (word->starts_with(joined) && word->substr(joined.size()).starts_with(device_prefix)) {
            line.devices.push_back(word->substr(joined.size()));
        } else {
            line.eal.push_back(*word);
        }
    }
    return line;
}

bool CommandLine::gives(std::string_view option) const {
    return std::any_of(eal.begin() + 1, eal.end(), [&](const std::string& word) { return word.starts_with(option); });
}

bool CommandLine::choose_memory(bool hugepages_are_free) {
    if (!gives("--no-huge")) {
        if (hugepages_are_free || gives("--huge") || gives("--socket-mem") || gives("--proc-type")) { return false; }
        eal.insert(eal.begin() + 1, {"--no-huge", "--in-memory"});
    }
    // --no-huge refuses --in-memory; --no-shconf keeps its point, that processes do not collide.
    if (std::erase(eal, "--in-memory") != 0 && !gives("--no-shconf")) { eal.insert(eal.begin() + 1, "--no-shconf"); }
    // Only what is touched becomes resident.
    if (!gives("-m")) { eal.insert(eal.begin() + 1, {"-m", "1024"}); }
    return true;
}

}  // namespace rpdk
