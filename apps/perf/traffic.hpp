#pragma once

#include "meter.hpp"
#include "plan.hpp"
#include "session.hpp"

// Each function plays one end of one run, from `start` to the `ready` that answers `finish`, or until the session dies.

namespace rpdk::perf {

void measure_latency(Session& session, const Run& run, Meter& meter);
void serve_latency(Session& session, const Run& run);

void measure_bandwidth(Session& session, const Run& run, Meter& meter);
void serve_bandwidth(Session& session, const Run& run);

}  // namespace rpdk::perf
