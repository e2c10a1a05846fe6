#pragma once

#include <string_view>

namespace rpdk {

/// Writes a line to DPDK's log, as type "rpdk". It needs no EAL. Notices show by default; --log-level=rpdk:info adds
/// the rest.
void log_notice(std::string_view text);
void log_info(std::string_view text);

/// A notice the first time, and after that only information. Texts that differ only in their numbers count as one.
void log_once(std::string_view text);

}  // namespace rpdk
