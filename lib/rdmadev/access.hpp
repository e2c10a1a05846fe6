#pragma once

#include <memory>

#include "rdmadev/driver_queues.hpp"

namespace rpdk::internal {

/// The bridge between the public owners and the driver's objects.
struct Access {
    template <class Handle>
    static const auto& object(const Handle& handle) noexcept {
        return handle.object_;
    }

    template <class Handle, class Object>
    static Handle wrap(std::shared_ptr<Object> object) noexcept {
        Handle handle;
        handle.object_ = std::move(object);
        return handle;
    }

    /// The owner of a new object, which keeps `parents` alive.
    template <class Handle, class Object>
    static Result<Handle> adopt(driver::Created<Object> created,
                                const std::vector<std::shared_ptr<const void>>& parents) {
        std::shared_ptr<Object> object = RPDK_TRY(std::move(created));
        object->parents = parents;
        return wrap<Handle>(std::move(object));
    }
};

inline driver::Worker& driver_of(const Worker& worker) noexcept {
    return static_cast<driver::Worker&>(*Access::object(worker));
}
inline driver::Cq& driver_of(const CompletionQueue& cq) noexcept {
    return static_cast<driver::Cq&>(*Access::object(cq));
}
inline driver::Qp& driver_of(const QueuePair& qp) noexcept { return static_cast<driver::Qp&>(*Access::object(qp)); }
inline driver::Srq& driver_of(const SharedReceiveQueue& srq) noexcept {
    return static_cast<driver::Srq&>(*Access::object(srq));
}

}  // namespace rpdk::internal
