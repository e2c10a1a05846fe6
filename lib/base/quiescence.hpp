#pragma once

#include <atomic>
#include <cstdint>
#include <deque>

#include <rpdk/error.hpp>

namespace rpdk {

/// Lets workers read shared tables without locks. A thread that has taken an entry out of a table waits here until no
/// worker can still hold it. Workers that are not being polled delay nobody.
class Quiescence {
public:
    struct alignas(64) Reader {
        std::atomic<std::uint32_t> phase{0};  ///< Odd inside a Section.
    };

    /// Costs two plain stores: the fence that would belong here is run on every core by wait().
    class Section {
    public:
        explicit Section(Reader& reader) noexcept : reader_{reader} { step(); }
        Section(const Section&) = delete;
        Section& operator=(const Section&) = delete;
        ~Section() { step(); }

    private:
        void step() noexcept {
            reader_.phase.store(reader_.phase.load(std::memory_order_relaxed) + 1, std::memory_order_release);
            std::atomic_signal_fence(std::memory_order_seq_cst);
        }

        Reader& reader_;
    };

    /// Once in a process, before any wait().
    static Result<> enable();

    /// Before any other thread knows of this object.
    Reader& add_reader() { return readers_.emplace_back(); }

    /// Returns when each Section that was open at the call has closed. Never call it inside one.
    void wait() const noexcept;

private:
    std::deque<Reader> readers_;
};

}  // namespace rpdk
