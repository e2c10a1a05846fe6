#pragma once

#include <algorithm>
#include <atomic>

#include "ib/host.hpp"

// Moves payload between packets and registered memory. Keys are checked for each packet, and no pointer is kept.

namespace rpdk::ib {

/// Visits `length` bytes of a scatter list from `offset` on, which the list must hold.
template <class H, class Visit>
inline bool visit_entries(H& host, KeyUser who, const ibv_sge* entry, std::uint32_t offset, std::uint32_t length,
                          unsigned rights, Visit visit) noexcept {
    for (; length != 0; ++entry) {
        if (offset >= entry->length) {
            offset -= entry->length;
            continue;
        }
        const std::uint32_t piece = std::min(length, entry->length - offset);
        if (!host.access(who, entry->lkey, entry->addr + offset, piece, rights, visit)) { return false; }
        length -= piece;
        offset = 0;
    }
    return true;
}

/// `copy` works as copy_bytes() does.
template <class H, class Copy>
inline bool gather(H& host, const SendWqe& wqe, std::uint32_t offset, std::uint32_t length, std::byte* to,
                   Copy copy) noexcept {
    if (wqe.has(IBV_SEND_INLINE)) {
        copy_bytes(to, {wqe.inline_data() + offset, length});
        return true;
    }
    return visit_entries(host, KeyUser::qp, wqe.entries().data(), offset, length, access_local_read,
                         [&](MutableBytes piece) { to = copy(to, piece); });
}

template <class H>
inline bool scatter(H& host, KeyUser who, std::span<const ibv_sge> entries, std::uint32_t offset, Bytes data) noexcept {
    const std::byte* from = data.data();
    return visit_entries(host, who, entries.data(), offset, static_cast<std::uint32_t>(data.size()), access_local_write,
                         [&](MutableBytes piece) {
                             copy_bytes(piece.data(), {from, piece.size()});
                             from += piece.size();
                         });
}

/// Programs poll the last byte or word of a WRITE, and memcpy() promises no order; so that is stored last, and whole.
inline void place_end_last(MutableBytes to, const std::byte* from) noexcept {
    const auto finish = [&]<class Word>(Word /*kind*/) {
        const std::size_t body = to.size() - sizeof(Word);
        auto* const end = reinterpret_cast<Word*>(copy_bytes(to.data(), {from, body}));
        std::atomic_ref{*end}.store(load<Word>(from + body), std::memory_order_release);
    };
    if (to.size() >= 8 && reinterpret_cast<std::uintptr_t>(to.data() + to.size()) % 8 == 0) {
        finish(std::uint64_t{});
    } else {
        finish(std::uint8_t{});
    }
}

/// A region's addressing may hide that its memory is misaligned, or split.
[[nodiscard]] inline bool suits_atomics(MutableBytes word) noexcept {
    return word.size() == 8 && reinterpret_cast<std::uintptr_t>(word.data()) % 8 == 0;
}

// The two atomics return what they found.
inline std::uint64_t add_to(MutableBytes word, std::uint64_t addend) noexcept {
    return std::atomic_ref{*reinterpret_cast<std::uint64_t*>(word.data())}.fetch_add(addend);
}

inline std::uint64_t swap_if(MutableBytes word, std::uint64_t expected, std::uint64_t replacement) noexcept {
    std::atomic_ref{*reinterpret_cast<std::uint64_t*>(word.data())}.compare_exchange_strong(expected, replacement);
    return expected;
}

}  // namespace rpdk::ib
