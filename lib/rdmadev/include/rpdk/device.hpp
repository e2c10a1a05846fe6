#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <rpdk/address.hpp>
#include <rpdk/connection.hpp>
#include <rpdk/device_info.hpp>
#include <rpdk/domain.hpp>
#include <rpdk/error.hpp>
#include <rpdk/fast_path.hpp>
#include <rpdk/mad.hpp>
#include <rpdk/queues.hpp>

namespace rpdk {

namespace driver {
class Device;
}  // namespace driver

/// Events that verbs deliver on channels of their own.
inline constexpr auto event_completion = static_cast<ibv_event_type>(29);  ///< An armed CQ has a completion.
inline constexpr auto event_connection = static_cast<ibv_event_type>(30);  ///< Call Connection::update().
inline constexpr auto event_request = static_cast<ibv_event_type>(31);     ///< Drain Listener::next_request().

struct Event {
    ibv_event_type type{};
    std::uint32_t number = 0;  ///< Of the QP or the port that it is about.
    void* context = nullptr;   ///< Of the CQ, QP, SRQ, connection or listener that it is about.
};

struct PortChange {
    std::uint32_t set_capabilities = 0;  ///< ibv_port_cap_flags
    std::uint32_t clear_capabilities = 0;
    bool reset_violations = false;  ///< Zeroes qkey_viol_cntr and bad_pkey_cntr.
    std::optional<bool> enabled{};  ///< A disabled port is down, and neither sends nor receives.
};

struct CounterValue {
    std::string_view name{};
    std::uint64_t value = 0;
};

/// One thread's share of a device: its CQs, QPs, SRQs and timers. Nothing happens unless it is polled, by itself or
/// through one of its CQs, so keep polling for as long as peers rely on you. Worker 0 also serves address resolution,
/// connections and port events, and the other workers may depend on it for their packets.
class Worker {
public:
    /// One turn: receive, protocol, timers, transmit. Returns whether it found anything to do.
    bool poll() const noexcept { return object_->poll(); }

    /// For a thread that would rather sleep than spin, once poll() has returned false. The worker needs no turn
    /// before the time returned, unless descriptor() becomes readable or the program uses the device.
    [[nodiscard]] Time doze() const noexcept;

    /// After doze(), it becomes readable when a packet arrives. It is -1 on a device that cannot tell, such as `roce`:
    /// packets then wait for as long as the thread sleeps.
    [[nodiscard]] int descriptor() const noexcept;

    Result<CompletionQueue> create_cq(std::uint32_t depth, void* context = nullptr) const;

private:
    friend struct internal::Access;
    std::shared_ptr<fast_path::Worker> object_;
};

/// A reference to an open device; copies name the same one. It may be used from any thread. The device closes when
/// the last reference and the last object made from it are gone.
class Device {
public:
    /// Opens a device that needs no EAL, such as "rdma_shm0", from the text of a --vdev argument. It has one worker
    /// unless that says otherwise. Eal opens any device.
    static Result<Device> open(std::string_view specification);

    [[nodiscard]] const DeviceInfo& info() const noexcept;
    [[nodiscard]] bool has(Capability capability) const noexcept { return info().capabilities.has(capability); }

    Result<ibv_port_attr> query_port(std::uint8_t port = 1) const;
    Result<> modify_port(std::uint8_t port, const PortChange& change) const;
    Result<ibv_gid_entry> query_gid(std::uint8_t port, std::uint32_t index) const;
    Result<std::uint16_t> query_pkey(std::uint8_t port, std::uint32_t index) const;

    /// The path to an address or a multicast group, for an address handle or a QP that is connected by hand.
    Result<ibv_ah_attr> path_to(const IpAddress& destination) const;

    /// The path back to the sender of a datagram, from its completion and the first grh_bytes of its buffer.
    Result<ibv_ah_attr> reply_path(std::uint8_t port, const ibv_wc& completion,
                                   std::span<const std::byte, grh_bytes> grh) const;

    /// `index` is below DeviceInfo::workers, which by default is the number of lcores.
    Result<Worker> worker(unsigned index = 0) const;

    Result<ProtectionDomain> create_pd() const;

    /// The path that a connection to `peer` would take, and its own endpoint: `local`, with what is unspecified chosen.
    /// For datagrams, `peer` may be a multicast group.
    Result<Location> locate(const Endpoint& peer, ServiceSpace space = ServiceSpace::connection,
                            const Endpoint& local = {}) const;

    /// An unspecified address stands for all of the device's, and port 0 picks a free port.
    Result<Reservation> reserve(const Endpoint& local, ServiceSpace space = ServiceSpace::connection) const;

    /// Given an endpoint, it reserves that for connections first.
    Result<Listener> listen(const Endpoint& local, const ListenOptions& options = {}) const;
    Result<Listener> listen_at(const Reservation& reservation, const ListenOptions& options = {}) const;

    /// Starts to connect an RC QP that is in RESET or INIT, and leaves it in INIT.
    Result<Connection> connect(QueuePair& qp, const Endpoint& peer, const ConnectionOptions& options = {}) const;

    /// The same for a QP that the program drives: the connection stops in `replied`.
    Result<Connection> connect(const QpName& qp, const Endpoint& peer, const ConnectionOptions& options = {}) const;

    /// Asks whoever listens at a port of ServiceSpace::datagram for the UD QP that serves it.
    Result<Connection> look_up(const Endpoint& peer, const ConnectionOptions& options = {}) const;

    /// A port has one agent for each class; that of the connection manager, 7, is taken.
    Result<MadAgent> open_mad_agent(std::uint8_t port, std::uint8_t management_class) const;

    /// The oldest event not yet taken. None is lost, but an object's repeats of one type merge while they wait, and
    /// its events go when it is destroyed.
    [[nodiscard]] std::optional<Event> next_event() const;

    /// Whether that may give one. It takes no lock, so it suits a polling loop.
    [[nodiscard]] bool has_events() const noexcept;

    /// Totals since the device opened, with a counter for each cause of a drop or a retry.
    [[nodiscard]] std::vector<CounterValue> counters() const;

private:
    friend struct internal::Access;
    std::shared_ptr<driver::Device> object_;
};

}  // namespace rpdk
