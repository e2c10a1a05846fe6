// The library's devices, and the life of an id.

#include <atomic>

#include "verbs/cm/id.hpp"

namespace rpdk::verbs::cm {
namespace {

std::atomic<Library*> latest{nullptr};

Result<> open_adapters(std::list<Adapter>& adapters) {
    const std::unique_ptr<ibv_device*, decltype(&ibv_free_device_list)> devices{
        RPDK_TRY(verb_object(ibv_get_device_list(nullptr), "ibv_get_device_list")), ibv_free_device_list};
    for (ibv_device** device = devices.get(); *device != nullptr; ++device) {
        ibv_context* const context = ibv_open_device(*device);
        if (context == nullptr) { continue; }  // It has said why, and the others may serve.
        adapters.push_back({{context, ibv_close_device}, shim_of(context).engine});
        adapters.back().pd = RPDK_TRY(verb_object(ibv_alloc_pd(context), "ibv_alloc_pd"));
    }
    if (adapters.empty()) { return fail(std::errc::no_such_device, "no device could be opened"); }
    return {};
}

/// On Linux the kernel tells the peers of a process that ends. This runs after the program's own exit handlers.
[[gnu::destructor]] void say_farewell() {
    Library* const library = Library::current();
    if (library == nullptr) { return; }
    const Uncancellable uncancellable;
    // The program may be exiting from a signal handler that interrupted one of our calls.
    std::unique_lock lock{library->mutex, std::defer_lock};
    for (int tries = 0; !lock.try_lock(); ++tries) {
        if (tries == 100) { return; }
        std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
    for (Adapter& adapter : library->adapters) {
        adapter.engine.settle([&] {
            for (const auto& [key, id] : library->ids) {
                if (id->adapter != &adapter || !id->connection) { continue; }
                id->silent = true;
                static_cast<void>(id->stage == Id::Stage::requested ? id->connection.reject()
                                                                    : id->connection.disconnect());
            }
        });
    }
}

bool is_inherited(const rdma_cm_id* id) {
    for (const Library* library = latest.load(); library != nullptr; library = library->inherited) {
        if (library != Library::current() && library->ids.contains(id)) { return true; }
    }
    return false;
}

void retire(Id& id) {
    id.stage = Id::Stage::destroyed;
    id.unbind();
    if (id.adapter != nullptr) {
        const Engine::Control control{id.adapter->engine};
        id.connection.reset();
    }
    id.drop_events([](const Notice&) { return true; });
    if (id.event != nullptr) { rdma_ack_cm_event(std::exchange(id.event, nullptr)); }
    id.library.ids.erase(&id);
}

}  // namespace

Library* Library::current() noexcept {
    Library* const library = latest.load();
    return library != nullptr && !library->adapters.front().engine.inherited() ? library : nullptr;
}

/// It takes no lock, which a fork could leave held: of two threads that race, one closes its devices again.
Result<Library*> Library::open() {
    Library* before = latest.load();
    if (Library* const library = current()) { return library; }
    const Uncancellable uncancellable;
    auto library = std::make_unique<Library>();
    RPDK_TRY(open_adapters(library->adapters));
    library->inherited = before;
    if (!latest.compare_exchange_strong(before, library.get())) { return before; }
    return library.release();
}

Result<Id*> Id::create(Library& library, rdma_event_channel* channel, void* context, rdma_port_space port_space,
                       ibv_qp_type type) {
    const auto id = std::make_shared<Id>(library);
    id->context = context;
    id->ps = port_space;
    id->qp_type = type;
    RPDK_TRY(id->move_to(channel));
    library.ids.emplace(id.get(), id);
    return id.get();
}

Result<> Id::require(Stage needed) const {
    static constexpr auto names =
        std::to_array<std::string_view>({"new", "bound", "listening", "resolved to an address", "resolved to a route",
                                         "connecting or connected", "a request", "an accepted request", "destroyed"});
    if (stage == needed) { return {}; }
    return invalid(fmt::format("the id is {}, and must be {}", names[static_cast<unsigned>(stage)],
                               names[static_cast<unsigned>(needed)]));
}

Result<> Id::require_device() const {
    if (adapter != nullptr) { return {}; }
    return invalid("the id has no device", "first resolve an address, or bind to one that is not a wildcard");
}

int call_on(std::string_view call, rdma_cm_id* id, const std::function<Result<Outcome>(Id&)>& body) {
    std::shared_ptr<Id> found;
    std::shared_ptr<Channel> awaited;
    const Result<> result = catching([&]() -> Result<> {
        const auto unknown = [] {
            return invalid("the id has been destroyed, or is that of the process that this one was forked from");
        };
        Library* const library = Library::current();
        if (library == nullptr) { return unknown(); }
        const Uncancellable uncancellable;
        const std::lock_guard lock{library->mutex};
        if (!library->ids.contains(id)) { return unknown(); }
        found = library->ids.at(id);
        if (RPDK_TRY(body(*found)) == Outcome::event_follows && found->synchronous) {
            awaited = static_cast<Channel*>(found->channel)->shared_from_this();
        }
        return {};
    });
    if (!result) { return report(call, result.error()), -1; }
    return awaited != nullptr ? await_event(*found, *awaited) : 0;
}

extern "C" {

ibv_context** rdma_get_devices(int* num_devices) {
    int count = 0;
    ibv_context** const list = pointer_from(__func__, [&]() -> Result<ibv_context**> {
        const Library* const library = RPDK_TRY(Library::open());
        auto* const contexts = new ibv_context* [library->adapters.size() + 1] {};
        for (const Adapter& adapter : library->adapters) { contexts[count++] = adapter.context.get(); }
        return contexts;
    });
    if (num_devices != nullptr) { *num_devices = count; }
    return list;
}

void rdma_free_devices(ibv_context** list) { delete[] list; }

int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context, rdma_port_space ps) {
    return sign_of(__func__, [&]() -> Result<> {
        const bool datagram = ps == RDMA_PS_UDP || ps == RDMA_PS_IPOIB;
        if (id == nullptr || (!datagram && ps != RDMA_PS_TCP && ps != RDMA_PS_IB)) {
            return invalid("it needs a place for the id, and one of the RDMA_PS_* port spaces");
        }
        Library& library = *RPDK_TRY(Library::open());
        const std::lock_guard lock{library.mutex};
        *id = RPDK_TRY(Id::create(library, channel, context, ps, datagram ? IBV_QPT_UD : IBV_QPT_RC));
        return {};
    });
}

int rdma_destroy_id(rdma_cm_id* id) {
    if (id != nullptr && is_inherited(id)) { return 0; }
    std::shared_ptr<Id> retired;
    const int sign = call_on(__func__, id, [&](Id& self) {
        retired = self.shared_from_this();
        retire(self);
        return Outcome::finished;
    });
    if (retired != nullptr) { retired->await_acknowledgements(); }
    return sign;
}

int rdma_set_option(rdma_cm_id* id, int level, int optname, void* optval, std::size_t optlen) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        if (level == RDMA_OPTION_IB && optname == RDMA_OPTION_IB_PATH) {
            return unsupported("way to set a path by hand");
        }
        if (level != RDMA_OPTION_ID || optname < RDMA_OPTION_ID_TOS || optname > RDMA_OPTION_ID_ACK_TIMEOUT) {
            return fail(std::errc::function_not_supported, fmt::format("level {} has no option {}", level, optname));
        }
        // A port is free as soon as its id is gone, and a wildcard serves both IP versions: so the flags do nothing.
        const bool flag = optname == RDMA_OPTION_ID_REUSEADDR || optname == RDMA_OPTION_ID_AFONLY;
        const std::size_t size = flag ? sizeof(int) : 1;
        if (optval == nullptr || optlen != size) {
            return invalid(fmt::format("the option takes a value of {} bytes", size));
        }
        const std::uint8_t value = *static_cast<const std::uint8_t*>(optval);
        if (optname == RDMA_OPTION_ID_TOS) { self.traffic_class = value; }
        if (optname == RDMA_OPTION_ID_ACK_TIMEOUT) {
            if (self.is_datagram()) { return invalid("datagrams have no ACK timeout"); }
            self.ack_timeout = std::min<std::uint8_t>(value, 31);
        }
        return Outcome::finished;
    });
}

}  // extern "C"

}  // namespace rpdk::verbs::cm
