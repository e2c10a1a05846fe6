#include "base/log.hpp"

#include <rte_log.h>

#include <array>
#include <atomic>
#include <string>

#include "base/uncancellable.hpp"

namespace rpdk {
namespace {

const int log_type = rte_log_register_type_and_pick_level("rpdk", RTE_LOG_NOTICE);

void log(std::uint32_t level, std::string_view text) {
    const Uncancellable uncancellable;
    rte_log(level, log_type, "RPDK: %.*s\n", static_cast<int>(text.size()), text.data());
}

}  // namespace

void log_notice(std::string_view text) { log(RTE_LOG_NOTICE, text); }
void log_info(std::string_view text) { log(RTE_LOG_INFO, text); }

/// It takes no lock, so that a forked child can log too.
void log_once(std::string_view text) {
    static std::array<std::atomic<std::size_t>, 251> latest;
    std::string words{text};
    std::erase_if(words, [](char c) { return c >= '0' && c <= '9'; });
    const std::size_t kind = std::hash<std::string>{}(words);
    latest[kind % latest.size()].exchange(kind) != kind ? log_notice(text) : log_info(text);
}

}  // namespace rpdk
