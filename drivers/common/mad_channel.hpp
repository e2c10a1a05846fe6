#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "ib/mad.hpp"
#include "rdmadev/driver_queues.hpp"

namespace rpdk {

/// Moves management datagrams through a port's QP1, on any driver. Use it on worker 0, except for send().
/// It is not thread-safe.
class MadChannel {
public:
    class Client {
    public:
        /// `mad.path` leads back to the sender.
        virtual void take(const Mad& mad, Time now) = 0;
        virtual void undeliverable(const Mad& mad, Time now) = 0;

    protected:
        ~Client() = default;
    };

    MadChannel(driver::Device& device, std::uint8_t port, Client& client, Counters& counters)
        : device_{device}, port_{port}, client_{client}, counters_{counters}, slots_(receive_depth + send_depth) {}

    Result<> open();

    /// Queues it for the next poll. False, and counted, if too many wait.
    bool send(const Mad& mad);

    [[nodiscard]] bool has_unsent() const noexcept { return waiting_ != 0; }

    /// Hands the client all that has arrived so far.
    void drain(Time now);

    /// Returns when to call again, if no datagram arrives or is queued sooner.
    Time poll(Time now);

private:
    static constexpr std::uint32_t receive_depth = 256;
    static constexpr std::uint32_t send_depth = 64;
    static constexpr std::uint32_t burst = 64;
    static constexpr std::size_t max_waiting = 16384;
    static constexpr std::size_t max_unresolved = 64;  ///< For one destination.
    static constexpr std::size_t max_handles = 256;

    struct Slot {
        std::array<std::byte, grh_bytes> grh;
        std::array<std::byte, mad_bytes> mad;
    };

    /// The datagrams for one destination wait together, so that one that is slow to resolve holds up no other.
    struct Peer {
        std::unique_ptr<driver::Ah> handle;
        std::deque<Mad> waiting;
        Time used_at{};
    };

    using PeerKey = std::tuple<IpAddress, std::uint16_t, std::uint8_t, std::uint8_t, std::uint8_t>;

    bool take_completions(Time now);
    void take_datagram(const ibv_wc& completion, Time now);
    void post_receive(std::uint32_t slot);
    void transmit(Peer& peer, Time now);
    void give_up(Peer& peer, Time now);
    [[nodiscard]] ibv_sge entry_for(Bytes bytes) const noexcept;

    driver::Device& device_;
    std::uint8_t port_;
    Client& client_;
    Counters& counters_;

    std::vector<Slot> slots_;  ///< For receives, then for sends.
    std::unique_ptr<driver::Pd> domain_;
    std::unique_ptr<driver::Mr> region_;
    std::unique_ptr<driver::Cq> cq_;
    std::map<PeerKey, Peer> peers_;
    std::unique_ptr<driver::Qp> qp_;
    std::size_t waiting_ = 0;
    std::uint32_t posted_ = 0;
    std::uint32_t completed_ = 0;
};

}  // namespace rpdk
