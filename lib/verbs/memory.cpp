// Protection domains, regions, windows and address handles.

#include "base/bytes.hpp"
#include "verbs/local_paths.hpp"
#include "verbs/objects.hpp"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace rpdk::verbs {
namespace {

MutableBytes memory_at(void* address, std::size_t length) { return {static_cast<std::byte*>(address), length}; }

void show_keys(Mr& mr) {
    mr.lkey = mr.native.local_key();
    mr.rkey = mr.native.remote_key();
}

ibv_mw* alloc_mw(ibv_pd* pd, ibv_mw_type type) {
    return create<Mw>("ibv_alloc_mw", pd->context, {&shim_of(pd)}, [&](Mw& mw) -> Result<> {
        mw.native = RPDK_TRY(shim_of(pd).native.allocate_window(type));
        static_cast<ibv_mw&>(mw) = {pd->context, pd, mw.native.key(), 0, type};
        return {};
    });
}

}  // namespace

void add_memory_calls(verbs_context& calls) {
    calls.context.ops.alloc_mw = alloc_mw;
    calls.context.ops.dealloc_mw = [](ibv_mw* mw) { return shim_of(mw).destroy("ibv_dealloc_mw"); };
}

extern "C" {

ibv_pd* ibv_alloc_pd(ibv_context* context) {
    return create<Pd>(__func__, context, {}, [&](Pd& pd) -> Result<> {
        pd.native = RPDK_TRY(pd.engine.device.create_pd());
        pd.context = context;
        return {};
    });
}

int ibv_dealloc_pd(ibv_pd* pd) { return shim_of(pd).destroy(__func__); }

/// The engine is not held while the memory is made resident, which may take long.
ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova, unsigned access) {
    Pd& domain = shim_of(pd);
    return pointer_from("ibv_reg_mr", [&]() -> Result<ibv_mr*> {
        RPDK_TRY(domain.engine.check_own());
        const Uncancellable uncancellable;
        auto mr = std::make_unique<Mr>(domain.home);
        mr->native = RPDK_TRY(domain.native.register_memory(memory_at(addr, length), access, iova));
        static_cast<ibv_mr&>(*mr) = {pd->context, pd, addr, length, 0, 0, 0};
        show_keys(*mr);
        const Engine::Turn turn{domain.engine};
        return Object::publish(std::move(mr), {&domain});
    });
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova, int access) {
    return ibv_reg_mr_iova2(pd, addr, length, iova, access);
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, std::size_t length, int access) {
    return ibv_reg_mr_iova2(pd, addr, length, reinterpret_cast<std::uintptr_t>(addr), access);
}

/// After any failure the region is as it was, which is what IBV_REREG_MR_ERR_INPUT says.
int ibv_rereg_mr(ibv_mr* mr, int flags, ibv_pd* pd, void* addr, std::size_t length, int access) {
    Mr& region = shim_of(mr);
    const int status = control(__func__, region, [&]() -> Result<> {
        RPDK_TRY(check_range("flags", flags, 1, IBV_REREG_MR_FLAGS_SUPPORTED));
        const bool moves = (flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0;
        ibv_pd* const domain = (flags & IBV_REREG_MR_CHANGE_PD) != 0 ? pd : mr->pd;
        if (domain == nullptr || domain->context != mr->context) { return invalid("the PD is not of this context"); }
        if (moves && (addr == nullptr || length == 0)) { return invalid("the new memory is empty"); }

        RegionChange change{.domain = &shim_of(domain).native};
        if (moves) { change.memory = memory_at(addr, length); }
        if ((flags & IBV_REREG_MR_CHANGE_ACCESS) != 0) { change.access = access; }
        RPDK_TRY(region.native.reregister(change));
        region.use({&shim_of(domain)});
        mr->pd = domain;
        if (moves) { std::tie(mr->addr, mr->length) = {addr, length}; }
        show_keys(region);
        return {};
    });
    return status == 0 ? 0 : IBV_REREG_MR_ERR_INPUT;
}

int ibv_dereg_mr(ibv_mr* mr) { return shim_of(mr).destroy(__func__); }

ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
    return create<Ah>(__func__, pd->context, {&shim_of(pd)}, [&](Ah& ah) -> Result<> {
        ah.native = RPDK_TRY(shim_of(pd).native.create_address_handle(native_path(ah.engine.device, *attr)));
        static_cast<ibv_ah&>(ah) = {pd->context, pd, ah.native.to(0, 0).handle};
        return {};
    });
}

int ibv_init_ah_from_wc(ibv_context* context, std::uint8_t port_num, ibv_wc* wc, ibv_grh* grh, ibv_ah_attr* ah_attr) {
    return sign_of(__func__, [&]() -> Result<> {
        const bool has_header = (wc->wc_flags & IBV_WC_GRH) != 0;
        if (has_header && grh == nullptr) { return invalid("the datagram came with a GRH, but none is given"); }
        const ibv_grh header = has_header ? load<ibv_grh>(reinterpret_cast<const std::byte*>(grh)) : ibv_grh{};
        *ah_attr =
            RPDK_TRY(shim_of(context).engine.device.reply_path(port_num, *wc, bytes_of(header).first<grh_bytes>()));
        if (is_ethernet(shim_of(context).engine.device)) { ah_attr->sl = 0; }  // That of the completion is no priority.
        return {};
    });
}

ibv_ah* ibv_create_ah_from_wc(ibv_pd* pd, ibv_wc* wc, ibv_grh* grh, std::uint8_t port_num) {
    ibv_ah_attr path{};
    return ibv_init_ah_from_wc(pd->context, port_num, wc, grh, &path) == 0 ? ibv_create_ah(pd, &path) : nullptr;
}

int ibv_destroy_ah(ibv_ah* ah) { return shim_of(ah).destroy(__func__); }

// Memory is reached by its virtual address and is not pinned, so fork() cannot pull it from under a region.
int ibv_fork_init() { return 0; }
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }
int ibv_dontfork_range(void* /*base*/, std::size_t /*size*/) { return 0; }
int ibv_dofork_range(void* /*base*/, std::size_t /*size*/) { return 0; }

}  // extern "C"
}  // namespace rpdk::verbs
