#pragma once

#include <cstdint>

#include "plan.hpp"
#include "session.hpp"

namespace rpdk::perf {

enum class Flow : std::uint8_t { to_server, to_client };

/// The contents of verified messages. They differ from run to run, message to message and word to word, so stale,
/// repeated and misplaced bytes all show. Offsets are into the session's memory.
class Pattern {
public:
    Pattern(Session& session, const Run& run, Flow flow) noexcept : session_{&session}, run_{run}, flow_{flow} {}

    [[nodiscard]] std::uint64_t first_word(std::uint64_t message) const noexcept {
        const std::uint64_t stream = 2 * run_.index + static_cast<std::uint64_t>(flow_) + 1;
        const std::uint64_t mixed = (stream * 0xbf58476d1ce4e5b9 + message) * 0x9e3779b97f4a7c15;
        return mixed ^ mixed >> 32;
    }

    /// The last byte of a write_lat message, which its receiver watches: never zero, and never the same twice running.
    [[nodiscard]] static std::uint8_t marker(std::uint64_t message) noexcept { return message | 0x80; }

    void fill(std::uint64_t message, std::uint64_t offset) const;

    /// These fail the session if the message is wrong.
    void check(std::uint64_t message, std::uint64_t offset) const;
    void check_length(std::uint64_t message, std::uint32_t length) const;

private:
    void generate(std::uint64_t message, std::uint32_t position, std::span<std::byte> out) const noexcept;
    void mismatch(std::uint64_t message, const std::string& how) const;

    template <class Visit>
    void for_each_piece(std::uint64_t offset, Visit visit) const;

    Session* session_;
    Run run_;
    Flow flow_;
};

}  // namespace rpdk::perf
