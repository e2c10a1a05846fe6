#include "common/host_queues.hpp"

namespace rpdk {
namespace {

Failure would_not_fit(std::uint32_t held, std::uint32_t depth) {
    return invalid(fmt::format("the queue holds {} entries, which a depth of {} would lose", held, depth),
                   "ask for more, or drain it first");
}

}  // namespace

std::size_t HostCq::poll(std::span<ibv_wc> out) noexcept {
    // A program whose sends complete at once never finds the CQ empty, and must not starve the worker.
    constexpr std::uint8_t most_without_turn = 16;
    if (entries_.empty() || ++polls_without_turn_ > most_without_turn) {
        polls_without_turn_ = 0;
        worker.poll();
    }
    const std::size_t count = std::min<std::size_t>(out.size(), entries_.size());
    for (ibv_wc& completion : out.first(count)) { completion = entries_.pop(); }
    return count;
}

void HostCq::arm(bool solicited_only) noexcept {
    armed_ = std::max(armed_, solicited_only ? Armed::for_solicited : Armed::for_any);
}

void HostCq::forget(std::uint32_t qp) noexcept {
    for (std::uint32_t left = entries_.size(); left != 0; --left) {
        if (const ibv_wc completion = entries_.pop(); completion.qp_num != qp) { entries_.push() = completion; }
    }
}

Result<> HostCq::resize(std::uint32_t depth) {
    if (depth < entries_.size()) { return would_not_fit(entries_.size(), depth); }
    entries_.resize(depth);
    return {};
}

bool HostCq::overflow() noexcept {
    static_cast<HostWorker&>(worker).counters.add(Counter::cq_overflows);
    events.raise(IBV_EVENT_CQ_ERR);
    return false;
}

void HostCq::notify(bool solicited) noexcept {
    if (armed_ == Armed::for_solicited && !solicited) { return; }
    armed_ = Armed::no;
    events.raise(event_completion);
}

PostStatus HostSrq::enqueue_receive(const ReceiveRequest& request) noexcept {
    if (request.local.entries().size() > max_sge_) { return PostStatus::too_many_entries; }
    if (receives_.full()) { return PostStatus::queue_full; }
    receives_.push(request.id, request.local.entries());
    return PostStatus::ok;
}

Result<> HostSrq::resize(std::uint32_t depth) {
    if (depth < receives_.size()) { return would_not_fit(receives_.size(), depth); }
    receives_.resize(depth);
    return {};
}

Result<> HostSrq::set_limit(std::uint32_t limit) {
    limit_ = limit;
    return {};
}

bool HostSrq::hand_to(ReceiveQueue& taker) noexcept {
    if (receives_.empty()) { return false; }
    const ReceiveWqe& wqe = receives_.pop();
    taker.push(wqe.id, wqe.entries());
    if (receives_.size() < limit_) {
        limit_ = 0;
        events.raise(IBV_EVENT_SRQ_LIMIT_REACHED);
    }
    return true;
}

void HostSrq::take_back(ReceiveQueue& taker) noexcept {
    if (taker.empty() || receives_.full()) { return; }
    const ReceiveWqe& wqe = taker.pop();
    receives_.push_front(wqe.id, wqe.entries());
}

HostQp::HostQp(HostDevice& device, std::uint64_t domain, const driver::QpSetup& setup)
    : Qp{setup},
      sends_{setup.cap, setup.signal_all},
      receives_{setup.srq != nullptr ? ReceiveQueue{1, static_cast<HostSrq*>(setup.srq)->max_sge()}
                                     : ReceiveQueue{setup.cap.max_recv_wr, setup.cap.max_recv_sge}},
      keys_{device.keys},
      accessor_{domain, device.next_serial()},
      receiver_{setup.srq != nullptr ? static_cast<HostSrq*>(setup.srq)->domain() : domain, accessor_.qp},
      send_cq_{static_cast<HostCq&>(*setup.send_cq)},
      receive_cq_{static_cast<HostCq&>(*setup.receive_cq)},
      srq_{static_cast<HostSrq*>(setup.srq)} {}

[[gnu::flatten]] PostStatus HostQp::enqueue(const SendRequest& request) noexcept {
    // Two calls, so that the compiler can leave the loops out of the usual one.
    const std::span<const ibv_sge> entries = request.local.entries();
    return entries.size() == 1 ? push_send(request, entries.first(1)) : enqueue_scattered(request, entries);
}

[[gnu::noinline]] PostStatus HostQp::enqueue_scattered(const SendRequest& request,
                                                       std::span<const ibv_sge> entries) noexcept {
    return push_send(request, entries);
}

PostStatus HostQp::enqueue_bind(const BindRequest& request) noexcept { return push_send(request); }
PostStatus HostQp::enqueue_fast_register(const FastRegisterRequest& request) noexcept { return push_send(request); }

template <class Request, class... Extra>
PostStatus HostQp::push_send(const Request& request, Extra... extra) noexcept {
    if (const PostStatus status = checks().check(request, extra...); status != PostStatus::ok) [[unlikely]] {
        return status;
    }
    if (sends_.full()) [[unlikely]] { return PostStatus::queue_full; }
    sends_.push(request, extra...);
    if (state() >= IBV_QPS_SQE) [[unlikely]] { flush_sends(); }
    return PostStatus::ok;
}

PostStatus HostQp::enqueue_receive(const ReceiveRequest& request) noexcept {
    if (const PostStatus status = checks().check(request); status != PostStatus::ok) [[unlikely]] { return status; }
    if (receives_.full()) [[unlikely]] { return PostStatus::queue_full; }
    receives_.push(request.id, request.local.entries());
    if (state() == IBV_QPS_ERR) [[unlikely]] { flush_receives(); }
    return PostStatus::ok;
}

void HostQp::flush(ibv_qp_state to) noexcept {
    const bool was_alive = state() != IBV_QPS_ERR;
    failure_ = IBV_QPS_RESET;
    set_state(to);
    flush_sends();
    if (to != IBV_QPS_ERR) { return; }
    flush_receives();
    if (srq_ != nullptr && was_alive) { raise(IBV_EVENT_QP_LAST_WQE_REACHED); }
}

[[gnu::noinline]] void HostQp::flush_sends() noexcept {
    sends_.flush([this](const ibv_wc& completion) { deliver(send_cq_, completion, false); });
}

void HostQp::flush_receives() noexcept {
    receives_.flush([this](const ibv_wc& completion) { deliver(receive_cq_, completion, false); });
}

void HostQp::clear() noexcept {
    sends_.clear();
    release_receive();
    receives_.clear();
    lost_completion_ = false;
    failure_ = IBV_QPS_RESET;
}

/// A QP whose completion is lost cannot go on (IBTA volume 1, 11.6.3.2).
void HostQp::lose_completion() noexcept {
    if (std::exchange(lost_completion_, true) || state() == IBV_QPS_ERR) { return; }
    raise(IBV_EVENT_QP_FATAL);
    fail(IBV_QPS_ERR);
}

}  // namespace rpdk
