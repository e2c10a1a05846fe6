#pragma once

#include <cstdint>
#include <string_view>

#include "base/descriptor.hpp"
#include "shm/addresses.hpp"

// Beside each ring runs a Unix socket. It hands over memory, wakes a sleeper, and closes when either process ends.
// Its name is abstract, so it leaves no file and is known only within one network namespace. None of this blocks.
namespace rpdk::shm {

struct Note {
    /// Raise it with any change to this or to RingMemory.
    static constexpr std::uint32_t current_version = 1;

    enum class Kind : std::uint32_t {
        hello,     ///< Writer to reader, first: `station`, and the ring as its file.
        bell,      ///< Writer to reader: wake up.
        question,  ///< Writer to reader: may I reach `key` directly, through your `qp`?
        answer,    ///< Reader to writer: those two, `epoch`, and unless `rights` is zero, the rest and a file.
        recalled,  ///< Reader to writer: the epoch has changed, so let go of my memory.
    };

    std::uint32_t version = current_version;
    Kind kind{};
    Station station{};
    std::uint32_t qp = 0;
    std::uint32_t key = 0;
    std::uint32_t epoch = 0;
    std::uint64_t rights = 0;
    std::uint64_t address = 0;
    std::uint64_t length = 0;
    std::uint64_t file_serial = 0;
    std::uint64_t file_offset = 0;
};

/// Each of these is empty, with errno set, on failure. The last two refuse another user's process with EACCES.
[[nodiscard]] Descriptor listen_at(std::string_view scope, Station station);
[[nodiscard]] Descriptor connect_to(std::string_view scope, Station station);
[[nodiscard]] Descriptor accept_from(const Descriptor& listener);

bool send_note(const Descriptor& socket, const Note& note, int file = -1) noexcept;

/// A note that is cut short, or of another version, also ends the talk.
enum class Heard : std::uint8_t { note, nothing, end };
[[nodiscard]] Heard receive_note(const Descriptor& socket, Note& note, Descriptor& file);

[[nodiscard]] bool has_hung_up(const Descriptor& socket) noexcept;

}  // namespace rpdk::shm
