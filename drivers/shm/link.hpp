#pragma once

#include <array>
#include <memory>
#include <unordered_map>
#include <vector>

#include "common/ib_worker.hpp"
#include "shm/inlet.hpp"
#include "shm/outlet.hpp"
#include "shm/route.hpp"

namespace rpdk::shm {

class Device;

/// One worker's rings to and from the workers that it talks to, in this process or another. It dials a station when it
/// first has something for it. Workers share nothing, so none depends on another for its packets.
class Link : public LinkDefaults {
public:
    using Route = shm::Route;
    using Worker = IbWorker<Link>;
    using Qp = IbQp<Link>;

    static constexpr Duration recheck{};

    /// A ring loses nothing, so silence is nearly always a peer that is not running.
    static constexpr Duration min_probe = std::chrono::milliseconds{20};

    /// `listener` is bound to this worker's name, and `poller` is an epoll instance.
    Link(Worker& worker, Device& device, Descriptor listener, Descriptor poller);

    // ---- Packets: link.cpp.

    [[nodiscard]] static Time now() noexcept { return Clock::now(); }
    [[nodiscard]] unsigned room() const noexcept { return burst - sent_; }
    [[nodiscard]] unsigned aim(const Route& route, std::uint32_t qp) noexcept;

    [[nodiscard]] std::byte* start_packet(std::uint32_t bytes) noexcept {
        return aimed_ != nullptr ? aimed_->writer().start(bytes) : &staged_[grh_bytes];
    }

    std::byte* fill(std::byte* to, Bytes from) noexcept {
        return aimed_ != nullptr ? aimed_->writer().fill(to, from) : copy_bytes(to, from);
    }

    void send_packet(std::uint32_t bytes) noexcept {
        ++sent_;
        if (aimed_ == nullptr) [[unlikely]] { return send_staged(bytes); }
        aimed_->writer().publish(bytes, traits_);
        counters_.add(Counter::tx_packets);
    }

    void flush() noexcept {
        if (aimed_ != nullptr || !targets_.empty()) { leave_outlet(); }
        sent_ = 0;
    }

    bool receive() noexcept {
        bool received = false;
        for (Inlet* const inlet : readable_) {
            if (inlet->reader.empty()) {
                inlet->streaming = false;
            } else {
                received = true;
                read(*inlet);
            }
        }
        return received;
    }

    /// Returns when every sender will find the new member.
    Result<Directory::Entry> join(const IpAddress& group);

    // ---- Loans: direct_copy.cpp.

    ib::Direct copy_directly(Qp& qp, Route& route, const SendWqe& wqe, bool is_oldest) noexcept {
        if (wqe.opcode != IBV_WR_RDMA_WRITE && !needs_response(wqe.opcode)) {
            route.passed_up = 0;
            return ib::Direct::declined;
        }
        if (aimed_ != nullptr && aimed_->may_borrow()) { return copy_if_lent(qp, route, wqe, is_oldest); }
        route.copied = 0;
        return ib::Direct::declined;
    }

    void recall(Route& route) noexcept;

    // ---- Sockets: link_sockets.cpp.

    void after_turn(Time now) noexcept;
    [[nodiscard]] Time doze(Time now) noexcept;
    [[nodiscard]] int descriptor() const noexcept { return poller_.get(); }

    /// Null if the station cannot be reached. It is not tried again until it is next asked for.
    Outlet* outlet_to(Station station) noexcept;

private:
    static constexpr unsigned burst = 64;

    unsigned aim_through_staging(const Route& route, Station station) noexcept;
    std::span<const Station> members_of(const IpAddress& group);
    void send_staged(std::uint32_t bytes) noexcept;
    void leave_outlet() noexcept;
    void read(Inlet& inlet) noexcept;
    void read_global(Inlet& inlet, Bytes record, std::uint32_t word) noexcept;
    void deliver(const Inlet& inlet, std::span<const ib::Packet> packets, std::uint32_t word,
                 const ibv_grh* grh) noexcept;

    ib::Direct copy_if_lent(Qp& qp, Route& route, const SendWqe& wqe, bool is_oldest) noexcept;
    void answer(const std::shared_ptr<Inlet>& inlet, const Note& question);

    void serve_sockets(Time now);
    bool watch(const Descriptor& socket, std::uint64_t tag, std::uint32_t events) noexcept;
    void unwatch(const Descriptor& socket) noexcept;
    void accept_inlets();
    [[nodiscard]] bool is_succeeding(const Inlet& inlet) const noexcept;
    void listen_to(const std::shared_ptr<Inlet>& inlet);
    void break_off(Inlet& inlet, std::string_view reason);
    void close_ended(std::span<const Station> lost);

    Worker& worker_;
    Device& device_;
    Counters& counters_;
    const Station station_;

    // Where packets go: straight into one ring, or else through `staged_` into each of `targets_`.
    Outlet* aimed_ = nullptr;
    Outlet* latest_ = nullptr;  ///< Saves a look-up.
    std::uint32_t traits_ = 0;
    unsigned sent_ = 0;
    std::vector<Outlet*> targets_;
    std::vector<Counter> drops_;  ///< Why each of the other targets gets nothing.

    std::vector<Inlet*> readable_;
    std::vector<Inlet*> successors_;  ///< From new owners of a LID, unread until the old owner's end has been told.
    Time next_serving_{};
    Time bells_sure_at_{};
    bool backlogged_ = false;  ///< Stations wait that we lacked the descriptors to accept.

    Descriptor listener_;
    Descriptor poller_;
    std::unordered_map<std::uint32_t, std::unique_ptr<Outlet>> outlets_;  ///< By station.
    std::unordered_map<int, std::shared_ptr<Inlet>> inlets_;              ///< By socket.

    struct {
        IpAddress address;
        Time read_at{};
        std::vector<Station> members;
    } group_;  ///< The one that was last sent to.

    std::array<std::byte, max_record> staged_{};
};

}  // namespace rpdk::shm
