#pragma once

#include <functional>
#include <utility>

namespace rpdk {

/// How many fork()s lie between the first process and this one. What was made under another number is an ancestor's.
[[nodiscard]] unsigned fork_generation() noexcept;

/// A file descriptor that a forked child does not keep. Peers learn of a process's death from its descriptors, so
/// no copy may outlive it.
class Descriptor {
public:
    Descriptor() = default;

    /// Owns what `open` returns, and keeps fork() out meanwhile. If that is negative this is empty, and errno stands.
    explicit Descriptor(const std::function<int()>& open);

    Descriptor(Descriptor&& other) noexcept
        : number_{std::exchange(other.number_, -1)}, generation_{other.generation_} {}
    Descriptor& operator=(Descriptor&& other) noexcept {
        std::swap(number_, other.number_);
        std::swap(generation_, other.generation_);
        return *this;
    }
    ~Descriptor();

    /// -1 if it is empty, as it is in a child.
    [[nodiscard]] int get() const noexcept { return generation_ == fork_generation() ? number_ : -1; }
    explicit operator bool() const noexcept { return get() >= 0; }

private:
    int number_ = -1;
    unsigned generation_ = 0;
};

}  // namespace rpdk
