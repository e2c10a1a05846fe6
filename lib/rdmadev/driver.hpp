#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <rpdk/device.hpp>

#include "base/bytes.hpp"
#include "rdmadev/counters.hpp"
#include "rdmadev/events.hpp"

/// What a driver implements. The public API has checked capabilities, limits and flags before any of it is called,
/// so an operation that a driver does not report needs no override. Queues are in driver_queues.hpp.
namespace rpdk::driver {

class Connection;
class Cq;
class Listener;
class MadAgent;
class Pd;
class Qp;
class Reservation;
class Srq;
class Worker;
struct QpSetup;

template <class T>
using Created = Result<std::unique_ptr<T>>;

[[nodiscard]] Failure not_implemented();

/// Drivers refer to an object's parents by plain reference; the public API keeps them alive through this.
class Object {
public:
    Object() = default;
    Object(const Object&) = delete;
    Object& operator=(const Object&) = delete;
    virtual ~Object() = default;

    std::vector<std::shared_ptr<const void>> parents;
};

/// The QP at our end of a connection. Only if it is `managed` does the driver take it through its states.
struct ConnectingQp {
    QpName name{};
    std::shared_ptr<Qp> managed{};
};

class Device : public Object {
public:
    explicit Device(DeviceInfo description) : info{std::move(description)} {}

    [[nodiscard]] virtual ibv_port_attr query_port(std::uint8_t port) = 0;
    virtual Result<> modify_port(std::uint8_t /*port*/, const PortChange& /*change*/) { return not_implemented(); }
    [[nodiscard]] virtual std::span<const ibv_gid_entry> gids(std::uint8_t port) const = 0;
    [[nodiscard]] virtual std::span<const std::uint16_t> pkeys(std::uint8_t port) const;
    virtual Result<ibv_ah_attr> path_to(const IpAddress& /*destination*/) const { return not_implemented(); }

    virtual Worker& worker(unsigned index) = 0;
    virtual Created<Pd> create_pd() = 0;

    virtual Result<Location> locate(const Endpoint& peer, ServiceSpace space, const Endpoint& local) = 0;
    virtual Created<Reservation> reserve(const Endpoint& local, ServiceSpace space) = 0;
    virtual Created<Connection> connect(const ConnectingQp& qp, const Endpoint& peer, ServiceSpace space,
                                        const ConnectionOptions& options) = 0;
    virtual Created<MadAgent> open_mad_agent(std::uint8_t port, std::uint8_t management_class);

    [[nodiscard]] virtual std::uint64_t counter(Counter counter) const = 0;

    /// EOPNOTSUPP, naming the device and what it lacks.
    Result<> require(Capability capability) const;

    const DeviceInfo info;
    EventQueue events;
};

class Worker : public fast_path::Worker {
public:
    explicit Worker(Device& owner) noexcept : device{owner} {}
    virtual ~Worker() = default;

    virtual Created<Cq> create_cq(std::uint32_t depth, void* context) = 0;
    [[nodiscard]] virtual Time doze() noexcept { return Clock::now(); }
    [[nodiscard]] virtual int descriptor() const noexcept { return -1; }

    Device& device;
};

/// The memory of a region, and what may be done to it.
struct RegionSetup {
    enum class Kind : std::uint8_t { contiguous, page_list, dma, fast };

    Kind kind = Kind::contiguous;
    unsigned access = 0;
    std::uint64_t address = 0;  ///< What requests call the first byte.
    std::uint64_t length = 0;
    std::byte* memory = nullptr;          ///< contiguous
    std::span<std::byte* const> pages{};  ///< page_list; only valid during the call
    std::uint32_t page_size = 0;          ///< page_list
    std::uint32_t max_pages = 0;          ///< fast
};

class Mr : public Object {
public:
    Mr(Pd& domain, const RegionSetup& memory) noexcept : pd{&domain}, setup{memory} {}

    /// Takes on the new domain and memory, and sets the keys. The caller updates `pd` and `setup`.
    virtual Result<> reregister(Pd& /*domain*/, const RegionSetup& /*memory*/) { return not_implemented(); }

    Pd* pd;
    RegionSetup setup;
    std::uint32_t local_key = 0;
    std::uint32_t remote_key = 0;
};

class Mw : public Object {
public:
    explicit Mw(ibv_mw_type window_type) noexcept : type{window_type} {}

    const ibv_mw_type type;
    std::uint32_t key = 0;
};

enum class Reachability : std::uint8_t { reachable, resolving, unreachable };

class Ah : public Object {
public:
    Ah(Device& owner, const ibv_ah_attr& destination) noexcept : device{owner}, path{destination} {}

    /// The caller updates `path`.
    virtual Result<> modify(const ibv_ah_attr& /*destination*/) { return not_implemented(); }

    /// Whether the next hop's link address is known. Creating a handle starts the search, and does not wait for it.
    [[nodiscard]] virtual Reachability reachability() const noexcept = 0;

    Device& device;
    ibv_ah_attr path;
    std::uint32_t handle = 0;  ///< What requests name it by.
};

class Pd : public Object {
public:
    explicit Pd(Device& owner) noexcept : device{owner} {}

    virtual Created<Mr> register_memory(const RegionSetup& setup) = 0;
    virtual Created<Mw> allocate_window(ibv_mw_type /*type*/) { return not_implemented(); }
    virtual Created<Ah> create_ah(const ibv_ah_attr& /*path*/) { return not_implemented(); }
    virtual Created<Srq> create_srq(Worker& worker, const SrqConfig& config);
    virtual Created<Qp> create_qp(const QpSetup& setup) = 0;

    Device& device;
};

/// The driver, not the caller, moves a managed QP through its states. On iWARP connecting and moving cannot be told
/// apart, so there it finds a named QP by its number and moves that too.
class Connection : public Object {
public:
    explicit Connection(Device& owner) noexcept : device{owner}, events{owner.events, nullptr} {}

    virtual ConnectionState update() = 0;
    virtual Result<> accept(const ConnectingQp& qp, const ConnectionOptions& options) = 0;
    virtual Result<> reject(Bytes data) = 0;
    virtual Result<QpChange> qp_change(ibv_qp_state next) = 0;
    virtual Result<> establish() = 0;
    virtual void disconnect() = 0;

    Device& device;
    EventSource events;
    Worker* worker = nullptr;
    ServiceSpace space = ServiceSpace::connection;
    ConnectionState state = ConnectionState::requested;
    Duration timeout{};
    Endpoint local;
    Endpoint peer;
    std::vector<std::byte> private_data;
    QpOffer peer_offer;
    ConnectionTerms terms;
    Error error;
    std::uint16_t reject_reason = 0;
    bool time_wait = false;
};

class Reservation : public Object {
public:
    Reservation(Device& owner, const Endpoint& endpoint) noexcept : device{owner}, local{endpoint} {}

    virtual Created<Listener> listen(const ListenOptions& options) = 0;

    Device& device;
    const Endpoint local;
};

class Listener : public Object {
public:
    /// Null if none is waiting.
    virtual std::unique_ptr<Connection> next_request() = 0;

    Endpoint local;
};

class MadAgent : public Object {
public:
    MadAgent(Device& owner, std::uint8_t port_number) noexcept : device{owner}, port{port_number} {}

    virtual Result<> send(const Mad& mad) = 0;
    virtual std::optional<Mad> receive() = 0;

    Device& device;
    const std::uint8_t port;
};

}  // namespace rpdk::driver
