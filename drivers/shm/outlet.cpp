#include "shm/outlet.hpp"

#include "base/failures.hpp"

namespace rpdk::shm {
namespace {

/// A reader that is stopped, or does not poll, must not hold up a datagram QP that has other peers.
constexpr Duration stall_limit = std::chrono::milliseconds{100};

constexpr std::size_t max_loans = 1 << 16;

constexpr std::uint64_t loan_name(std::uint32_t qp, std::uint32_t key) { return std::uint64_t{qp} << 32 | key; }

}  // namespace

Result<std::unique_ptr<Outlet>> Outlet::dial(std::string_view scope, Station from, Station to) {
    const auto unreachable = [&] { return system_failure(errno, fmt::format("cannot reach LID {}", to.lid())); };
    Descriptor connected = connect_to(scope, to);
    if (!connected) { return unreachable(); }
    const Descriptor file = RPDK_TRY(create_memory_file("rpdk-ring", sizeof(RingMemory)));
    SharedMemory memory = RPDK_TRY(SharedMemory::map(file));
    if (!send_note(connected, {.kind = Note::Kind::hello, .station = from}, file.get())) { return unreachable(); }
    return std::make_unique<Outlet>(to, std::move(connected), std::move(memory));
}

Outlet::Outlet(Station to, Descriptor connected, SharedMemory memory) noexcept
    : station{to},
      socket{std::move(connected)},
      memory_{std::move(memory)},
      ring_{*reinterpret_cast<RingMemory*>(memory_.bytes().data())},
      writer_{ring_} {}

bool Outlet::is_stalled() noexcept {
    const Time now = Clock::now();
    full_since_ = std::min(full_since_, now);
    return now - full_since_ > stall_limit;
}

void Outlet::ring_bell() noexcept {
    ring_.reader_sleeps = false;
    send_note(socket, {.kind = Note::Kind::bell});
}

bool Outlet::listen() {
    Note note;
    Descriptor file;
    const Heard heard = receive_note(socket, note, file);
    follow_epoch();
    if (heard == Heard::note && note.kind == Note::Kind::answer) { take_answer(note, file); }
    return heard != Heard::end;
}

std::byte* Outlet::find(std::uint32_t qp, std::uint32_t key, std::uint64_t address, std::uint32_t length,
                        unsigned right) noexcept {
    follow_epoch();
    const auto found = loans_.find(loan_name(qp, key));
    if (found == loans_.end()) {
        asking_ = asking_ || send_note(socket, {.kind = Note::Kind::question, .qp = qp, .key = key});
        return nullptr;
    }
    const auto& [grant, memory] = found->second;
    return grant.permits(0, address, length, right) ? memory + (address - grant.address) : nullptr;
}

/// With Inlet::recall(), this is Dekker's protocol: either it sees us copying and waits, or we see its new epoch.
bool Outlet::begin_copying() noexcept {
    if (copying_ % 2 == 0) { ring_.copying = ++copying_; }
    return ring_.loan_epoch == epoch_;
}

void Outlet::take_answer(const Note& answer, const Descriptor& file) {
    asking_ = false;
    if (answer.epoch != epoch_) { return; }
    if (loans_.size() == max_loans) { loans_.clear(); }
    Loan& loan = loans_[loan_name(answer.qp, answer.key)] = {};
    if (answer.rights == 0) { return; }

    SharedMemory& mapped = files_[answer.file_serial];
    if (mapped.bytes().empty()) { mapped = SharedMemory::map(file).value_or(SharedMemory{}); }
    if (Grant{.length = mapped.bytes().size()}.permits(0, answer.file_offset, answer.length, 0)) {
        loan = {{answer.address, answer.length, 0, static_cast<unsigned>(answer.rights)},
                mapped.bytes().data() + answer.file_offset};
    }
}

void Outlet::follow_epoch() noexcept {
    const std::uint32_t epoch = ring_.loan_epoch.load(std::memory_order_relaxed);
    if (std::exchange(epoch_, epoch) == epoch) { return; }
    loans_.clear();
    files_.clear();
}

}  // namespace rpdk::shm
