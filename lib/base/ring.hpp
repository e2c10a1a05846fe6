#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <type_traits>

namespace rpdk {

/// A queue for one thread. Each entry may be followed by `extra_bytes` of its own. Indices run freely and wrap.
template <class Entry>
class Ring {
    static_assert(std::is_trivially_copyable_v<Entry>);

public:
    explicit Ring(std::uint32_t capacity, std::size_t extra_bytes = 0)
        : capacity_{capacity},
          mask_{std::bit_ceil(capacity) - 1},
          stride_{static_cast<std::uint32_t>(sizeof(Entry) + (extra_bytes + 7) / 8 * 8)},
          storage_{std::make_unique<std::byte[]>(std::size_t{stride_} * (mask_ + 1))} {}

    [[nodiscard]] std::uint32_t capacity() const noexcept { return capacity_; }
    [[nodiscard]] std::uint32_t size() const noexcept { return tail_ - head_; }
    [[nodiscard]] bool empty() const noexcept { return head_ == tail_; }
    [[nodiscard]] bool full() const noexcept { return size() == capacity_; }

    /// The index of the oldest entry, and the one after the newest.
    [[nodiscard]] std::uint32_t head() const noexcept { return head_; }
    [[nodiscard]] std::uint32_t tail() const noexcept { return tail_; }

    Entry& operator[](std::uint32_t index) const noexcept {
        return *reinterpret_cast<Entry*>(&storage_[std::size_t{stride_} * (index & mask_)]);
    }
    [[nodiscard]] Entry& front() const noexcept { return (*this)[head_]; }

    /// The new entry is the caller's to fill.
    Entry& push() noexcept { return (*this)[tail_++]; }

    /// The same, as the oldest.
    Entry& push_front() noexcept { return (*this)[--head_]; }

    /// The entry stays readable until the next push.
    Entry& pop() noexcept { return (*this)[head_++]; }

    void clear() noexcept { head_ = tail_; }

    /// Forgets the entries from this index on.
    void truncate(std::uint32_t index) noexcept { tail_ = index; }

    /// Keeps the entries, which must fit.
    void resize(std::uint32_t capacity) {
        Ring resized{capacity, stride_ - sizeof(Entry)};
        while (!empty()) { std::memcpy(&resized.push(), &pop(), stride_); }
        *this = std::move(resized);
    }

private:
    std::uint32_t head_ = 0;
    std::uint32_t tail_ = 0;
    std::uint32_t capacity_;
    std::uint32_t mask_;
    std::uint32_t stride_;
    std::unique_ptr<std::byte[]> storage_;
};

}  // namespace rpdk
