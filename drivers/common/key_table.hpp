#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/quiescence.hpp"
#include "common/id_table.hpp"
#include "rdmadev/driver.hpp"
#include "rdmadev/protection.hpp"
#include "rdmadev/work_queues.hpp"

namespace rpdk {

/// Who asks to use a key. Both numbers are serials, never used twice.
struct Accessor {
    std::uint64_t domain = 0;
    std::uint64_t qp = 0;
};

/// The memory keys of a device that the host runs. A region has one key, which is both local and remote.
///
/// Entries of ordinary regions never change, so workers read them freely. Windows and fast regions change on the data
/// path, perhaps on another worker, so each of those has a flag that is held while it is used.
class KeyTable {
    struct Entry;
    struct Revoke {
        KeyTable* table;
        void operator()(Entry* entry) const noexcept;
    };

public:
    static constexpr std::uint32_t capacity = 1 << 19;

    /// Destroying it waits until no worker can still use it.
    class Key {
    public:
        [[nodiscard]] std::uint32_t value() const noexcept { return entry_->allocated_key; }

    private:
        friend class KeyTable;
        std::unique_ptr<Entry, Revoke> entry_;
    };

    explicit KeyTable(const Quiescence& quiescence) : quiescence_{quiescence} {}

    Result<Key> add_region(std::uint64_t domain, const driver::RegionSetup& setup);
    /// The key keeps its value. When this returns, nothing can still use the region as it was.
    Result<> replace_region(Key& key, std::uint64_t domain, const driver::RegionSetup& setup);

    Result<Key> add_window(std::uint64_t domain, ibv_mw_type type);

    /// Set by a driver that calls lend(), before it does. Destroying a key that was lent calls it, and it returns when
    /// no peer can still use any loan.
    std::function<void()> recall_loans;

    // The rest is for workers, inside a Quiescence::Section.

    /// Visits each piece of a range that is not empty, in order. False, with no visit, if the key forbids it.
    template <class Visit>
    bool access(const Accessor& who, std::uint32_t key, std::uint64_t address, std::uint32_t length, unsigned rights,
                Visit visit) const noexcept {
        Entry* const entry = entries_.find(key);
        if (entry == nullptr || entry->kind != Kind::contiguous) [[unlikely]] {
            return access_indirectly(who, key, {address, length, rights}, std::ref(visit));
        }
        if (entry->key != key || !entry->grant.permits(who.domain, address, length, rights)) [[unlikely]] {
            return false;
        }
        visit(MutableBytes{reinterpret_cast<std::byte*>(address + entry->displacement), length});
        return true;
    }

    /// An ordinary region, for a peer that is to make the key check itself.
    struct Loan {
        Grant grant;
        std::byte* memory;
    };
    [[nodiscard]] std::optional<Loan> lend(const Accessor& who, std::uint32_t key) const noexcept;

    /// A bind, a fast registration or a local invalidation.
    ibv_wc_status execute(const Accessor& who, const SendWqe& wqe) const noexcept;

    /// For the program itself, or for a peer's send-with-invalidate.
    bool invalidate(const Accessor& who, std::uint32_t key, bool by_peer) const noexcept;

private:
    enum class Kind : std::uint8_t { contiguous, page_list, fast, window_type1, window_type2 };

    struct Entry {
        Grant grant;
        std::uint64_t displacement = 0;  ///< From a request's address to memory, or to its region's address.
        std::uint32_t key = 0;
        Kind kind = Kind::contiguous;
        bool valid = true;
        std::atomic_flag in_use;
        std::atomic<bool> lent{false};

        std::uint32_t allocated_key = 0;
        std::uint32_t edition = 0;  ///< Re-registrations so far; a window has its region's.
        std::uint32_t page_size = 0;
        std::vector<std::byte*> pages;

        std::uint32_t region_key = 0;  ///< Of a window,
        std::uint64_t bound_qp = 0;    ///< and the QP that one of type 2 serves.

        [[nodiscard]] bool is_fixed() const noexcept { return kind <= Kind::page_list; }
        [[nodiscard]] bool is_window() const noexcept { return kind >= Kind::window_type1; }
    };

    class Hold;

    struct Range {
        std::uint64_t address;
        std::uint32_t length;
        unsigned rights;
    };

    /// Made from a reference, which it holds without allocating.
    using Visitor = std::function<void(MutableBytes)>;

    static Result<> describe(Entry& entry, std::uint64_t domain, const driver::RegionSetup& setup);
    Result<Key> add(std::unique_ptr<Entry> entry);
    void dispose(std::unique_ptr<Entry> entry) const noexcept;
    bool access_indirectly(const Accessor& who, std::uint32_t key, Range range, const Visitor& visit) const noexcept;
    static void visit_memory(const Entry& region, Range range, const Visitor& visit) noexcept;
    [[nodiscard]] const Entry* bindable_region(const Accessor& who, std::uint32_t key, std::uint64_t address,
                                               std::uint64_t length) const noexcept;
    bool bind(const Accessor& who, Entry& window, const SendWqe& wqe) const noexcept;
    static bool fast_register(Entry& region, const SendWqe& wqe) noexcept;

    const Quiescence& quiescence_;
    IdTable<Entry> entries_{"regions and windows", capacity, 8};
};

}  // namespace rpdk
