#include "pattern.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

namespace rpdk::perf {
namespace {

constexpr std::uint64_t word_step = 0xd1b54a32d192ed03;
constexpr std::uint32_t piece_bytes = 4096;
constexpr std::uint32_t bytes_between_polls = 4 << 20;

}  // namespace

void Pattern::generate(std::uint64_t message, std::uint32_t position, std::span<std::byte> out) const noexcept {
    std::uint64_t word = first_word(message) + position / sizeof word * word_step;
    std::size_t at = 0;
    for (; at + sizeof word <= out.size(); at += sizeof word, word += word_step) {
        std::memcpy(out.data() + at, &word, sizeof word);
    }
    std::memcpy(out.data() + at, &word, out.size() - at);

    const Plan& plan = session_->plan();
    if (plan.is_ping_pong() && plan.test().opcode == IBV_WR_RDMA_WRITE && position + out.size() == run_.size) {
        out.back() = std::byte{marker(message)};
    }
}

/// A message of gigabytes takes long enough for the peer to give us up, unless we poll on the way.
template <class Visit>
void Pattern::for_each_piece(std::uint64_t offset, Visit visit) const {
    for (std::uint64_t position = 0; position < run_.size && session_->alive(); position += piece_bytes) {
        if (position != 0 && position % bytes_between_polls == 0) { session_->keep_alive(); }
        const auto length = std::min<std::uint32_t>(piece_bytes, run_.size - position);
        visit(position, session_->memory(offset + position, length));
    }
}

void Pattern::fill(std::uint64_t message, std::uint64_t offset) const {
    for_each_piece(offset, [&](std::uint32_t position, std::span<std::byte> out) { generate(message, position, out); });
}

void Pattern::check(std::uint64_t message, std::uint64_t offset) const {
    for_each_piece(offset, [&](std::uint32_t position, std::span<const std::byte> piece) {
        std::array<std::byte, piece_bytes> expected;
        generate(message, position, std::span{expected}.first(piece.size()));
        if (std::memcmp(piece.data(), expected.data(), piece.size()) == 0) { return; }

        // The bound is for memory that changes back under us.
        const auto [found, wanted] = std::mismatch(piece.begin(), piece.end() - 1, expected.begin());
        mismatch(message, fmt::format("has {:#04x} at offset {}, not {:#04x}", std::to_integer<unsigned>(*found),
                                      position + (found - piece.begin()), std::to_integer<unsigned>(*wanted)));
    });
}

void Pattern::check_length(std::uint64_t message, std::uint32_t length) const {
    if (length != run_.size) { mismatch(message, fmt::format("ends at offset {}", length)); }
}

void Pattern::mismatch(std::uint64_t message, const std::string& how) const {
    session_->fail({std::errc::bad_message,
                    fmt::format("verification failed: message {} of size {}{} {}", message, format_size(run_.size),
                                run_.index == 0 ? " in the warm-up" : "", how),
                    "suspect the link, the device or the memory of either end"});
}

}  // namespace rpdk::perf
