#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

#include <rpdk/work.hpp>

#include "ib/opcode.hpp"
#include "shm/filler.hpp"

// The packets from one worker to another. Neither end trusts what the other writes: each keeps its own positions.
namespace rpdk::shm {

/// A packet, after a GRH if it has one.
inline constexpr std::uint32_t max_record = grh_bytes + ib::max_payload_header + 4096;

struct RingMemory {  // NOLINT(clang-analyzer-optin.performance.Padding): it keeps the two ends' lines apart.
    static constexpr std::uint32_t slot_count = 1024;
    static constexpr std::uint32_t arena_bytes = 256 << 10;

    /// Every record has one. A short record lies in it, so that one cache line both carries and announces it.
    struct alignas(64) Slot {
        static constexpr Bits<12, 0> length{};
        static constexpr Bits<13, 13> has_grh{};
        static constexpr Bits<19, 16> service_level{};
        static constexpr Bits<31, 24> lap{};

        std::atomic<std::uint32_t> word;
        std::array<std::byte, 60> record;
    };

    /// Longer records follow one another in the arena. This gap before each puts its payload on a cache line.
    static constexpr std::uint32_t lead = 64 - sizeof(ib::Bth);
    static constexpr std::uint32_t footprint(std::uint32_t length) noexcept { return (lead + length + 63) & ~63U; }

    struct Position {
        std::uint32_t slot = 0;
        std::uint32_t arena = 0;

        /// The first lap is 1, so that new memory holds no record.
        [[nodiscard]] std::uint32_t lap() const noexcept { return (slot / slot_count + 1) & Slot::lap.mask; }

        void pass(std::uint32_t length) noexcept {
            ++slot;
            if (length > sizeof(Slot::record)) { arena += footprint(length); }
        }
    };

    [[nodiscard]] Slot& slot_at(Position at) noexcept { return slots[at.slot % slot_count]; }
    [[nodiscard]] std::byte* record_at(Position at, std::uint32_t length) noexcept {
        return length <= sizeof(Slot::record) ? slot_at(at).record.data() : &arena[at.arena % arena_bytes + lead];
    }

    // Processors fetch lines in pairs, so each group has a pair.
    alignas(128) std::atomic<Position> read;

    alignas(128) std::atomic<bool> reader_sleeps;  ///< The writer clears it, and rings the socket.
    std::atomic<bool> reader_lends;                ///< It has memory worth asking for.
    std::atomic<std::uint32_t> loan_epoch;         ///< The reader ends all its loans by raising it.

    alignas(128) std::atomic<std::uint32_t> copying;  ///< Odd while the writer uses a loan.

    alignas(128) std::array<Slot, slot_count> slots;
    std::array<std::byte, arena_bytes + lead + max_record> arena;  ///< A record that starts near the end overhangs.
};
static_assert(std::atomic<RingMemory::Position>::is_always_lock_free && ib::max_header <= 60);

class RingWriter {
public:
    explicit RingWriter(RingMemory& ring) noexcept : ring_{ring} {}

    /// How many records of any length would fit. It looks at the reader's line only if that may be under `enough`.
    [[nodiscard]] unsigned room(unsigned enough) noexcept {
        if (known_room() < enough) { read_ = ring_.read.load(std::memory_order_acquire); }
        return known_room();
    }

    [[nodiscard]] std::byte* start(std::uint32_t length) const noexcept { return ring_.record_at(next_, length); }

    /// Copies payload into the record that has been started.
    std::byte* fill(std::byte* to, Bytes from) noexcept {
        if (from.size() < Filler::least_bytes) { return copy_bytes(to, from); }
        if (filler_.copy(to, from)) { unfenced_ += from.size(); }
        return to + from.size();
    }

    /// `traits` are the slot's GRH flag and service level. The reader may not see the record before finish().
    void publish(std::uint32_t length, std::uint32_t traits) noexcept {
        const std::uint32_t word = RingMemory::Slot::lap(next_.lap()) | traits | length;
        std::atomic<std::uint32_t>& slot = ring_.slot_at(next_).word;
        next_.pass(length);
        if (unfenced_ == 0) [[likely]] { return slot.store(word, std::memory_order_release); }
        // One fence serves several records, since the reader stops at the first of them.
        if (held_slot_ == nullptr) {
            held_slot_ = &slot;
            held_word_ = word;
        } else {
            slot.store(word, std::memory_order_relaxed);
        }
        if (unfenced_ >= bytes_per_fence) { finish(); }
    }

    void finish() noexcept {
        if (std::exchange(unfenced_, 0) == 0) [[likely]] { return; }
        __builtin_ia32_sfence();
        if (held_slot_ != nullptr) { std::exchange(held_slot_, nullptr)->store(held_word_, std::memory_order_release); }
    }

private:
    static constexpr std::size_t bytes_per_fence = 32 << 10;

    [[nodiscard]] unsigned known_room() const noexcept {
        const std::uint32_t slots = RingMemory::slot_count - std::min(next_.slot - read_.slot, RingMemory::slot_count);
        const std::uint32_t bytes =
            RingMemory::arena_bytes - std::min(next_.arena - read_.arena, RingMemory::arena_bytes);
        return std::min(slots, bytes / RingMemory::footprint(max_record));
    }

    RingMemory& ring_;
    RingMemory::Position next_;
    RingMemory::Position read_;
    std::size_t unfenced_ = 0;  ///< Bytes that have gone round the cache.
    std::atomic<std::uint32_t>* held_slot_ = nullptr;
    std::uint32_t held_word_ = 0;
    Filler filler_;
};

class RingReader {
public:
    RingReader() = default;
    explicit RingReader(RingMemory& ring) noexcept : ring_{&ring} {}

    /// The word of the next slot, which holds a record if is_record() says so.
    [[nodiscard]] std::uint32_t peek() const noexcept {
        return ring_->slot_at(next_).word.load(std::memory_order_acquire);
    }
    [[nodiscard]] bool is_record(std::uint32_t word) const noexcept {
        return RingMemory::Slot::lap.get(word) == next_.lap();
    }
    [[nodiscard]] bool empty() const noexcept { return !is_record(peek()); }

    /// `length` is at most max_record. The bytes stay the reader's until release().
    [[nodiscard]] Bytes take(std::uint32_t length) noexcept {
        const Bytes record{ring_->record_at(next_, length), length};
        next_.pass(length);
        return record;
    }

    void release() noexcept { ring_->read.store(next_, std::memory_order_release); }

private:
    RingMemory* ring_ = nullptr;
    RingMemory::Position next_;
};

}  // namespace rpdk::shm
