#pragma once

#include <climits>
#include <map>
#include <memory>
#include <unordered_map>

#include <rpdk/clock.hpp>

#include "base/shared_memory.hpp"
#include "rdmadev/protection.hpp"
#include "shm/ring.hpp"
#include "shm/sockets.hpp"

namespace rpdk::shm {

/// A worker's way to one station: a ring to write to, and the memory that the station has lent for direct copies.
class Outlet {
public:
    /// The ring can be written at once: the station reads it when it gets round to accepting.
    static Result<std::unique_ptr<Outlet>> dial(std::string_view scope, Station from, Station to);

    Outlet(Station to, Descriptor connected, SharedMemory memory) noexcept;

    const Station station;
    const Descriptor socket;

    [[nodiscard]] RingWriter& writer() noexcept { return writer_; }

    /// As RingWriter::room(); but `stalled` once the ring has been full for so long that packets are better dropped.
    [[nodiscard]] unsigned room(unsigned enough) noexcept {
        const unsigned records = writer_.room(enough);
        if (records == 0) [[unlikely]] { return is_stalled() ? stalled : 0; }
        full_since_ = never;
        return records;
    }
    static constexpr unsigned stalled = UINT_MAX;

    /// After a burst. No fence orders this after the packets: see Link::doze().
    void wake_reader() noexcept {
        if (ring_.reader_sleeps.load(std::memory_order_relaxed)) [[unlikely]] { ring_bell(); }
    }

    /// Reads the socket. False if the station has gone.
    [[nodiscard]] bool listen();

    // ---- Loans.

    [[nodiscard]] bool may_borrow() const noexcept { return ring_.reader_lends.load(std::memory_order_relaxed); }

    /// Where a range of the station's memory lies here; null unless it is lent with that right. A key that is new is
    /// asked for, and the answer serves later requests.
    [[nodiscard]] std::byte* find(std::uint32_t qp, std::uint32_t key, std::uint64_t address, std::uint32_t length,
                                  unsigned right) noexcept;

    /// What find() gave may be touched from here to end_copying(), unless this returns false.
    [[nodiscard]] bool begin_copying() noexcept;
    void end_copying() noexcept {
        if (copying_ % 2 != 0) { ring_.copying.store(++copying_, std::memory_order_release); }
    }

private:
    /// A refusal is one with no rights.
    struct Loan {
        Grant grant;
        std::byte* memory = nullptr;
    };

    bool is_stalled() noexcept;
    void ring_bell() noexcept;
    void take_answer(const Note& answer, const Descriptor& file);
    void follow_epoch() noexcept;

    SharedMemory memory_;
    RingMemory& ring_;
    RingWriter writer_;
    Time full_since_ = never;

    std::uint32_t copying_ = 0;
    std::uint32_t epoch_ = 0;
    bool asking_ = false;  ///< One question at a time, so that keys which are used once cost little.
    std::unordered_map<std::uint64_t, Loan> loans_;
    std::map<std::uint64_t, SharedMemory> files_;
};

}  // namespace rpdk::shm
