#include "verbs/failures.hpp"

#include <array>
#include <atomic>

#include "base/log.hpp"
#include "base/uncancellable.hpp"

namespace rpdk::verbs {
namespace {

/// Messages that differ only in their numbers are of one kind. It takes no lock, so a forked child can log too.
bool is_news(std::string message) {
    static std::array<std::atomic<std::size_t>, 251> latest;
    std::erase_if(message, [](char c) { return c >= '0' && c <= '9'; });
    const std::size_t kind = std::hash<std::string>{}(message);
    return latest[kind % latest.size()].exchange(kind) != kind;
}

}  // namespace

int report(std::string_view call, const Error& error) {
    const Uncancellable uncancellable;
    const std::string message = fmt::format("{}: {}", call, error.message());
    const bool plain =
        error.code == std::errc::operation_not_supported || error.code == std::errc::device_or_resource_busy;
    plain || !is_news(message) ? log_info(message) : log_notice(message);
    return with_errno(static_cast<int>(error.code));
}

}  // namespace rpdk::verbs
