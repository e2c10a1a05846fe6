#pragma once

#include <algorithm>

#include "common/ib_qp.hpp"
#include "common/multicast_groups.hpp"
#include "ib/mad.hpp"

namespace rpdk {

/// The event loop of one lcore: it runs its QPs over its link.
template <class Link>
class IbWorker final : public HostWorker {
public:
    using Qp = IbQp<Link>;

    /// `window` bounds the packets that its QPs together have in flight. The link gets this worker, then the rest.
    template <class... Arguments>
    IbWorker(IbDevice<Link>& owner, unsigned number, std::uint32_t window, Arguments&&... arguments)
        : HostWorker{owner},
          index{number},
          link{*this, std::forward<Arguments>(arguments)...},
          device_{owner},
          window_{window},
          window_share_{window} {
        static_assert(IbLink<Link>);
    }

    bool poll() noexcept override {
        const std::uint64_t sent_before = counters[Counter::tx_packets];
        bool received = false;
        now_ = link.now();
        {
            const auto section = enter();
            // These ACKs have waited since the last turn, so that a reply from the program could go ahead of them.
            due_.take_all_of(owing_);
            if (!due_.empty()) { drain(due_, true); }
            // After a pause, the ACK for a timer that is due may still be waiting in the link.
            received = link.receive();
            if (!received || ++turns_behind_ > most_turns_behind) {
                turns_behind_ = 0;
                timers.advance(now_, [](Qp& qp) { qp.expire(); });
            }
            drain_ready();
        }
        link.after_turn(now_);
        return received || !ready_.empty() || counters[Counter::tx_packets] != sent_before;
    }

    [[nodiscard]] Time doze() noexcept override {
        now_ = link.now();
        const Time for_link = link.doze(now_);
        if (!ready_.empty()) { return now_; }
        // Nothing tells of new room in the link, or of a response's pace.
        const bool waits = !blocked_.empty() || !owing_.empty() || !due_.empty();
        const Time for_qps = waits ? now_ + LinkDefaults::recheck : timers.next_due();
        return std::min({for_link, for_qps, index == 0 ? device_.alarm.deadline() : never});
    }

    [[nodiscard]] int descriptor() const noexcept override { return link.descriptor(); }

    // ---- For the link.

    /// Packets that came the same way to the same QP. `qp` is what IbDevice::find_qp() gave, and if not null it is this
    /// worker's.
    template <class Arrival>
    void deliver(Qp* qp, std::span<const ib::Packet> packets, const Arrival& arrival) noexcept {
        if (qp == nullptr) [[unlikely]] { return deliver_to_group(packets, arrival); }
        qp->receive(packets, arrival);
        if (qp->number() == ib::gsi_qp) [[unlikely]] { device_.alarm.ring(); }
    }

    // ---- For QPs.

    /// One time for a whole turn. A submit reads the clock only when it must, which is after its first packet has gone.
    [[nodiscard]] Time now() noexcept {
        if (now_ == unread) { now_ = link.now(); }
        return now_;
    }

    void schedule(Qp& qp) noexcept { ready_.push_back(qp.ready_node); }
    void block(Qp& qp) noexcept {
        qp.ready_node.unlink();
        blocked_.push_back(qp.ready_node);
    }
    void owe(Qp& qp) noexcept { owing_.push_back(qp.owing_node); }

    void transmit_now(Qp& qp) noexcept {
        now_ = unread;
        const auto section = enter();
        schedule(qp);
        drain_ready();
    }

    /// QPs with packets in flight share the window equally. Each keeps a few, so none waits for another's dead peer.
    [[nodiscard]] std::uint32_t window_share() const noexcept { return window_share_; }
    void add_busy(int change) noexcept {
        busy_qps_ += change;
        window_share_ = busy_qps_ <= 1 ? window_ : std::max(window_ / busy_qps_, std::min(window_, 4U));
    }

    const unsigned index;
    Link link;
    TimerWheel<Qp> timers;
    MulticastGroups<Qp> groups;

private:
    /// So that one long message cannot keep the worker from receiving.
    static constexpr unsigned bursts_per_turn = 2;
    static constexpr unsigned most_turns_behind = 32;
    static constexpr Time unread = Time::min();

    /// Those that found the link full go first, or busier QPs would take all the room that appears.
    void drain_ready() noexcept {
        if (Link::recheck == Duration{} && !blocked_.empty()) [[unlikely]] {
            blocked_.take_all_of(ready_);
            ready_.take_all_of(blocked_);
        }
        drain(ready_, false);
    }

    /// Gives each QP in turn what room the link has, and sends the bursts.
    void drain(List<Qp>& list, bool acknowledge) noexcept {
        for (unsigned burst = 0; burst < bursts_per_turn; ++burst) {
            unsigned room = 0;
            while (!list.empty() && (room = link.room()) != 0) {
                Qp& qp = list.pop_front();
                if (qp.transmit(room, acknowledge)) { schedule(qp); }
            }
            link.flush();
            if (list.empty()) { return; }
        }
    }

    template <class Arrival>
    void deliver_to_group(std::span<const ib::Packet> packets, const Arrival& arrival) noexcept {
        const auto members = groups.members(arrival.destination());
        if (packets.front().destination_qp() != multicast_qp || members.empty()) {
            return counters.add(Counter::rx_drop_unknown_qp, packets.size());
        }
        for (Qp* const member : members) { member->receive(packets, arrival); }
    }

    IbDevice<Link>& device_;
    Time now_{};
    List<Qp> ready_;    ///< QPs that may have something to send.
    List<Qp> blocked_;  ///< QPs that have, and wait for room on their way.
    List<Qp> owing_;    ///< QPs that owe an ACK, or a response that is being paced, at the next turn;
    List<Qp> due_;      ///< and at this one.
    std::uint32_t window_;
    std::uint32_t window_share_;
    std::uint32_t busy_qps_ = 0;
    unsigned turns_behind_ = 0;
};

}  // namespace rpdk
