// Opening a device, and what can be asked of it.

#include <algorithm>

#include "verbs/adapters.hpp"
#include "verbs/local_paths.hpp"

#undef ibv_query_port

namespace rpdk::verbs {
namespace {

const Device& device_of(ibv_context* context) { return shim_of(context).engine.device; }

/// The program's structure may be shorter than ours, or longer.
template <class Answer>
void copy_out(const Answer& answer, void* to, std::size_t size) {
    std::memset(to, 0, size);
    std::memcpy(to, &answer, std::min(size, sizeof answer));
}

int query_device_ex(ibv_context* context, const ibv_query_device_ex_input* /*input*/, ibv_device_attr_ex* to,
                    std::size_t size) {
    ibv_device_attr_ex attributes{};
    ibv_query_device(context, &attributes.orig_attr);
    attributes.device_cap_flags_ex = attributes.orig_attr.device_cap_flags;
    attributes.phys_port_cnt_ex = attributes.orig_attr.phys_port_cnt;
    copy_out(attributes, to, size);
    return 0;
}

Result<ibv_port_attr> port_of(ibv_context* context, std::uint32_t port) {
    RPDK_TRY(check_range("the port number", port, 1, device_of(context).info().attributes.phys_port_cnt));
    RPDK_TRY(shim_of(context).engine.check_own());
    const Uncancellable uncancellable;
    ibv_port_attr attributes = RPDK_TRY(device_of(context).query_port(port));
    if (attributes.lid == 0) { attributes.lid = lid_from_address(device_of(context), port); }
    // An adapter's table has free entries, and some programs read up to the first.
    ++attributes.gid_tbl_len;
    return attributes;
}

int query_port(ibv_context* context, std::uint8_t port, ibv_port_attr* to, std::size_t size) {
    return status_of("ibv_query_port", [&] {
        return port_of(context, port).map([&](const ibv_port_attr& answer) { copy_out(answer, to, size); });
    });
}

/// Nothing for the free entry.
Result<std::optional<ibv_gid_entry>> gid_at(ibv_context* context, std::uint32_t port, std::uint32_t index) {
    const auto last = static_cast<std::uint32_t>(RPDK_TRY(port_of(context, port)).gid_tbl_len - 1);
    RPDK_TRY(check_limit("the GID index", index, last));
    if (index == last) { return std::nullopt; }
    return RPDK_TRY(device_of(context).query_gid(port, index));
}

Result<ibv_context*> open_context(ibv_device& listed) {
    Adapter& adapter = *RPDK_TRY(Adapter::of(listed));
    auto made = std::make_unique<Context>(adapter.engine);
    if (made->events.descriptor() < 0) { return system_failure(errno, "cannot make the descriptor for events"); }
    made->sz = sizeof(verbs_context);
    made->query_port = query_port;
    made->query_device_ex = query_device_ex;
    for (const auto add : {add_memory_calls, add_cq_calls, add_qp_calls, add_posting_calls}) { add(*made); }

    ibv_context& context = made->context;
    context.device = &listed;
    context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    context.num_comp_vectors = 1;
    // There is no command channel, but programs duplicate its descriptor before they try to share it.
    context.async_fd = context.cmd_fd = made->events.descriptor();

    const Engine::Control control{adapter.engine};
    RPDK_TRY(adapter.engine.start());
    adapter.contexts.push_back(made.get());
    return &made.release()->context;
}

}  // namespace

extern "C" {

ibv_context* ibv_open_device(ibv_device* device) {
    return pointer_from(__func__, [&] { return open_context(*device); });
}

/// As the kernel does, it takes with it all that the program has left. Native objects may go in any order.
int ibv_close_device(ibv_context* context) {
    if (shim_of(context).engine.inherited()) { return 0; }
    const std::unique_ptr<Context> closed{&shim_of(context)};
    Adapter& adapter = *Adapter::of(*context->device).value();
    const Engine::Control control{adapter.engine};
    std::erase(adapter.contexts, closed.get());
    std::vector<std::unique_ptr<Object>> left;
    while (!closed->objects.empty()) { left.emplace_back(&closed->objects.front())->retire(); }
    return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
    *device_attr = device_of(context).info().attributes;
    // UCX tests for exactly this level, which the higher one includes.
    device_attr->atomic_cap = std::min(device_attr->atomic_cap, IBV_ATOMIC_HCA);
    return 0;
}

int ibv_query_port(ibv_context* context, std::uint8_t port_num, _compat_ibv_port_attr* port_attr) {
    return query_port(context, port_num, reinterpret_cast<ibv_port_attr*>(port_attr), offsetof(ibv_port_attr, flags));
}

int ibv_query_gid(ibv_context* context, std::uint8_t port_num, int index, ibv_gid* gid) {
    return sign_of(__func__, [&] {
        return gid_at(context, port_num, index).map([&](const auto& entry) { *gid = entry ? entry->gid : ibv_gid{}; });
    });
}

/// A private call of libibverbs, which ibv_devinfo makes. Its types are 1 for RoCEv2, and 0 for any other.
int ibv_query_gid_type(ibv_context* context, std::uint8_t port, unsigned index, int* type) {
    return sign_of(__func__, [&] {
        return gid_at(context, port, index).map([&](const auto& entry) {
            *type = entry && entry->gid_type == IBV_GID_TYPE_ROCE_V2 ? 1 : 0;
        });
    });
}

int _ibv_query_gid_ex(ibv_context* context, std::uint32_t port_num, std::uint32_t gid_index, ibv_gid_entry* entry,
                      std::uint32_t flags, std::size_t entry_size) {
    if (flags != 0) { return with_errno(EINVAL); }
    const auto found = gid_at(context, port_num, gid_index);
    if (!found) { return report("ibv_query_gid_ex", found.error()); }
    if (!*found) { return with_errno(ENODATA); }
    copy_out(**found, entry, entry_size);
    return 0;
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, std::size_t max_entries, std::uint32_t flags,
                             std::size_t entry_size) {
    std::size_t count = 0;
    for (std::uint8_t port = 1; port <= device_of(context).info().attributes.phys_port_cnt; ++port) {
        for (std::uint32_t index = 0; const auto entry = device_of(context).query_gid(port, index); ++index) {
            if (count == max_entries || flags != 0) { return -with_errno(EINVAL); }
            copy_out(*entry, reinterpret_cast<std::byte*>(entries) + entry_size * count++, entry_size);
        }
    }
    return static_cast<ssize_t>(count);
}

int ibv_query_pkey(ibv_context* context, std::uint8_t port_num, int index, __be16* pkey) {
    return sign_of(__func__, [&] {
        return device_of(context).query_pkey(port_num, index).map([&](std::uint16_t value) { *pkey = htobe16(value); });
    });
}

int ibv_get_pkey_index(ibv_context* context, std::uint8_t port_num, __be16 pkey) {
    for (int index = 0; const auto value = device_of(context).query_pkey(port_num, index); ++index) {
        if (htobe16(*value) == pkey) { return index; }
    }
    return with_errno(ENOENT), -1;
}

}  // extern "C"
}  // namespace rpdk::verbs
