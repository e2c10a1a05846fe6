#pragma once

#include <atomic>

#include "base/shared_memory.hpp"
#include "rdmadev/protection.hpp"
#include "shm/ring.hpp"
#include "shm/sockets.hpp"

namespace rpdk::shm {

/// The reading end of a station's Outlet.
class Inlet {
public:
    explicit Inlet(Descriptor accepted) noexcept : socket{std::move(accepted)} {}

    /// Takes the first note. Until then it has no ring.
    Result<> greet(const Note& hello, const Descriptor& file);

    [[nodiscard]] bool has_ring() const noexcept { return ring_ != nullptr; }
    [[nodiscard]] RingMemory& ring() const noexcept { return *ring_; }

    /// Inside a Quiescence::Section, in which the grant was looked up. A grant with no rights refuses.
    void answer(const Note& question, const Grant& grant, const BufferPlace& place) noexcept;

    /// Ends all loans, and returns when the station has stopped copying or has died. Any thread may call it.
    void recall() noexcept;

    enum class State : std::uint8_t {
        open,
        ended,   ///< The station has gone, but what it sent is still to be read.
        broken,  ///< It has broken the protocol.
    };

    RingReader reader;
    Station station;
    bool streaming = false;  ///< The last look found a packet.
    bool has_borrowed = false;
    State state = State::open;
    const Descriptor socket;

private:
    SharedMemory memory_;
    RingMemory* ring_ = nullptr;
    std::atomic<bool> lent_{false};
};

}  // namespace rpdk::shm
