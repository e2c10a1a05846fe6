// rpdk-perf: the latency and bandwidth of an RDMA device, between a client and a server. See doc/rpdk-perf.md.

#include <csignal>
#include <cstdio>

#include <rpdk/eal.hpp>

#include "handshake.hpp"
#include "options.hpp"
#include "print.hpp"
#include "report.hpp"
#include "traffic.hpp"

namespace rpdk::perf {
namespace {

constexpr int exit_failed = 1;
constexpr int exit_usage = 2;
constexpr Duration longest_warm_up = std::chrono::milliseconds{100};

/// Each of these signals ends the run in good order. A second SIGINT or SIGTERM ends the process.
void catch_interrupts() {
    struct sigaction action {};
    action.sa_handler = [](int) { interrupted = true; };
    action.sa_flags = SA_RESETHAND | SA_RESTART;
    for (const int signal : {SIGINT, SIGTERM}) { sigaction(signal, &action, nullptr); }

    // These repeat by themselves: SIGPIPE with each write, and SIGHUP from both the shell and the kernel.
    action.sa_flags = SA_RESTART;
    sigaction(SIGPIPE, &action, nullptr);
    const bool under_nohup = std::signal(SIGHUP, SIG_IGN) == SIG_IGN;
    if (!under_nohup) { sigaction(SIGHUP, &action, nullptr); }
}

Measurement measure(Session& session, const Run& run, Duration duration) {
    Meter meter{session, run, duration};
    (session.plan().test().latency ? measure_latency : measure_bandwidth)(session, run, meter);
    return meter.finish();
}

void lead(Session& session, const Report& report, const Options& options) {
    Run run{.index = 0, .size = options.sizes.front()};
    measure(session, run, std::min(options.duration / 4, longest_warm_up));
    for (const std::uint32_t size : options.sizes) {
        if (!session.alive()) { return; }
        run = {.index = run.index + 1, .size = size};
        const Measurement measurement = measure(session, run, options.duration);
        if (!session.alive()) { return; }
        session.say(Say::result, measurement);
        report.add(measurement);
        if (session.stopping()) { return; }
    }
}

void follow(Session& session, const Report& report) {
    const auto planned = [&](std::uint32_t size) {
        if (size != 0 && size <= session.plan().largest) { return true; }
        session.fail(
            {std::errc::protocol_error, "the client strays from its plan", "run the same version at both ends"});
        return false;
    };
    for (;; session.poll()) {
        // A result may arrive together with the next start, or with the farewell.
        if (const auto result = session.hear<Measurement>(Say::result); result && planned(result->size)) {
            report.add(*result);
        }
        if (!session.alive()) { return; }
        if (const auto run = session.hear<Run>(Say::start); run && planned(run->size)) {
            (session.plan().test().latency ? serve_latency : serve_bandwidth)(session, *run);
        }
    }
}

Result<> play(const Device& device, Session& session, const Options& options) {
    const Report report{device, session.plan(), session.control().connection.peer(), options.json};
    if (options.server) {
        follow(session, report);
    } else {
        lead(session, report, options);
    }
    report.print_trouble();
    return session.close();
}

Result<> run(std::span<const std::string> command_line, const Options& options) {
    const Eal eal = RPDK_TRY(Eal::start(command_line));
    const Device device = RPDK_TRY(eal.device(options.device));
    catch_interrupts();
    if (!options.server) {
        Session session = RPDK_TRY(connect_to_server(device, options));
        return play(device, session, options);
    }

    Listener listener = RPDK_TRY(device.listen(options.endpoint));
    print(options.json ? stderr : stdout, "listening on {}, port {}\n", device.info().name, options.endpoint.port);
    std::fflush(stdout);
    std::optional<Session> session = RPDK_TRY(wait_for_client(device, std::move(listener), options));
    return session ? play(device, *session, options) : Result<>{};
}

int complain(const Error& error, int status) {
    std::fflush(stdout);
    print(stderr, "rpdk-perf: {}\n", error.message());
    return status;
}

}  // namespace
}  // namespace rpdk::perf

int main(int argc, char** argv) try {
    using namespace rpdk::perf;
    const std::vector<std::string> command_line{argv, argv + argc};
    const auto options = parse_options(command_line);
    if (!options) { return complain(options.error(), exit_usage); }
    if (!*options) { return 0; }
    const rpdk::Result<> outcome = run(command_line, **options);
    if (!outcome) { return complain(outcome.error(), exit_failed); }
    // A closed pipe or terminal is an interrupt; a full disk is not.
    if ((std::fflush(stdout) != 0 || std::ferror(stdout) != 0) && !interrupted) {
        return complain({std::errc::io_error, "the results could not be written", "check where standard output goes"},
                        exit_failed);
    }
    return 0;
} catch (const std::exception& error) {  // Out of memory.
    std::fprintf(stderr, "rpdk-perf: %s\n", error.what());
    return rpdk::perf::exit_failed;
}
