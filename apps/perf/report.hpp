#pragma once

#include <rpdk/device.hpp>

#include "meter.hpp"
#include "plan.hpp"

namespace rpdk::perf {

/// Prints a session's results as they come: a table, or a line of JSON for each.
class Report {
public:
    Report(Device device, const Plan& plan, const Endpoint& peer, bool json);

    void add(const Measurement& measurement) const;

    /// Lists what the device has dropped or retried, if anything.
    void print_trouble() const;

private:
    void print_row(const Measurement& measurement) const;
    void print_json(const Measurement& measurement) const;

    Device device_;
    Plan plan_;
    bool json_;
};

}  // namespace rpdk::perf
