#pragma once

#include <cstddef>
#include <span>

#include <rpdk/work.hpp>

/// What a driver does for each request. These tables stand apart from the control operations so that the owners can
/// call them inline, at the cost of one indirect call. Programs use the owners, not these.
namespace rpdk::fast_path {

class Worker {
public:
    virtual bool poll() noexcept = 0;

protected:
    ~Worker() = default;
};

class Cq {
public:
    virtual std::size_t poll(std::span<ibv_wc> out) noexcept = 0;

protected:
    ~Cq() = default;
};

class Receiver {
public:
    virtual PostStatus enqueue_receive(const ReceiveRequest& request) noexcept = 0;
    virtual void submit_receives() noexcept = 0;

protected:
    ~Receiver() = default;
};

class Qp : public Receiver {
public:
    virtual PostStatus enqueue(const SendRequest& request) noexcept = 0;
    virtual PostStatus enqueue_bind(const BindRequest& request) noexcept = 0;
    virtual PostStatus enqueue_fast_register(const FastRegisterRequest& request) noexcept = 0;
    virtual void submit() noexcept = 0;
    virtual void discard() noexcept = 0;

protected:
    ~Qp() = default;
};

}  // namespace rpdk::fast_path
