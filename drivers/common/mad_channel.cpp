#include "common/mad_channel.hpp"

#include "rdmadev/paths.hpp"

namespace rpdk {

using namespace std::chrono_literals;
using driver::Reachability;

Result<> MadChannel::open() {
    const MutableBytes memory = std::as_writable_bytes(std::span{slots_});
    domain_ = RPDK_TRY(device_.create_pd());
    region_ = RPDK_TRY(domain_->register_memory({.access = IBV_ACCESS_LOCAL_WRITE,
                                                 .address = reinterpret_cast<std::uintptr_t>(memory.data()),
                                                 .length = memory.size(),
                                                 .memory = memory.data()}));
    cq_ = RPDK_TRY(device_.worker(0).create_cq(receive_depth + send_depth, nullptr));
    qp_ = RPDK_TRY(domain_->create_qp({.type = qp_type_gsi,
                                       .send_cq = cq_.get(),
                                       .receive_cq = cq_.get(),
                                       .cap = {send_depth, receive_depth, 1, 1, 0},
                                       .signal_all = true}));
    ibv_qp_attr attributes{};
    attributes.port_num = port_;
    attributes.qkey = ib::gsi_qkey;
    const auto move_to = [&](ibv_qp_state state, unsigned mask) {
        attributes.qp_state = state;
        return qp_->modify(attributes, IBV_QP_STATE | mask);
    };
    RPDK_TRY(move_to(IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY));
    for (std::uint32_t slot = 0; slot < receive_depth; ++slot) { post_receive(slot); }
    RPDK_TRY(move_to(IBV_QPS_RTR, 0));
    return move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN);
}

bool MadChannel::send(const Mad& mad) {
    if (waiting_ == max_waiting) {
        counters_.add(Counter::tx_drop_management);
        return false;
    }
    const ibv_ah_attr& path = mad.path;
    peers_[{IpAddress::from_gid(path.grh.dgid), path.dlid, path.grh.sgid_index, path.grh.traffic_class, path.sl}]
        .waiting.push_back(mad);
    ++waiting_;
    return true;
}

void MadChannel::drain(Time now) {
    for (std::uint32_t taken = 0; taken < slots_.size() && !take_completions(now); taken += burst) {}
}

Time MadChannel::poll(Time now) {
    const bool drained = take_completions(now);
    for (auto& [key, peer] : peers_) {
        if (!peer.waiting.empty()) { transmit(peer, now); }
    }
    qp_->submit();
    if (!drained || posted_ != completed_) { return now; }

    // No send is in flight, so handles may go. Adapters have few of them.
    const Duration keep = peers_.size() > max_handles ? Duration{} : 2s;
    std::erase_if(peers_,
                  [&](const auto& pair) { return pair.second.waiting.empty() && now - pair.second.used_at >= keep; });
    return waiting_ != 0 ? now + 100us : peers_.empty() ? never : now + keep;
}

/// Takes a bounded number, and returns whether that was all.
bool MadChannel::take_completions(Time now) {
    std::array<ibv_wc, burst> completions;
    const std::size_t count = cq_->poll(completions);
    for (const ibv_wc& completion : std::span{completions}.first(count)) {
        if (completion.wr_id >= receive_depth) {
            ++completed_;
        } else if (completion.status == IBV_WC_SUCCESS) {
            take_datagram(completion, now);
            post_receive(static_cast<std::uint32_t>(completion.wr_id));
        }
    }
    return count < completions.size();
}

void MadChannel::take_datagram(const ibv_wc& completion, Time now) {
    const Slot& slot = slots_[completion.wr_id];
    const Result<ibv_ah_attr> path = reply_path(device_, port_, completion, slot.grh);
    if (completion.byte_len != sizeof slot || !path || !check_path(device_, *path) ||
        IpAddress::from_gid(path->grh.dgid).is_multicast()) {
        return counters_.add(Counter::rx_drop_mad);
    }
    client_.take({*path, slot.mad}, now);
}

void MadChannel::post_receive(std::uint32_t slot) {
    if (qp_->enqueue_receive({slot, entry_for(bytes_of(slots_[slot]))}) == PostStatus::ok) { qp_->submit_receives(); }
}

void MadChannel::transmit(Peer& peer, Time now) {
    if (peer.handle == nullptr) {
        driver::Created<driver::Ah> handle = domain_->create_ah(peer.waiting.front().path);
        if (!handle) { return give_up(peer, now); }
        peer.handle = std::move(*handle);
    }
    const Reachability reachability = peer.handle->reachability();
    if (reachability == Reachability::unreachable) { return give_up(peer, now); }

    peer.used_at = now;
    if (reachability == Reachability::resolving) {
        // Addresses that may never answer must leave room for those that do.
        const std::size_t kept = std::min(peer.waiting.size(), waiting_ > max_waiting / 2 ? 0 : max_unresolved);
        counters_.add(Counter::tx_drop_management, peer.waiting.size() - kept);
        waiting_ -= peer.waiting.size() - kept;
        return peer.waiting.resize(kept);
    }
    while (!peer.waiting.empty() && posted_ - completed_ < send_depth) {
        const std::uint32_t slot = receive_depth + posted_ % send_depth;
        slots_[slot].mad = peer.waiting.front().bytes;
        if (qp_->enqueue({.id = slot,
                          .local = entry_for(slots_[slot].mad),
                          .destination = {peer.handle->handle, ib::gsi_qp, ib::gsi_qkey}}) != PostStatus::ok) {
            return give_up(peer, now);
        }
        ++posted_;
        --waiting_;
        peer.waiting.pop_front();
    }
}

/// The handle goes too, so that the next datagram starts a new search.
void MadChannel::give_up(Peer& peer, Time now) {
    peer.handle.reset();
    waiting_ -= peer.waiting.size();
    counters_.add(Counter::tx_drop_unreachable, peer.waiting.size());
    for (const Mad& mad : std::exchange(peer.waiting, {})) { client_.undeliverable(mad, now); }
}

ibv_sge MadChannel::entry_for(Bytes bytes) const noexcept {
    return {reinterpret_cast<std::uintptr_t>(bytes.data()), static_cast<std::uint32_t>(bytes.size()),
            region_->local_key};
}

}  // namespace rpdk
