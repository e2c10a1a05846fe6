#include "options.hpp"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <limits>

namespace rpdk::perf {
namespace {

constexpr double longest_seconds = 1e6;

constexpr auto examples = R"(Two processes on one machine, with no NIC:
  rpdk-perf -l 0 --in-memory --no-pci --vdev net_memif0,role=server,bsize=4352 \
      --vdev rdma_roce0,port=net_memif0,ip=192.0.2.1/24,mtu=4200 -- --server
  rpdk-perf -l 1 --in-memory --no-pci --vdev net_memif0,role=client,bsize=4352 \
      --vdev rdma_roce0,port=net_memif0,ip=192.0.2.2/24,mtu=4200 -- \
      --connect 192.0.2.1 --test write_bw --size 8:1MiB)";

/// The client's options as they were typed.
struct Request {
    std::string address{};
    std::string test = "send_lat";
    std::string sizes{};
    double seconds = 1;
    bool verify = false;
};

Result<std::uint32_t> parse_size(const std::string& text) {
    static const std::map<std::string, unsigned> shifts{{"", 0},   {"b", 0},    {"k", 10}, {"kib", 10},
                                                        {"m", 20}, {"mib", 20}, {"g", 30}, {"gib", 30}};
    std::uint64_t count = 0;
    const auto [unit, error] = std::from_chars(text.data(), text.data() + text.size(), count);
    const auto shift = shifts.find(CLI::detail::to_lower(unit));
    if (error == std::errc::invalid_argument || shift == shifts.end()) {
        return invalid(fmt::format("--size: '{}' is not a size", text), "write it like 512, 4K or 1MiB");
    }
    if (count == 0 || count > std::numeric_limits<std::uint32_t>::max() >> shift->second) {
        return invalid(fmt::format("--size: no message can be {} long", text), "choose from 1 byte to 2GiB");
    }
    return count << shift->second;
}

/// A list of sizes and of ranges FROM:TO, which double.
Result<std::vector<std::uint32_t>> parse_sizes(const std::string& text) {
    std::vector<std::uint32_t> sizes;
    for (const std::string& item : CLI::detail::split(text, ',')) {
        const std::size_t colon = item.find(':');
        const std::uint32_t first = RPDK_TRY(parse_size(item.substr(0, colon)));
        const std::uint32_t last = colon == std::string::npos ? first : RPDK_TRY(parse_size(item.substr(colon + 1)));
        if (last < first) { return invalid(fmt::format("--size: {} runs backwards", item), "put the smaller first"); }
        for (std::uint64_t size = first; size < last; size *= 2) { sizes.push_back(size); }
        sizes.push_back(last);
    }
    return sizes;
}

std::string test_names() {
    return CLI::detail::join(
        tests, [](const Test& test) { return test.name; }, ", ");
}

Result<> apply(const Request& request, Options& options) {
    Plan& plan = options.plan;
    const auto* test = std::find_if(tests.begin(), tests.end(), [&](const Test& t) { return t.name == request.test; });
    if (test == tests.end()) {
        return invalid(fmt::format("--test: there is no test '{}'", request.test), "choose from " + test_names());
    }
    plan.test_index = test - tests.begin();
    plan.verify = request.verify ? 1 : 0;
    if (test->latency && plan.depth != 0) {
        return invalid("--depth: a latency test has one message in flight", "leave it out, or choose a _bw test");
    }

    const char* default_size = test->latency ? "8" : "64K";
    options.sizes = RPDK_TRY(parse_sizes(request.sizes.empty() ? default_size : request.sizes));
    plan.largest = *std::max_element(options.sizes.begin(), options.sizes.end());
    if (plan.is_atomic() && options.sizes != std::vector<std::uint32_t>{sizeof(std::uint64_t)}) {
        return invalid("--size: an atomic works on 8 bytes", "leave it out, or give 8");
    }

    if (!(request.seconds > 0 && request.seconds <= longest_seconds)) {
        return invalid(fmt::format("--seconds: a run cannot last {} s", request.seconds),
                       fmt::format("give more than 0 and at most {}", longest_seconds));
    }
    options.duration = std::chrono::duration_cast<Duration>(std::chrono::duration<double>{request.seconds});
    options.endpoint.address = RPDK_TRY(IpAddress::parse(request.address));
    return {};
}

/// Each port queue past the first belongs to another worker, and what lands there is lost unless that one is polled.
/// Polling them all would slow every run that has spare lcores, and one worker gains nothing from their queues.
Result<> check_one_queue(std::span<const std::string> eal_arguments) {
    for (const std::string& word : eal_arguments) {
        if (!word.starts_with("rdma_") && !word.starts_with("--vdev=rdma_")) { continue; }
        for (const std::string& setting : CLI::detail::split(word, ',')) {
            if (setting.starts_with("queues=") && setting != "queues=1") {
                return invalid(setting + ": rpdk-perf polls only one queue of the port", "leave out queues=");
            }
        }
    }
    return {};
}

void declare(CLI::App& app, Options& options, Request& request) {
    auto* server = app.add_flag("--server", options.server, "Serve one client, then exit");
    app.add_option("--port", options.endpoint.port, "The server's port number")
        ->check(CLI::Range(1, 65535).description(""))
        ->capture_default_str();
    app.add_option("--device", options.device, "The RDMA device to use; by default the first")->type_name("NAME");
    app.add_flag("--json", options.json, "Print a line of JSON for each size, not a table");
    app.add_flag("--share-cpu", options.share_cpu, "Yield after each poll, for two ends on one CPU");
    app.add_flag("--heap", options.heap, "Use ordinary heap memory at this end, not RPDK's allocator");

    for (CLI::Option* option : {
             app.add_option("--connect", request.address, "The server's IPv4 or IPv6 address")->type_name("IP"),
             app.add_option("--test", request.test, test_names())->capture_default_str(),
             app.add_option("--size", request.sizes,
                            "512, 4K, a list 8,1MiB or a sweep 8:1MiB; by default 8, or 64K in _bw")
                 ->type_name("BYTES"),
             app.add_option("--seconds", request.seconds, "How long to run each size")->capture_default_str(),
             app.add_option("--qps", options.plan.qps, "Queue pairs to spread the traffic over")
                 ->check(CLI::Range(1U, max_qps).description(""))
                 ->capture_default_str(),
             app.add_option("--depth", options.plan.depth, "Messages in flight over all QPs; by default 512, or 4 MiB")
                 ->check(CLI::Range(1U, max_depth).description("")),
             app.add_flag("--verify", request.verify, "Check every byte of a pattern that differs for each message"),
         }) {
        option->group("Client options")->excludes(server);
    }
}

/// CLI11's own help would repeat who excludes whom on every line.
class Help : public CLI::Formatter {
public:
    std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
        return "Usage: rpdk-perf EAL_ARGS -- --server [OPTIONS]\n"
               "       rpdk-perf EAL_ARGS -- --connect IP [OPTIONS]\n";
    }
    std::string make_option_opts(const CLI::Option* option) const override {
        if (option->get_expected_min() == 0) { return {}; }
        const std::string fallback = option->get_default_str();
        return " " + option->get_type_name() + (fallback.empty() ? "" : "=" + fallback);
    }
};

}  // namespace

Result<std::optional<Options>> parse_options(std::span<const std::string> command_line) {
    Options options;
    Request request;
    CLI::App app{"Measures the latency and bandwidth of an RDMA device.", "rpdk-perf"};
    app.formatter(std::make_shared<Help>());
    app.footer(examples);
    app.set_version_flag("--version", "rpdk-perf " RPDK_VERSION);
    declare(app, options, request);

    const auto dashes = std::find(command_line.begin(), command_line.end(), "--");
    const auto before_ours = dashes == command_line.end() ? command_line.begin() : dashes;
    try {
        app.parse(std::vector<std::string>{command_line.rbegin(), std::make_reverse_iterator(before_ours + 1)});
    } catch (const CLI::Success& answered) {
        app.exit(answered);
        return std::nullopt;
    } catch (const CLI::ParseError& error) {
        return invalid(error.what(), "EAL arguments go before '--', and --help lists those that go after");
    }

    RPDK_TRY(check_one_queue({command_line.begin(), dashes}));
    if (options.server) { return options; }
    if (request.address.empty()) { return invalid("nothing to do", "give --server or --connect IP, or see --help"); }
    RPDK_TRY(apply(request, options));
    return options;
}

}  // namespace rpdk::perf
