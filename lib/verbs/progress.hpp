#pragma once

#include "verbs/engine.hpp"

namespace rpdk::verbs {

/// The thread that polls a device when the program does not: the target of a WRITE may never call verbs at all.
///
/// It works while there is work, spins a little, and dozes until a packet or a timer wakes it. While the program polls
/// it stands down, since each wake-up costs the sender a system call and may take the program's own CPU.
class Progress {
public:
    explicit Progress(Engine& engine) noexcept : engine_{engine} {}

    [[noreturn]] void run();

private:
    bool turn();
    void work();
    void doze();
    void stand_down();
    void sleep_until(Time deadline, int descriptor);

    /// The program's polls since the last call; none if it has also prepared to wait.
    std::uint32_t take_polls();
    [[nodiscard]] bool program_has_taken_over() const { return sightings_ > patience_; }

    Engine& engine_;
    Time busy_at_{};
    SpinBudget spin_;

    std::uint32_t polls_seen_ = 0;
    std::uint32_t waits_seen_ = 0;
    unsigned sightings_ = 0;  ///< Looks in a row that found the program polling.
    unsigned patience_ = 2;
};

}  // namespace rpdk::verbs
