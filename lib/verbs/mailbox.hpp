#pragma once

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>

#include "base/uncancellable.hpp"

namespace rpdk::verbs {

/// A queue of events with a real descriptor, which is readable exactly while some wait. Any thread may use it.
template <class Letter>
class Mailbox {
public:
    Mailbox() = default;
    Mailbox(const Mailbox&) = delete;
    Mailbox& operator=(const Mailbox&) = delete;
    ~Mailbox() {
        const Uncancellable uncancellable;
        if (count_ >= 0) { close(count_); }
    }

    /// Negative, with errno set, if the process has none left.
    [[nodiscard]] int descriptor() const noexcept { return count_; }

    [[nodiscard]] bool empty() const {
        const std::lock_guard lock{mutex_};
        return letters_.empty();
    }
    [[nodiscard]] bool would_block() const { return empty() && (fcntl(count_, F_GETFL) & O_NONBLOCK) == 0; }

    void put(Letter letter) {
        const Uncancellable uncancellable;
        const std::lock_guard lock{mutex_};
        letters_.push_back(std::move(letter));
        eventfd_write(count_, 1);
    }

    /// Waits as read() does, so O_NONBLOCK, signals and pthread_cancel() act as on the kernel's channels; nothing, and
    /// errno, if that fails. `on_taken` sees the letter before withdraw() can miss it.
    template <class OnTaken>
    std::optional<Letter> take(OnTaken on_taken) {
        for (eventfd_t one = 0; read(count_, &one, sizeof one) > 0;) {
            const std::lock_guard lock{mutex_};
            if (letters_.empty()) { continue; }  // It was withdrawn after we had its count.
            std::optional<Letter> letter{std::move(letters_.front())};
            letters_.pop_front();
            on_taken(*letter);
            return letter;
        }
        return std::nullopt;
    }

    /// Takes back the waiting letters that match, in order.
    template <class Matches>
    std::deque<Letter> withdraw(Matches matches) {
        const Uncancellable uncancellable;
        const std::lock_guard lock{mutex_};
        const auto first = std::stable_partition(letters_.begin(), letters_.end(), std::not_fn(matches));
        std::deque<Letter> withdrawn{std::move_iterator{first}, std::move_iterator{letters_.end()}};
        letters_.erase(first, letters_.end());
        eventfd_t one = 0;
        const iovec into{&one, sizeof one};
        for (std::size_t i = 0; i < withdrawn.size(); ++i) { preadv2(count_, &into, 1, -1, RWF_NOWAIT); }
        return withdrawn;
    }

private:
    mutable std::mutex mutex_;
    std::deque<Letter> letters_;
    const int count_ = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
};

}  // namespace rpdk::verbs
