#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "rdmadev/driver.hpp"
#include "rdmadev/request_checks.hpp"

namespace rpdk::driver {

class Cq : public fast_path::Cq, public Object {
public:
    Cq(Worker& owner, void* context) noexcept : worker{owner}, events{owner.device.events, context} {}

    virtual void arm(bool solicited_only) noexcept = 0;
    virtual void forget(std::uint32_t qp) noexcept = 0;
    virtual Result<> resize(std::uint32_t /*depth*/) { return not_implemented(); }
    [[nodiscard]] virtual std::uint32_t depth() const noexcept = 0;

    Worker& worker;
    EventSource events;
};

class Srq : public fast_path::Receiver, public Object {
public:
    Srq(Worker& owner, void* context) noexcept : worker{owner}, events{owner.device.events, context} {}

    virtual Result<> resize(std::uint32_t /*depth*/) { return not_implemented(); }
    virtual Result<> set_limit(std::uint32_t /*limit*/) { return not_implemented(); }
    virtual Result<ibv_srq_attr> query() const = 0;

    Worker& worker;
    EventSource events;
};

struct QpSetup {
    ibv_qp_type type = IBV_QPT_RC;
    Cq* send_cq = nullptr;
    Cq* receive_cq = nullptr;
    Srq* srq = nullptr;
    ibv_qp_cap cap{};
    bool signal_all = false;
    void* context = nullptr;
};

class Qp : public fast_path::Qp, public Object {
public:
    /// `setup.cap` holds the sizes that the driver really gives.
    explicit Qp(const QpSetup& setup) noexcept;

    /// Checks the change against the state table and the device's limits, then has the driver apply it.
    Result<> modify(const ibv_qp_attr& change, unsigned mask);
    Result<> initialize(std::uint8_t port);
    virtual Result<ibv_qp_attr> query() const { return attributes_; }

    virtual Result<> attach_multicast(const IpAddress& /*group*/) { return not_implemented(); }
    virtual Result<> detach_multicast(const IpAddress& /*group*/) { return not_implemented(); }

    [[nodiscard]] std::uint32_t number() const noexcept { return number_; }
    [[nodiscard]] ibv_qp_type type() const noexcept { return type_; }
    [[nodiscard]] bool is_datagram() const noexcept { return type_ == IBV_QPT_UD || type_ == qp_type_gsi; }
    [[nodiscard]] bool has_srq() const noexcept { return checks_.has_srq(); }
    [[nodiscard]] ibv_qp_state state() const noexcept { return checks_.state(); }
    [[nodiscard]] const ibv_qp_attr& attributes() const noexcept { return attributes_; }
    [[nodiscard]] Worker& worker() const noexcept { return worker_; }

    /// How often it has gone to RESET, after which it is no longer an earlier connection's.
    [[nodiscard]] std::uint32_t resets() const noexcept { return resets_; }

protected:
    /// `next` holds every attribute as it will be, and `mask` those that were given. attributes() and state() are
    /// still the old ones, and stay so on failure.
    virtual Result<> apply(const ibv_qp_attr& next, unsigned mask) = 0;

    /// For the changes of state that the device makes by itself.
    void set_state(ibv_qp_state state) noexcept;
    void set_number(std::uint32_t number) noexcept;

    [[nodiscard]] const RequestChecks& checks() const noexcept { return checks_; }
    void raise(ibv_event_type type) noexcept { events_.raise(type); }

private:
    ibv_qp_attr attributes_{};
    EventSource events_;
    Worker& worker_;
    RequestChecks checks_;
    ibv_qp_type type_;
    std::uint32_t number_ = 0;
    std::uint32_t resets_ = 0;
};

}  // namespace rpdk::driver
