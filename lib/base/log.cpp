#include "base/log.hpp"

#include <rte_log.h>

namespace rpdk {
namespace {

const int log_type = rte_log_register_type_and_pick_level("rpdk", RTE_LOG_NOTICE);

void log(std::uint32_t level, std::string_view text) {
    rte_log(level, log_type, "RPDK: %.*s\n", static_cast<int>(text.size()), text.data());
}

}  // namespace

void log_notice(std::string_view text) { log(RTE_LOG_NOTICE, text); }
void log_info(std::string_view text) { log(RTE_LOG_INFO, text); }

}  // namespace rpdk
