#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "base/list.hpp"
#include "verbs/engine.hpp"
#include "verbs/failures.hpp"
#include "verbs/mailbox.hpp"

// Each object of verbs is its C structure, which the header's inline functions read, and a native owner.
namespace rpdk::verbs {

class Object;

struct Context : verbs_context {
    explicit Context(Engine& owner) noexcept : verbs_context{}, engine{owner} {}

    Engine& engine;
    Mailbox<ibv_async_event> events;
    List<Object> objects;  ///< Oldest first. Closing the context destroys what is left. The engine guards it.
};

inline Context& shim_of(ibv_context* context) noexcept { return static_cast<Context&>(*verbs_get_ctx(context)); }

/// What verbs asks of every object: it cannot go while others use it, nor while the program holds an event about it.
class Object : public Subscriber {
public:
    explicit Object(Context& context) noexcept : home{context}, engine{context.engine} {}
    Object(const Object&) = delete;
    Object& operator=(const Object&) = delete;
    virtual ~Object() = default;

    /// With the engine held: hands a finished object to its context, and so to the program.
    template <class Derived>
    static Derived* publish(std::unique_ptr<Derived> object, std::initializer_list<Object*> parents) {
        object->use(parents);
        object->home.objects.push_back(object->node_);
        return object.release();
    }

    /// With the engine held: it now depends on these instead. Null stands for none.
    void use(std::initializer_list<Object*> parents);

    /// Zero or an errno. Unless that is EBUSY, the object is gone.
    int destroy(std::string_view call);

    /// With the engine held: lets go of the native object, and of the events that the program has not taken.
    void retire();

    void on_event(const Event& /*event*/) override {}

    /// The context to give its native object.
    [[nodiscard]] void* subscriber() noexcept { return static_cast<Subscriber*>(this); }

    Context& home;
    Engine& engine;
    std::atomic<int> unacknowledged{0};  ///< Events. A program that acknowledges too many takes it below zero.

protected:
    virtual void release_native() = 0;

private:
    std::vector<Object*> parents_;
    unsigned users_ = 0;
    ListNode<Object> node_{this};
};

template <class Base, class Native>
struct Wrapper : Base, Object {
    explicit Wrapper(Context& owner) noexcept : Base{}, Object{owner} {}
    void release_native() override { native.reset(); }

    Native native;
};

using Pd = Wrapper<ibv_pd, ProtectionDomain>;
using Mr = Wrapper<ibv_mr, MemoryRegion>;
using Mw = Wrapper<ibv_mw, MemoryWindow>;
using Ah = Wrapper<ibv_ah, AddressHandle>;

struct Cq;

struct CompletionChannel : ibv_comp_channel {
    explicit CompletionChannel(Engine& owner) noexcept : ibv_comp_channel{}, engine{owner} {}

    Engine& engine;
    Mailbox<Cq*> events;
};

struct Cq final : Wrapper<ibv_cq_ex, CompletionQueue> {
    using Wrapper::Wrapper;
    void on_event(const Event& event) override;
    void release_native() override;

    bool has_roce_datagrams = false;
    SpinLock polling;  ///< From ibv_start_poll() to ibv_end_poll().
    ibv_wc current{};
};

struct Srq final : Wrapper<ibv_srq, SharedReceiveQueue> {
    using Wrapper::Wrapper;
    void on_event(const Event& event) override;
};

/// The requests between ibv_wr_start() and ibv_wr_complete(). They wait here so that the engine need not be held
/// meanwhile, since the program may call other verbs.
struct Batch {
    struct Item {
        SendRequest request;
        std::uint32_t first_entry = 0;  ///< In `entries`; for an inline request, its first byte in `bytes`.
        std::uint32_t count = 0;
    };

    SpinLock lock;
    std::vector<Item> items;
    std::vector<ibv_sge> entries;
    std::vector<std::byte> bytes;
    std::vector<BindRequest> binds;
    int error = 0;
};

struct Qp final : Wrapper<ibv_qp_ex, QueuePair> {
    using Wrapper::Wrapper;
    void on_event(const Event& event) override;

    void release_native() override;

    /// After a reset or its end. Adapters' libraries do so, and programs free what those completions name.
    void forget_completions() const noexcept;

    /// With the engine held, after anything that may have moved the QP: programs read the state from its structure.
    void show_state() noexcept { qp_base.state = native.state(); }

    ibv_qp_cap cap{};
    bool signal_all = false;
    std::unique_ptr<Batch> batch;  ///< Only if it was created for the ibv_wr_* calls.
};

inline Pd& shim_of(ibv_pd* pd) noexcept { return static_cast<Pd&>(*pd); }
inline Mr& shim_of(ibv_mr* mr) noexcept { return static_cast<Mr&>(*mr); }
inline Mw& shim_of(ibv_mw* mw) noexcept { return static_cast<Mw&>(*mw); }
inline Ah& shim_of(ibv_ah* ah) noexcept { return static_cast<Ah&>(*ah); }
inline Srq& shim_of(ibv_srq* srq) noexcept { return static_cast<Srq&>(*srq); }
inline Cq& shim_of(ibv_cq_ex* cq) noexcept { return static_cast<Cq&>(*cq); }
inline Cq& shim_of(ibv_cq* cq) noexcept { return shim_of(reinterpret_cast<ibv_cq_ex*>(cq)); }
inline Qp& shim_of(ibv_qp_ex* qp) noexcept { return static_cast<Qp&>(*qp); }
inline Qp& shim_of(ibv_qp* qp) noexcept { return shim_of(reinterpret_cast<ibv_qp_ex*>(qp)); }

/// Null for an event about a port or the device.
Object* subject_of(const ibv_async_event& event) noexcept;

/// Runs a control operation with the engine held. It fails in a forked child.
template <class Body>
auto under_control(Engine& engine, Body body) -> decltype(body()) {
    RPDK_TRY(engine.check_own());
    const Engine::Control control{engine};
    return body();
}

/// A new object that depends on `parents`, which `make` fills in with the engine held. Null on failure.
template <class Made, class Make>
Made* create(std::string_view call, ibv_context* context, std::initializer_list<Object*> parents, Make make) {
    return pointer_from(call, [&] {
        return under_control(shim_of(context).engine, [&]() -> Result<Made*> {
            auto object = std::make_unique<Made>(shim_of(context));
            RPDK_TRY(make(*object));
            return Object::publish(std::move(object), parents);
        });
    });
}

/// Zero or an errno, from a change to an object.
template <class Body>
int control(std::string_view call, const Object& object, Body body) {
    return status_of(call, [&] { return under_control(object.engine, body); });
}

// Each part of the shim fills in its own entries of a new context's tables.
void add_memory_calls(verbs_context& calls);
void add_cq_calls(verbs_context& calls);
void add_qp_calls(verbs_context& calls);
void add_posting_calls(verbs_context& calls);
void add_batch_calls(ibv_qp_ex& qp);

}  // namespace rpdk::verbs
