#include "common/key_table.hpp"

#include <algorithm>

#include "base/random.hpp"
#include "base/resident.hpp"

namespace rpdk {

using driver::RegionSetup;

/// Keeps a changeable entry still. It is held for one packet's copy at most.
class KeyTable::Hold {
public:
    explicit Hold(Entry& entry) noexcept : flag_{entry.is_fixed() ? nullptr : &entry.in_use} {
        while (flag_ != nullptr && flag_->test_and_set(std::memory_order_acquire)) { __builtin_ia32_pause(); }
    }
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold() {
        if (flag_ != nullptr) { flag_->clear(std::memory_order_release); }
    }

private:
    std::atomic_flag* flag_;
};

void KeyTable::Revoke::operator()(Entry* entry) const noexcept {
    table->entries_.release(entry->allocated_key);
    table->dispose(std::unique_ptr<Entry>{entry});
}

/// Of an entry that is no longer in the table.
void KeyTable::dispose(std::unique_ptr<Entry> entry) const noexcept {
    quiescence_.wait();
    if (entry->lent) { recall_loans(); }
}

Result<KeyTable::Key> KeyTable::add(std::unique_ptr<Entry> entry) {
    // Programs take a key of zero to mean none, whatever low byte they give it.
    const auto draw = [] { return std::max(secure_random(), 0x100U); };
    entry->key = entry->allocated_key = RPDK_TRY(entries_.reserve(draw));
    entries_.publish(entry->key, entry.get());
    Key key;
    key.entry_ = {entry.release(), Revoke{this}};
    return key;
}

Result<KeyTable::Key> KeyTable::add_region(std::uint64_t domain, const RegionSetup& setup) {
    auto entry = std::make_unique<Entry>();
    RPDK_TRY(describe(*entry, domain, setup));
    return add(std::move(entry));
}

Result<> KeyTable::replace_region(Key& key, std::uint64_t domain, const RegionSetup& setup) {
    auto entry = std::make_unique<Entry>();
    RPDK_TRY(describe(*entry, domain, setup));
    entry->key = entry->allocated_key = key.value();
    entry->edition = key.entry_->edition + 1;
    std::unique_ptr<Entry> old{key.entry_.release()};
    key.entry_ = {entry.release(), Revoke{this}};
    entries_.publish(old->key, key.entry_.get());
    dispose(std::move(old));
    return {};
}

Result<> KeyTable::describe(Entry& entry, std::uint64_t domain, const RegionSetup& setup) {
    entry.grant = {setup.address, setup.length, domain, setup.access | access_local_read};
    const bool writable = (setup.access & IBV_ACCESS_LOCAL_WRITE) != 0;
    switch (setup.kind) {
        case RegionSetup::Kind::contiguous:
            RPDK_TRY(make_resident({setup.memory, setup.length}, writable));
            entry.displacement = reinterpret_cast<std::uintptr_t>(setup.memory) - setup.address;
            break;
        case RegionSetup::Kind::page_list:
            for (const std::byte* page : setup.pages) { RPDK_TRY(make_resident({page, setup.page_size}, writable)); }
            entry.kind = Kind::page_list;
            entry.pages.assign(setup.pages.begin(), setup.pages.end());
            entry.page_size = setup.page_size;
            break;
        case RegionSetup::Kind::dma: break;
        case RegionSetup::Kind::fast:
            entry.kind = Kind::fast;
            entry.valid = false;
            entry.pages.resize(setup.max_pages);
            break;
    }
    return {};
}

Result<KeyTable::Key> KeyTable::add_window(std::uint64_t domain, ibv_mw_type type) {
    auto entry = std::make_unique<Entry>();
    entry->grant.domain = domain;
    entry->kind = type == IBV_MW_TYPE_1 ? Kind::window_type1 : Kind::window_type2;
    entry->valid = false;
    return add(std::move(entry));
}

bool KeyTable::access_indirectly(const Accessor& who, std::uint32_t key, Range range,
                                 const Visitor& visit) const noexcept {
    Entry* const entry = entries_.find(key);
    if (entry == nullptr) { return false; }
    const Hold hold{*entry};
    if (!entry->valid || entry->key != key ||
        !entry->grant.permits(who.domain, range.address, range.length, range.rights) ||
        (entry->kind == Kind::window_type2 && entry->bound_qp != who.qp)) {
        return false;
    }

    const Entry* region = entry;
    if (entry->is_window()) {
        // Found again for each access, so that deregistering or re-registering a region ends its windows too.
        range.address += entry->displacement;
        region = bindable_region(who, entry->region_key, range.address, range.length);
        if (region == nullptr || region->edition != entry->edition) { return false; }
    }
    visit_memory(*region, range, visit);
    return true;
}

void KeyTable::visit_memory(const Entry& region, Range range, const Visitor& visit) noexcept {
    if (region.kind == Kind::contiguous) {
        return visit({reinterpret_cast<std::byte*>(range.address + region.displacement), range.length});
    }
    std::size_t page = range.address / region.page_size - region.grant.address / region.page_size;
    std::uint32_t offset = range.address % region.page_size;
    for (std::uint32_t left = range.length; left != 0; offset = 0) {
        const std::uint32_t piece = std::min(left, region.page_size - offset);
        visit({region.pages[page++] + offset, piece});
        left -= piece;
    }
}

const KeyTable::Entry* KeyTable::bindable_region(const Accessor& who, std::uint32_t key, std::uint64_t address,
                                                 std::uint64_t length) const noexcept {
    const Entry* const region = entries_.find(key);
    const bool bindable = region != nullptr && region->is_fixed() && region->key == key &&
                          region->grant.permits(who.domain, address, length, IBV_ACCESS_MW_BIND);
    return bindable ? region : nullptr;
}

std::optional<KeyTable::Loan> KeyTable::lend(const Accessor& who, std::uint32_t key) const noexcept {
    Entry* const entry = entries_.find(key);
    if (entry == nullptr || entry->kind != Kind::contiguous || entry->key != key || entry->grant.domain != who.domain) {
        return std::nullopt;
    }
    entry->lent = true;
    return Loan{entry->grant, reinterpret_cast<std::byte*>(entry->grant.address + entry->displacement)};
}

ibv_wc_status KeyTable::execute(const Accessor& who, const SendWqe& wqe) const noexcept {
    // The specification's "memory management operation error" is IBV_WC_MW_BIND_ERR in verbs.
    const auto status = [](bool done) { return done ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR; };
    if (wqe.opcode == IBV_WR_LOCAL_INV) { return status(invalidate(who, wqe.key, false)); }

    Entry* const entry = entries_.find(wqe.key);
    if (entry == nullptr || (entry->allocated_key ^ wqe.key) > 0xff) { return status(false); }
    const Hold hold{*entry};
    if (entry->grant.domain != who.domain) { return status(false); }
    return status(wqe.opcode == IBV_WR_BIND_MW ? bind(who, *entry, wqe) : fast_register(*entry, wqe));
}

/// IBTA volume 1, 10.6.7.2.
bool KeyTable::bind(const Accessor& who, Entry& window, const SendWqe& wqe) const noexcept {
    const KeyOperands& operands = wqe.grant;
    const bool zero_based = (operands.access & IBV_ACCESS_ZERO_BASED) != 0;
    if (!window.is_window() ||
        (window.kind == Kind::window_type1 ? zero_based : window.valid || operands.length == 0)) {
        return false;
    }
    if (operands.length != 0) {
        const Entry* const region = bindable_region(who, operands.region_key, wqe.address, operands.length);
        if (region == nullptr || !backs_remote_writes(region->grant.access, operands.access)) { return false; }
        window.edition = region->edition;
    }
    window.key = wqe.key;
    window.valid = operands.length != 0;
    window.grant = {zero_based ? 0 : wqe.address, operands.length, who.domain, operands.access & access_remote};
    window.displacement = zero_based ? wqe.address : 0;
    window.region_key = operands.region_key;
    window.bound_qp = who.qp;
    return true;
}

bool KeyTable::fast_register(Entry& region, const SendWqe& wqe) noexcept {
    const KeyOperands& operands = wqe.grant;
    if (region.kind != Kind::fast || region.valid) { return false; }
    const std::uint64_t pages = pages_spanned(wqe.address, operands.length, operands.page_size);
    if (pages > region.pages.size()) { return false; }
    std::copy_n(operands.pages, pages, region.pages.begin());
    region.key = wqe.key;
    region.valid = true;
    region.grant = {wqe.address, operands.length, region.grant.domain, operands.access | access_local_read};
    region.page_size = operands.page_size;
    return true;
}

bool KeyTable::invalidate(const Accessor& who, std::uint32_t key, bool by_peer) const noexcept {
    Entry* const entry = entries_.find(key);
    if (entry == nullptr || (entry->kind != Kind::fast && entry->kind != Kind::window_type2)) { return false; }
    const Hold hold{*entry};
    if (entry->key != key || entry->grant.domain != who.domain) { return false; }
    // A peer may end only what was opened to it.
    if (by_peer && entry->valid &&
        (entry->is_window() ? entry->bound_qp != who.qp : (entry->grant.access & access_remote) == 0)) {
        return false;
    }
    entry->valid = false;
    return true;
}

}  // namespace rpdk
