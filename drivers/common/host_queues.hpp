#pragma once

#include "base/ring.hpp"
#include "common/host_device.hpp"
#include "rdmadev/work_queues.hpp"

namespace rpdk {

class HostCq final : public driver::Cq {
public:
    HostCq(HostWorker& owner, std::uint32_t depth, void* context) : Cq{owner, context}, entries_{depth} {}

    std::size_t poll(std::span<ibv_wc> out) noexcept override;
    void arm(bool solicited_only) noexcept override;
    void forget(std::uint32_t qp) noexcept override;
    Result<> resize(std::uint32_t depth) override;
    [[nodiscard]] std::uint32_t depth() const noexcept override { return entries_.capacity(); }

    /// False if it has overflowed.
    bool push(const ibv_wc& completion, std::uint32_t qp, bool solicited) noexcept {
        if (entries_.full()) [[unlikely]] { return overflow(); }
        ibv_wc& entry = entries_.push();
        entry = completion;
        entry.qp_num = qp;
        if (armed_ != Armed::no) [[unlikely]] { notify(solicited || completion.status != IBV_WC_SUCCESS); }
        return true;
    }

private:
    enum class Armed : std::uint8_t { no, for_solicited, for_any };

    bool overflow() noexcept;
    void notify(bool solicited) noexcept;

    Ring<ibv_wc> entries_;
    Armed armed_ = Armed::no;
    std::uint8_t polls_without_turn_ = 0;
};

class HostSrq final : public driver::Srq {
public:
    HostSrq(driver::Worker& owner, std::uint64_t domain, const SrqConfig& config)
        : Srq{owner, config.context},
          receives_{config.depth, config.max_sge},
          domain_{domain},
          max_sge_{config.max_sge} {}

    PostStatus enqueue_receive(const ReceiveRequest& request) noexcept override;
    void submit_receives() noexcept override {}
    Result<> resize(std::uint32_t depth) override;
    Result<> set_limit(std::uint32_t limit) override;
    Result<ibv_srq_attr> query() const override { return ibv_srq_attr{receives_.capacity(), max_sge_, limit_}; }

    /// Moves the oldest receive to a QP's own queue. False if there is none.
    bool hand_to(ReceiveQueue& taker) noexcept;

    /// The reverse, unless the program has filled the place meanwhile.
    void take_back(ReceiveQueue& taker) noexcept;

    [[nodiscard]] std::uint64_t domain() const noexcept { return domain_; }
    [[nodiscard]] std::uint32_t max_sge() const noexcept { return max_sge_; }

private:
    ReceiveQueue receives_;
    std::uint64_t domain_;
    std::uint32_t max_sge_;
    std::uint32_t limit_ = 0;
};

/// The queues, completions and keys of a QP. A transport derives from it, and adds submit() and apply().
class HostQp : public driver::Qp {
public:
    HostQp(HostDevice& device, std::uint64_t domain, const driver::QpSetup& setup);
    ~HostQp() override { release_receive(); }

    PostStatus enqueue(const SendRequest& request) noexcept final;
    PostStatus enqueue_bind(const BindRequest& request) noexcept final;
    PostStatus enqueue_fast_register(const FastRegisterRequest& request) noexcept final;
    PostStatus enqueue_receive(const ReceiveRequest& request) noexcept final;
    void submit_receives() noexcept final {}
    void discard() noexcept final { sends_.discard(); }

    // For the transport.

    [[nodiscard]] SendQueue& sends() noexcept { return sends_; }

    void complete_send(ibv_wc_status status) noexcept {
        sends_.complete(status, [this](const ibv_wc& completion) { deliver(send_cq_, completion, false); });
    }

    [[nodiscard]] const ReceiveWqe* receive_wqe() noexcept {
        return !receives_.empty() || (srq_ != nullptr && srq_->hand_to(receives_)) ? &receives_.front() : nullptr;
    }

    void release_receive() noexcept {
        if (srq_ != nullptr) { srq_->take_back(receives_); }
    }

    void complete_receive(ibv_wc& completion, bool solicited) noexcept {
        completion.wr_id = receives_.pop().id;
        deliver(receive_cq_, completion, solicited);
    }

    template <class Visit>
    bool access(KeyUser user, std::uint32_t key, std::uint64_t address, std::uint32_t length, unsigned rights,
                Visit visit) const noexcept {
        return keys_.access(user == KeyUser::receive ? receiver_ : accessor_, key, address, length, rights, visit);
    }

    [[nodiscard]] ibv_wc_status execute_locally(const SendWqe& wqe) const noexcept {
        return keys_.execute(accessor_, wqe);
    }
    [[nodiscard]] bool invalidate_for_peer(std::uint32_t key) const noexcept {
        return keys_.invalidate(accessor_, key, true);
    }

    [[nodiscard]] std::optional<KeyTable::Loan> lend(std::uint32_t key) const noexcept {
        return keys_.lend(accessor_, key);
    }

    /// Notes that the QP must go to SQE or ERR, which the transport sees to once it is safe.
    void fail(ibv_qp_state state) noexcept { failure_ = std::max(failure_, state); }
    void report(ibv_event_type event) noexcept { raise(event); }

protected:
    [[nodiscard]] bool failing() const noexcept { return failure_ != IBV_QPS_RESET; }
    [[nodiscard]] ibv_qp_state failure() const noexcept { return failure_; }
    [[nodiscard]] bool lost_completion() const noexcept { return lost_completion_; }
    [[nodiscard]] std::uint64_t domain() const noexcept { return accessor_.domain; }

    /// Enters SQE or ERR, and flushes what that state flushes.
    void flush(ibv_qp_state to) noexcept;
    void flush_sends() noexcept;

    /// Forgets all requests, without completions.
    void clear() noexcept;

private:
    void deliver(HostCq& cq, const ibv_wc& completion, bool solicited) noexcept {
        if (!cq.push(completion, number(), solicited)) [[unlikely]] { lose_completion(); }
    }

    template <class Request, class... Extra>
    PostStatus push_send(const Request& request, Extra... extra) noexcept;
    PostStatus enqueue_scattered(const SendRequest& request, std::span<const ibv_sge> entries) noexcept;
    void lose_completion() noexcept;
    void flush_receives() noexcept;

    SendQueue sends_;
    ReceiveQueue receives_;  ///< With an SRQ, just the one in use.
    const KeyTable& keys_;
    Accessor accessor_;
    Accessor receiver_;
    HostCq& send_cq_;
    HostCq& receive_cq_;
    HostSrq* srq_;
    ibv_qp_state failure_ = IBV_QPS_RESET;
    bool lost_completion_ = false;
};

}  // namespace rpdk
