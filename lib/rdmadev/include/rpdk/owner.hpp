#pragma once

#include <memory>
#include <utility>

namespace rpdk::internal {

struct Access;

/// The move-only owner of a driver's object. An object keeps alive those that it was made from, so owners may be
/// destroyed in any order. Only reset() and the test for emptiness may be used on an empty owner.
template <class Object>
class Owner {
public:
    Owner() = default;
    Owner(Owner&&) noexcept = default;
    Owner& operator=(Owner&&) noexcept = default;
    ~Owner() = default;

    explicit operator bool() const noexcept { return object_ != nullptr; }
    void reset() noexcept { object_.reset(); }

protected:
    std::shared_ptr<Object> object_;

    friend struct Access;
};

}  // namespace rpdk::internal
