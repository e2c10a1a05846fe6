#include "verbs/adapters.hpp"

#include <algorithm>
#include <deque>

#include "rdmadev/registry.hpp"
#include "verbs/start_up.hpp"

namespace rpdk::verbs {
namespace {

/// Never destroyed: threads, and the program's own exit handlers, may use verbs to the last.
struct Process {
    const Process* parent = nullptr;
    bool has_eal = false;
    std::once_flag opening;
    Result<> opened;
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
        std::atexit([] {
            for (Adapter& adapter : process()->adapters) { adapter.engine.settle(); }
        });
        return new Process;
    }();
    return current;
}

Result<> open_all(Process& self) {
    const StartUp start_up = RPDK_TRY(StartUp::from_environment(self.has_eal));
    self.has_eal |= start_up.eal != nullptr;
    for (const std::string& specification : start_up.devices) {
        Device device = RPDK_TRY(open_device(specification, 1, start_up.eal));
        const std::string& name = device.info().name;
        RPDK_TRY(check_limit("the length of a device's name", name.size(), IBV_SYSFS_NAME_MAX - 1));
        if (std::ranges::any_of(self.adapters, [&](const Adapter& other) { return other.name == name; })) {
            return fail(std::errc::file_exists, "two devices are named " + name, "rename one with name=");
        }
        self.adapters.emplace_back(std::move(device), self.adapters.size(), needs_eal(specification), start_up.cpus);
    }
    return {};
}

Result<std::deque<Adapter>*> adapters() {
    Process& self = *process();
    const Uncancellable uncancellable;
    std::call_once(self.opening, [&] { self.opened = open_all(self); });
    RPDK_TRY(self.opened);
    return &self.adapters;
}

}  // namespace

Adapter::Adapter(Device opened, unsigned index, bool on_eal, const std::optional<cpu_set_t>& cpus)
    : Listing{}, engine{std::move(opened), on_eal, cpus, *this} {
    const DeviceInfo& info = engine.device.info();
    transport_type = info.transport;
    node_type = info.transport == IBV_TRANSPORT_IWARP ? IBV_NODE_RNIC : IBV_NODE_CA;
    info.name.copy(name, sizeof name - 1);
    fmt::format_to(dev_name, "uverbs{}", index);
    fmt::format_to(dev_path, "/sys/class/infiniband_verbs/uverbs{}", index);
    fmt::format_to(ibdev_path, "/sys/class/infiniband/{}", info.name);
}

Result<Adapter*> Adapter::own(const ibv_device& listed) {
    for (Adapter& adapter : *RPDK_TRY(adapters())) {
        if (std::string_view{adapter.name} == listed.name) { return &adapter; }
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
        std::deque<Adapter>& all = *RPDK_TRY(adapters());
        auto** const list = new ibv_device* [all.size() + 1] {};
        std::ranges::transform(all, list, [](Adapter& adapter) { return &adapter; });
        if (num_devices != nullptr) { *num_devices = static_cast<int>(all.size()); }
        return list;
    });
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

__be64 ibv_get_device_guid(ibv_device* device) {
    const Adapter* const adapter = pointer_from(__func__, [&] { return Adapter::own(*device); });
    return adapter != nullptr ? adapter->engine.device.info().attributes.node_guid : 0;
}

/// The kernel's number for it, and there is none.
int ibv_get_device_index(ibv_device* /*device*/) { return -1; }

/// For the path redirector.
int rpdk_numa_node(ibv_context* context) { return shim_of(context).engine.device.info().numa_node; }

}  // extern "C"
}  // namespace rpdk::verbs
