#include "rdmadev/driver.hpp"

#include "base/failures.hpp"
#include "rdmadev/driver_queues.hpp"
#include "rdmadev/qp_states.hpp"

namespace rpdk::driver {

Failure not_implemented() { return fail(std::errc::operation_not_supported, "the driver lacks this operation"); }

std::span<const std::uint16_t> Device::pkeys(std::uint8_t /*port*/) const {
    static constexpr std::uint16_t default_partition = 0xffff;
    return {&default_partition, 1};
}

Created<MadAgent> Device::open_mad_agent(std::uint8_t /*port*/, std::uint8_t /*management_class*/) {
    return not_implemented();
}

Result<> Device::require(Capability capability) const {
    if (info.capabilities.has(capability)) { return {}; }
    return fail(std::errc::operation_not_supported,
                fmt::format("{} (driver {}) lacks the capability {}", info.name, info.driver, name(capability)),
                "test for it with Device::has()");
}

Created<Srq> Pd::create_srq(Worker& /*worker*/, const SrqConfig& /*config*/) { return not_implemented(); }

Qp::Qp(const QpSetup& setup) noexcept
    : events_{setup.send_cq->worker.device.events, setup.context},
      worker_{setup.send_cq->worker},
      checks_{worker_.device.info, setup.type, setup.cap, setup.srq != nullptr},
      type_{setup.type} {
    attributes_.cap = setup.cap;
}

Result<> Qp::modify(const ibv_qp_attr& change, unsigned mask) {
    const ibv_qp_attr next = RPDK_TRY(plan_change(worker_.device, type_, attributes_, change, mask));
    RPDK_TRY(apply(next, mask));
    attributes_ = next;
    resets_ += next.qp_state == IBV_QPS_RESET ? 1 : 0;
    set_state(next.qp_state);
    return {};
}

Result<> Qp::initialize(std::uint8_t port) {
    const QpChange change = QpChange::to_init(port);
    return modify(change.attributes, change.mask);
}

void Qp::set_state(ibv_qp_state state) noexcept {
    attributes_.qp_state = attributes_.cur_qp_state = state;
    checks_.follow(attributes_);
}

void Qp::set_number(std::uint32_t number) noexcept {
    number_ = number;
    events_.set_number(number);
}

}  // namespace rpdk::driver
