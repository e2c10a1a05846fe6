#include "verbs/adapters.hpp"

#include <algorithm>
#include <deque>

#include "rdmadev/registry.hpp"
#include "verbs/start_up.hpp"

namespace rpdk::verbs {
namespace {

/// A step of starting up. One that fails is not tried again, since an EAL cannot be.
class Once {
public:
    Result<> run(const std::function<Result<>()>& step) {
        const Uncancellable uncancellable;
        std::call_once(flag_, [&] { outcome_ = step(); });
        return outcome_;
    }

private:
    std::once_flag flag_;
    Result<> outcome_;
};

/// Never destroyed: threads, and the program's own exit handlers, may use verbs to the last.
struct Process {
    const Process* parent = nullptr;
    bool has_eal = false;
    Once listing;
    StartUp start_up;
    std::deque<Listing> listings;
    Once opening;
    std::deque<Adapter> adapters;
};

Process*& process() {
    static Process* current = [] {
        pthread_atfork(nullptr, nullptr, [] {
            for (Adapter& adapter : process()->adapters) { adapter.engine.disown(); }
            const Process* const parent = std::exchange(process(), new Process);
            process()->parent = parent;
            process()->has_eal = parent->has_eal;
        });
        return new Process;
    }();
    return current;
}

/// After the program's own exit handlers, which may still send.
[[gnu::destructor]] void settle_all() {
    for (Adapter& adapter : process()->adapters) { adapter.engine.settle(); }
}

Result<> list_all(Process& self) {
    self.start_up = RPDK_TRY(StartUp::from_environment());
    for (const std::string& specification : self.start_up.devices()) {
        const DeviceArguments arguments = RPDK_TRY(DeviceArguments::parse(specification));
        const std::string name = RPDK_TRY(arguments.name());
        RPDK_TRY(check_limit("the length of a device's name", name.size(), IBV_SYSFS_NAME_MAX - 1));
        if (std::ranges::any_of(self.listings, [&](const Listing& other) { return other.name == name; })) {
            return fail(std::errc::file_exists, "two devices are named " + name, "rename one with name=");
        }
        const std::size_t index = self.listings.size();
        Listing& listing = self.listings.emplace_back();
        listing.node_type = IBV_NODE_CA;
        listing.transport_type = IBV_TRANSPORT_IB;
        name.copy(listing.name, name.size());
        fmt::format_to(listing.dev_name, "uverbs{}", index);
        fmt::format_to(listing.dev_path, "/sys/class/infiniband_verbs/uverbs{}", index);
        fmt::format_to(listing.ibdev_path, "/sys/class/infiniband/{}", name);
    }
    return {};
}

Result<> open_all(Process& self) {
    std::shared_ptr<const void> eal;
    if (std::ranges::any_of(self.start_up.devices(), needs_eal)) {
        if (std::exchange(self.has_eal, true)) {
            return fail(std::errc::no_such_device, "the DPDK port belongs to the process that this one was forked from",
                        "fork before opening the device, or use shm");
        }
        eal = RPDK_TRY(self.start_up.start_eal());
    }
    for (const std::string& specification : self.start_up.devices()) {
        Device device = RPDK_TRY(open_device(specification, 1, eal));
        const auto lcore = needs_eal(specification) ? std::optional{self.start_up.lcore()} : std::nullopt;
        self.adapters.emplace_back(std::move(device), lcore, self.start_up.cpus());
    }
    return {};
}

Result<Process*> listed_process() {
    Process& self = *process();
    RPDK_TRY(self.listing.run([&] { return list_all(self); }));
    return &self;
}

}  // namespace

Result<Adapter*> Adapter::of(const ibv_device& listed) {
    Process& self = *RPDK_TRY(listed_process());
    RPDK_TRY(self.opening.run([&] { return open_all(self); }));
    for (Adapter& adapter : self.adapters) {
        if (adapter.engine.device.info().name == listed.name) { return &adapter; }
    }
    return fail(std::errc::no_such_device, fmt::format("there is no device '{}'", listed.name));
}

void Adapter::on_event(const Event& event) {
    for (Context* const context : contexts) {
        context->events.put({{.port_num = static_cast<int>(event.number)}, event.type});
    }
}

extern "C" {

ibv_device** ibv_get_device_list(int* num_devices) {
    if (num_devices != nullptr) { *num_devices = 0; }
    return pointer_from(__func__, [&]() -> Result<ibv_device**> {
        std::deque<Listing>& all = RPDK_TRY(listed_process())->listings;
        auto** const list = new ibv_device* [all.size() + 1] {};
        std::ranges::transform(all, list, [](Listing& listing) { return &listing; });
        if (num_devices != nullptr) { *num_devices = static_cast<int>(all.size()); }
        return list;
    });
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

__be64 ibv_get_device_guid(ibv_device* device) {
    const Adapter* const adapter = pointer_from(__func__, [&] { return Adapter::of(*device); });
    return adapter != nullptr ? adapter->engine.device.info().attributes.node_guid : 0;
}

/// The kernel's number for it, and there is none.
int ibv_get_device_index(ibv_device* /*device*/) { return -1; }

/// For the path redirector.
int rpdk_numa_node(ibv_context* context) { return shim_of(context).engine.device.info().numa_node; }

}  // extern "C"
}  // namespace rpdk::verbs
