#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <span>

#include <rpdk/address.hpp>
#include <rpdk/error.hpp>
#include <rpdk/fast_path.hpp>
#include <rpdk/owner.hpp>
#include <rpdk/work.hpp>

// Each queue belongs to a worker. Create, use and destroy it on the thread that polls that worker, or while none does.

namespace rpdk {

/// The management QP of a port, which user verbs lack. A driver's own connection service holds it: see MadAgent.
inline constexpr auto qp_type_gsi = static_cast<ibv_qp_type>(1);

inline constexpr unsigned access_remote = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

class CompletionQueue : public internal::Owner<fast_path::Cq> {
public:
    /// Returns the filled front of `out`. If no completion is waiting, it first gives the worker a turn.
    std::span<ibv_wc> poll(std::span<ibv_wc> out) noexcept { return out.first(object_->poll(out)); }

    /// Asks for one event_completion, at the next completion; or at the next that is solicited or in error.
    Result<> arm(bool solicited_only = false);

    /// Keeps the waiting completions, and fails if they would not fit.
    Result<> resize(std::uint32_t depth);

    /// Takes out the waiting completions of one QP, which resetting or destroying it does not.
    void forget(std::uint32_t qp) noexcept;

    /// At least what was asked for. One completion more is an overflow: IBV_EVENT_CQ_ERR, and its QP fails.
    [[nodiscard]] std::uint32_t depth() const noexcept;
};

/// What QueuePair and SharedReceiveQueue have in common.
template <class Object>
class ReceivePoster : public internal::Owner<Object> {
public:
    PostStatus enqueue_receive(const ReceiveRequest& request) noexcept {
        return this->object_->enqueue_receive(request);
    }

    /// Hands the enqueued receives to the device, which may also have taken them earlier.
    void submit_receives() noexcept { this->object_->submit_receives(); }

    PostStatus post_receive(const ReceiveRequest& request) noexcept {
        const PostStatus status = enqueue_receive(request);
        submit_receives();
        return status;
    }
};

struct SrqConfig {
    std::uint32_t depth = 256;
    std::uint32_t max_sge = 1;
    void* context = nullptr;  ///< Comes back in its events.
};

class SharedReceiveQueue : public ReceivePoster<fast_path::Receiver> {
public:
    /// Keeps the posted receives, and fails if they would not fit.
    Result<> resize(std::uint32_t depth);

    /// Asks for one IBV_EVENT_SRQ_LIMIT_REACHED when a message leaves fewer receives than this. Zero disarms.
    Result<> set_limit(std::uint32_t limit);

    Result<ibv_srq_attr> query() const;
};

struct QpConfig {
    ibv_qp_type type = IBV_QPT_RC;
    CompletionQueue* send_cq = nullptr;     ///< Its worker gets the QP.
    CompletionQueue* receive_cq = nullptr;  ///< By default, send_cq.
    SharedReceiveQueue* srq = nullptr;
    std::uint32_t send_depth = 128;
    std::uint32_t receive_depth = 128;
    std::uint32_t max_send_sge = 1;
    std::uint32_t max_receive_sge = 1;
    std::uint32_t max_inline = 0;
    bool signal_all = false;
    void* context = nullptr;  ///< Comes back in its events.
};

class QueuePair : public ReceivePoster<fast_path::Qp> {
public:
    /// Copies the request into the send queue, where it waits for submit(). In the error state it is flushed.
    PostStatus enqueue(const SendRequest& request) noexcept { return object_->enqueue(request); }
    PostStatus enqueue_bind(const BindRequest& request) noexcept { return object_->enqueue_bind(request); }
    PostStatus enqueue_fast_register(const FastRegisterRequest& request) noexcept {
        return object_->enqueue_fast_register(request);
    }

    /// Starts all that was enqueued, with one doorbell or one burst.
    void submit() noexcept { object_->submit(); }

    /// Forgets all that was enqueued since the last submit(), unless the QP has failed and flushed it.
    void discard() noexcept { object_->discard(); }

    PostStatus post(const SendRequest& request) noexcept {
        const PostStatus status = enqueue(request);
        submit();
        return status;
    }

    /// As ibv_modify_qp(). A refused change changes nothing.
    Result<> modify(const ibv_qp_attr& attributes, unsigned mask);

    /// Takes a connected QP from RESET to INIT, where receives can be posted, with all remote rights enabled.
    Result<> initialize(std::uint8_t port = 1);

    /// As ibv_query_qp(); `cap` holds the real sizes, which are at least those asked for.
    Result<ibv_qp_attr> query() const;

    /// Datagram QPs only. Attaching twice is the same as once.
    Result<> attach_multicast(const IpAddress& group);
    Result<> detach_multicast(const IpAddress& group);

    [[nodiscard]] std::uint32_t number() const noexcept;
    [[nodiscard]] ibv_qp_type type() const noexcept;
    [[nodiscard]] ibv_qp_state state() const noexcept;
};

}  // namespace rpdk
