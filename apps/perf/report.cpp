#include "report.hpp"

#include <fmt/core.h>

#include <cstdio>
#include <nlohmann/json.hpp>

#include "print.hpp"

namespace rpdk::perf {
namespace {

double microseconds(Duration duration) { return std::chrono::duration<double, std::micro>{duration}.count(); }

}  // namespace

Report::Report(Device device, const Plan& plan, const Endpoint& peer, bool json)
    : device_{std::move(device)}, plan_{plan}, json_{json} {
    if (json_) { return; }
    print(stdout, "{} on {} with {}, {} QP{}, {}\n", plan.test().name, device_.info().name, peer.address.str(),
          plan.qps, plan.qps == 1 ? "" : "s", plan.verify ? "every byte verified" : "contents not verified");
    print(stdout, "{:44}{:-^48}\n", "", plan.test().latency ? " round trip, us " : " round trip of a burst, us ");
    print(stdout, "{:>10}{:>12}{:>10}{:>10}{:>10}{:>10}{:>10}{:>10}{:>10}\n", "size", "messages", "Mmsg/s", "Gbit/s",
          "min", "p50", "p99", "p99.9", "max");
    std::fflush(stdout);
}

void Report::add(const Measurement& measurement) const {
    if (json_) {
        print_json(measurement);
    } else {
        print_row(measurement);
    }
    std::fflush(stdout);
}

void Report::print_row(const Measurement& measurement) const {
    print(stdout, "{:>10} {:>11} {:>9.3f} {:>9.2f}", format_size(measurement.size), measurement.messages,
          measurement.mmsg_per_s(), measurement.gbit_per_s());
    for (const Duration time : {measurement.min, measurement.p50, measurement.p99, measurement.p999, measurement.max}) {
        print(stdout, " {:>9.{}f}", microseconds(time), microseconds(time) < 1000 ? 2 : 0);
    }
    print(stdout, "{}\n",
          measurement.cut_short ? fmt::format("  interrupted after {:.1f} s", measurement.seconds()) : "");
}

void Report::print_json(const Measurement& measurement) const {
    auto counters = nlohmann::ordered_json::object();
    for (const auto& [name, value] : device_.counters()) {
        if (value != 0) { counters[std::string{name}] = value; }
    }
    const nlohmann::ordered_json line{
        {"test", plan_.test().name},
        {"device", device_.info().name},
        {"driver", device_.info().driver},
        {"size", measurement.size},
        {"qps", plan_.qps},
        {"depth", plan_.window(measurement.size).messages()},
        {"verified", plan_.verify != 0},
        {"interrupted", measurement.cut_short != 0},
        {"messages", measurement.messages},
        {"seconds", measurement.seconds()},
        {"mmsg_per_s", measurement.mmsg_per_s()},
        {"gbit_per_s", measurement.gbit_per_s()},
        {"rtt_min_us", microseconds(measurement.min)},
        {"rtt_p50_us", microseconds(measurement.p50)},
        {"rtt_p99_us", microseconds(measurement.p99)},
        {"rtt_p999_us", microseconds(measurement.p999)},
        {"rtt_max_us", microseconds(measurement.max)},
        {"counters", counters},
    };
    print(stdout, "{}\n", line.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace));
}

void Report::print_trouble() const {
    std::string list;
    for (const auto& [name, value] : device_.counters()) {
        const bool trouble = name.find("drop") != std::string_view::npos || name.starts_with("retry");
        if (trouble && value != 0 && name != "rx_drop_not_ours") {
            list += fmt::format("{} {} {}", list.empty() ? "" : ",", name, value);
        }
    }
    if (!list.empty()) { print(json_ ? stderr : stdout, "drops and retries:{}\n", list); }
}

}  // namespace rpdk::perf
