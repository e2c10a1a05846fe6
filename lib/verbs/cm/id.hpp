#pragma once

#include <rdma/rdma_cma.h>

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "verbs/objects.hpp"

// The objects of librdmacm. As on Linux, a connection knows its QP only by number, and the QP is moved by plain verbs
// on the program's threads. Locks are taken in this order: the library's, an engine, an id's mail.
namespace rpdk::verbs::cm {

class Id;

/// An open device, and the domain for ids that are given none.
struct Adapter {
    std::unique_ptr<ibv_context, decltype(&ibv_close_device)> context;
    Engine& engine;
    ibv_pd* pd = nullptr;
};

/// All that one process has. It lasts as long as the process, and a forked child makes its own.
struct Library {
    /// Opens every device, the first time.
    static Result<Library*> open();

    /// Null if this process has not opened it.
    [[nodiscard]] static Library* current() noexcept;

    std::list<Adapter> adapters;  ///< Never empty, and never changed.
    std::mutex mutex;             ///< Guards the ids. It is not held while a call waits.
    std::unordered_map<const rdma_cm_id*, std::shared_ptr<Id>> ids;
    const Library* inherited = nullptr;  ///< Keeps the parent's within a leak checker's sight.
};

/// An id's port on one device. That device's engine guards it.
struct Binding final : Subscriber {
    Binding(Id& owner, Adapter& device, Reservation reserved)
        : id{owner}, adapter{device}, reservation{std::move(reserved)} {}

    /// Announces the listener's next request. Only one is announced at a time, so the rest count against the backlog.
    void on_event(const Event& event) override;

    Id& id;
    Adapter& adapter;
    Reservation reservation;
    Listener listener;
    Connection announced;
};

/// An event, and what it points to.
struct Notice : rdma_cm_event {
    void carry(std::span<const std::byte> private_data);

    std::shared_ptr<Id> subject;  ///< For a request, the listening id.
    Binding* binding = nullptr;   ///< Where a request waits.
    std::vector<std::byte> data;
    std::thread::id holder;
};

/// Its ids and the threads that wait on it keep it, so the program may destroy it at any time.
struct Channel : rdma_event_channel, std::enable_shared_from_this<Channel> {
    static Result<std::shared_ptr<Channel>> create();

    /// It belongs to the first process that uses it, since a forked child shares its descriptor but not its events.
    Result<> claim();

    std::atomic<int> owner{-1};  ///< A fork_generation().
    Mailbox<std::unique_ptr<Notice>> notices;
    std::shared_ptr<Channel> programs_share;
};

struct Membership {
    IpAddress group;
    std::uint16_t lid = 0;
    bool send_only = false;
    bool attached = false;
};

class Id final : public rdma_cm_id, public Subscriber, public std::enable_shared_from_this<Id> {
public:
    enum class Stage : std::uint8_t {
        idle,
        bound,
        listening,
        addressed,
        routed,
        connecting,
        requested,
        accepted,
        destroyed
    };

    /// With the library's mutex held, as is all below unless it says otherwise. Without a channel it is synchronous.
    static Result<Id*> create(Library& library, rdma_event_channel* channel, void* context, rdma_port_space port_space,
                              ibv_qp_type type);

    explicit Id(Library& owner) noexcept : rdma_cm_id{}, library{owner} {}

    [[nodiscard]] bool is_datagram() const noexcept { return qp_type == IBV_QPT_UD; }
    [[nodiscard]] ServiceSpace space() const noexcept {
        return is_datagram() ? ServiceSpace::datagram : ServiceSpace::connection;
    }

    /// EINVAL unless it has come just so far.
    Result<> require(Stage needed) const;
    Result<> require_device() const;

    // ---- Addresses: these fill in what the program reads.

    void use(Adapter& device);
    void show_endpoints(const Endpoint& local, const Endpoint& peer, bool as_v4);
    void show_path(const ibv_ah_attr& path, ibv_mtu mtu);
    void show_route();
    Result<> bind(const sockaddr* address);
    void unbind();

    // ---- Events.

    /// These two may be called with only an engine held.
    [[nodiscard]] std::unique_ptr<Notice> notice(rdma_cm_event_type type, int status = 0);
    void post(std::unique_ptr<Notice> notice);

    /// Its waiting events go too. Without a channel it becomes synchronous.
    Result<> move_to(rdma_event_channel* next);
    void drop_events(const std::function<bool(const Notice&)>& matches);

    /// These need no lock. The wait is for other threads to acknowledge, and gives up after a second.
    void hold(Notice& taken);
    void release(const Notice& acknowledged);
    void await_acknowledgements();

    // ---- The connection.

    /// With the engine held: posts what has become of it.
    void on_event(const Event& event) override;

    /// What the program's thread does as it takes an event, which it may change.
    Result<> take_request(Notice& request);
    void take_response(Notice& response);
    void take_join(Notice& join);

    // ---- Its QP.

    Result<QpChange> qp_change(ibv_qp_state state);
    Result<> move_qp(ibv_qp_state state, const ConnectionOptions& limits = {.responder_resources = UINT8_MAX,
                                                                            .initiator_depth = UINT8_MAX});
    void flush_qp();
    void detach(Membership& membership);

    Library& library;
    Adapter* adapter = nullptr;
    Stage stage = Stage::idle;
    bool synchronous = false;
    bool disconnect_taken = false;
    bool peer_retries_forever = false;  ///< When we have no receive. It is false until we have told it so.
    std::uint8_t traffic_class = 0;
    std::optional<std::uint8_t> ack_timeout;
    std::optional<ibv_qp_init_attr> request_qp;  ///< From rdma_create_ep(), for rdma_get_request().
    std::list<Binding> bindings;
    std::vector<Membership> memberships;

    // The engine guards these.
    Connection connection;
    ConnectionState reported = ConnectionState::requested;
    bool silent = false;  ///< The program has had the connection's last event.

private:
    void announce(ConnectionState before);

    ibv_sa_path_rec path_record_{};
    std::mutex mail_mutex_;
    std::shared_ptr<Channel> mail_;
    std::vector<std::thread::id> holders_;
};

enum class Outcome : std::uint8_t { finished, event_follows };

/// Runs `body` under the library's mutex; then a synchronous id waits for the event, if one follows. Zero or -1.
int call_on(std::string_view call, rdma_cm_id* id, const std::function<Result<Outcome>(Id&)>& body);

/// Leaves a synchronous id's next event in `id.event`. Zero, or -1 if that tells of a failure.
int await_event(Id& id, Channel& channel);

Result<Endpoint> endpoint_of(const sockaddr* address);

/// From a verb that returns an errno, and has logged its own reason.
inline Result<> verb_status(int code, std::string_view verb) {
    return code == 0 ? Result<>{} : system_failure(code, verb);
}

template <class Object>
Result<Object*> verb_object(Object* made, std::string_view verb) {
    return made != nullptr ? Result<Object*>{made} : system_failure(errno, verb);
}

}  // namespace rpdk::verbs::cm
