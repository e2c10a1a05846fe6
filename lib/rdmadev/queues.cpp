#include <rpdk/queues.hpp>

#include "base/failures.hpp"
#include "rdmadev/access.hpp"

namespace rpdk {

using internal::driver_of;

namespace {

Result<> check_multicast(const driver::Qp& qp, const IpAddress& group) {
    RPDK_TRY(qp.worker().device.require(Capability::multicast));
    if (qp.type() != IBV_QPT_UD) { return invalid("only a UD QP can join a multicast group"); }
    if (!group.is_multicast()) {
        return invalid(group.str() + " is not a multicast address", "take one from 224.0.0.0/4 or ff00::/8");
    }
    return {};
}

}  // namespace

Result<> CompletionQueue::arm(bool solicited_only) {
    driver_of(*this).arm(solicited_only);
    return {};
}

Result<> CompletionQueue::resize(std::uint32_t depth) {
    const driver::Device& device = driver_of(*this).worker.device;
    RPDK_TRY(device.require(Capability::cq_resize));
    RPDK_TRY(check_range("the CQ's depth", depth, 1, device.info.attributes.max_cqe));
    return driver_of(*this).resize(depth);
}

void CompletionQueue::forget(std::uint32_t qp) noexcept { driver_of(*this).forget(qp); }

std::uint32_t CompletionQueue::depth() const noexcept { return driver_of(*this).depth(); }

Result<> SharedReceiveQueue::resize(std::uint32_t depth) {
    const driver::Device& device = driver_of(*this).worker.device;
    RPDK_TRY(device.require(Capability::srq_resize));
    const ibv_srq_attr attributes = RPDK_TRY(query());
    RPDK_TRY(
        check_range("the SRQ's depth", depth, std::max(1U, attributes.srq_limit), device.info.attributes.max_srq_wr));
    return driver_of(*this).resize(depth);
}

Result<> SharedReceiveQueue::set_limit(std::uint32_t limit) {
    RPDK_TRY(driver_of(*this).worker.device.require(Capability::srq_limit));
    const ibv_srq_attr attributes = RPDK_TRY(query());
    RPDK_TRY(check_limit("the SRQ's limit", limit, attributes.max_wr));
    return driver_of(*this).set_limit(limit);
}

Result<ibv_srq_attr> SharedReceiveQueue::query() const { return driver_of(*this).query(); }

Result<> QueuePair::modify(const ibv_qp_attr& attributes, unsigned mask) {
    return driver_of(*this).modify(attributes, mask);
}

Result<> QueuePair::initialize(std::uint8_t port) { return driver_of(*this).initialize(port); }

Result<ibv_qp_attr> QueuePair::query() const { return driver_of(*this).query(); }

Result<> QueuePair::attach_multicast(const IpAddress& group) {
    RPDK_TRY(check_multicast(driver_of(*this), group));
    return driver_of(*this).attach_multicast(group);
}

Result<> QueuePair::detach_multicast(const IpAddress& group) {
    RPDK_TRY(check_multicast(driver_of(*this), group));
    return driver_of(*this).detach_multicast(group);
}

std::uint32_t QueuePair::number() const noexcept { return driver_of(*this).number(); }
ibv_qp_type QueuePair::type() const noexcept { return driver_of(*this).type(); }
ibv_qp_state QueuePair::state() const noexcept { return driver_of(*this).state(); }

}  // namespace rpdk
