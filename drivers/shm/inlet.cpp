#include "shm/inlet.hpp"

#include <sched.h>

#include "base/failures.hpp"

namespace rpdk::shm {

Result<> Inlet::greet(const Note& hello, const Descriptor& file) {
    memory_ = RPDK_TRY(SharedMemory::map(file));
    RPDK_TRY(check_range("the ring's size", memory_.bytes().size(), sizeof(RingMemory), sizeof(RingMemory)));
    RPDK_TRY(check_range("the sender's LID", hello.station.number / max_workers, first_lid, last_lid));
    station = hello.station;
    ring_ = reinterpret_cast<RingMemory*>(memory_.bytes().data());
    reader = RingReader{*ring_};
    return {};
}

void Inlet::answer(const Note& question, const Grant& grant, const BufferPlace& place) noexcept {
    const Note note{.kind = Note::Kind::answer,
                    .qp = question.qp,
                    .key = question.key,
                    .epoch = ring_->loan_epoch,
                    .rights = grant.access,
                    .address = grant.address,
                    .length = grant.length,
                    .file_serial = place.serial,
                    .file_offset = place.offset};
    if (grant.access != 0) { lent_ = true; }
    send_note(socket, note, place.file);
}

void Inlet::recall() noexcept {
    ++ring_->loan_epoch;
    const std::uint32_t seen = ring_->copying;
    while (seen % 2 != 0 && ring_->copying == seen && !has_hung_up(socket)) { sched_yield(); }
    // An idle station would otherwise keep our memory mapped.
    if (lent_.exchange(false)) { send_note(socket, {.kind = Note::Kind::recalled}); }
}

}  // namespace rpdk::shm
