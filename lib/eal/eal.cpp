#include <rpdk/eal.hpp>

#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_launch.h>
#include <rte_lcore.h>

#include <filesystem>
#include <fstream>

#include "base/failures.hpp"
#include "base/log.hpp"
#include "eal/command_line.hpp"
#include "rdmadev/registry.hpp"

namespace rpdk {
namespace {

/// Whether there are enough for a port's buffers.
bool hugepages_are_free() {
    constexpr std::uint64_t enough_kib = 64 << 10;
    constexpr std::string_view prefix = "hugepages-";
    std::uint64_t free_kib = 0;
    std::error_code none_configured;
    for (const auto& size : std::filesystem::directory_iterator{"/sys/kernel/mm/hugepages", none_configured}) {
        std::uint64_t pages = 0;
        std::ifstream{size.path() / "free_hugepages"} >> pages;
        free_kib += pages * std::stoull(size.path().filename().string().substr(prefix.size()));
    }
    return free_kib >= enough_kib;
}

std::string remedy_for(int code) {
    switch (code) {
        case EINVAL: return "the first lines of its log name the wrong argument; the program's own options go after --";
        case ENODEV:
        case ENOTSUP:
            return "its log names the device; the names of DPDK's ports start with net_, and of RDMA devices with "
                   "rdma_";
        case EACCES:
        case ENOMEM: return "reserve hugepages with dpdk-hugepages.py, or leave out the options that ask for them";
        default: return "its log says why; a second process needs --in-memory or its own --file-prefix";
    }
}

/// A memif port leaves a handler with the EAL's interrupt thread, which rte_eal_cleanup() wakes and then unmaps memory
/// under. That crashes now and then, so with such a port only the ports are closed, and exit does the rest.
void clean_up() {
    bool has_memif = false;
    std::uint16_t port = 0;
    RTE_ETH_FOREACH_DEV(port) {
        rte_eth_dev_info info{};
        has_memif |= rte_eth_dev_info_get(port, &info) == 0 && info.driver_name == std::string_view{"net_memif"};
    }
    if (!has_memif) { return void(rte_eal_cleanup()); }
    RTE_ETH_FOREACH_DEV(port) { rte_eth_dev_close(port); }
}

}  // namespace

/// An initialised EAL, which is cleaned up only by whoever started it.
class Eal::Runtime {
public:
    explicit Runtime(std::vector<std::string> arguments) : arguments_{std::move(arguments)} {}
    Runtime(const Runtime&) = delete;
    Runtime& operator=(const Runtime&) = delete;
    ~Runtime() {
        if (ours_) { clean_up(); }
    }

    static Result<std::shared_ptr<Runtime>> acquire(CommandLine line) {
        static std::weak_ptr<Runtime> running;
        static bool started_once = false;
        if (auto runtime = running.lock()) { return runtime; }
        if (started_once) {
            return fail(std::errc::operation_not_permitted, "DPDK's EAL starts only once in a process",
                        "keep the first Eal for as long as it is needed");
        }

        const bool on_ordinary_pages = line.choose_memory(hugepages_are_free());
        auto runtime = std::make_shared<Runtime>(std::move(line.eal));
        const Result<> started = runtime->initialise();
        started_once = runtime->ours_ || !started;
        RPDK_TRY(started);
        if (runtime->ours_ && on_ordinary_pages) { log_info("the EAL runs on ordinary pages, not hugepages"); }
        running = runtime;
        return runtime;
    }

private:
    Result<> initialise() {
        if (rte_lcore_count() != 0) { return {}; }  // The program has started it.
        std::vector<char*> argv;
        for (std::string& argument : arguments_) { argv.push_back(argument.data()); }
        const int argc = static_cast<int>(argv.size());
        argv.push_back(nullptr);

        const int parsed = rte_eal_init(argc, argv.data());
        if (parsed < 0) {
            const int code = rte_errno != 0 ? rte_errno : EBUSY;
            return system_failure(code, "DPDK's EAL did not start", remedy_for(code));
        }
        ours_ = true;
        if (parsed + 1 < argc) {
            return invalid(fmt::format("'{}' is not an EAL argument", argv[parsed + 1]),
                           "put the program's own arguments after --");
        }
        return {};
    }

    std::vector<std::string> arguments_;  ///< The EAL keeps pointers into them.
    bool ours_ = false;
};

Result<Eal> Eal::start(int argc, const char* const* argv) { return start(std::vector<std::string>(argv, argv + argc)); }

Result<Eal> Eal::start(std::span<const std::string> command_line) {
    const CommandLine line = RPDK_TRY(CommandLine::split(command_line));
    Eal eal;
    eal.program_arguments_ = line.program;
    eal.runtime_ = RPDK_TRY(Runtime::acquire(line));
    for (const std::string& specification : line.devices) {
        Device device = RPDK_TRY(eal.open(specification));
        if (eal.device(device.info().name)) {
            return fail(std::errc::file_exists, "two devices are named " + device.info().name, "rename one with name=");
        }
        eal.devices_.push_back(std::move(device));
    }
    return eal;
}

Result<Device> Eal::device(std::string_view name) const {
    if (devices_.empty()) {
        return fail(std::errc::no_such_device, "the EAL arguments name no RDMA device",
                    "add one, such as --vdev rdma_roce0,port=PORT,ip=192.0.2.1/24");
    }
    std::vector<std::string_view> names;
    for (const Device& device : devices_) {
        if (name.empty() || device.info().name == name) { return device; }
        names.emplace_back(device.info().name);
    }
    return fail(std::errc::no_such_device, fmt::format("there is no device '{}'", name),
                "the devices are " + comma_separated(names));
}

Result<Device> Eal::open(std::string_view specification) const {
    return open_device(specification, lcore_count(), runtime_);
}

unsigned Eal::lcore_count() const noexcept { return rte_lcore_count(); }

void Eal::run_on_each_lcore(const std::function<void(unsigned index)>& job) const {
    std::vector<std::function<void()>> jobs(RTE_MAX_LCORE);
    unsigned index = 0;
    unsigned lcore = 0;
    RTE_LCORE_FOREACH_WORKER(lcore) {
        jobs[lcore] = [&job, own = ++index] { job(own); };
        const auto run = [](void* bound) { return (*static_cast<std::function<void()>*>(bound))(), 0; };
        rte_eal_wait_lcore(lcore);
        rte_eal_remote_launch(run, &jobs[lcore], lcore);
    }
    job(0);
    rte_eal_mp_wait_lcore();
}

}  // namespace rpdk
