#include "verbs/objects.hpp"

#include <thread>

namespace rpdk::verbs {
namespace {

using namespace std::chrono_literals;

/// libibverbs waits for ever, which hangs the programs that forget to acknowledge.
constexpr Duration acknowledgement_limit = 1s;

}  // namespace

void Object::use(std::initializer_list<Object*> parents) {
    std::vector<Object*> next{parents};
    std::erase(next, nullptr);
    for (Object* const parent : next) { ++parent->users_; }
    for (Object* const parent : std::exchange(parents_, std::move(next))) { --parent->users_; }
}

void Object::retire() {
    release_native();
    node_.unlink();
    home.events.withdraw([this](const ibv_async_event& event) { return subject_of(event) == this; });
}

int Object::destroy(std::string_view call) {
    if (engine.inherited()) { return 0; }
    const Uncancellable uncancellable;
    const int status = control(call, *this, [this]() -> Result<> {
        if (users_ != 0) { return fail(std::errc::device_or_resource_busy, "other objects still use it"); }
        retire();
        use({});
        return {};
    });
    if (status != 0) { return status; }

    for (const Time deadline = Clock::now() + acknowledgement_limit; unacknowledged > 0;) {
        if (Clock::now() > deadline) {
            // The program may still come to acknowledge, so the structure stays until its context closes.
            report(call, invalid("the program has not acknowledged all of the object's events").value());
            const Engine::Turn turn{engine};
            home.objects.push_back(node_);
            return 0;
        }
        std::this_thread::sleep_for(100us);
    }
    delete this;
    return 0;
}

Object* subject_of(const ibv_async_event& event) noexcept {
    switch (event.event_type) {
        case IBV_EVENT_CQ_ERR: return &shim_of(event.element.cq);
        case IBV_EVENT_SRQ_ERR:
        case IBV_EVENT_SRQ_LIMIT_REACHED: return &shim_of(event.element.srq);
        case IBV_EVENT_QP_FATAL:
        case IBV_EVENT_QP_REQ_ERR:
        case IBV_EVENT_QP_ACCESS_ERR:
        case IBV_EVENT_COMM_EST:
        case IBV_EVENT_SQ_DRAINED:
        case IBV_EVENT_QP_LAST_WQE_REACHED: return &shim_of(event.element.qp);
        default: return nullptr;
    }
}

void Qp::on_event(const Event& event) {
    show_state();
    home.events.put({{.qp = &qp_base}, event.type});
}

void Qp::release_native() {
    if (!native) { return; }
    native.reset();
    forget_completions();
}

void Qp::forget_completions() const noexcept {
    for (ibv_cq* const cq : {qp_base.send_cq, qp_base.recv_cq}) {
        // A context that is closing has let go of the CQ first.
        if (shim_of(cq).native) { shim_of(cq).native.forget(qp_base.qp_num); }
    }
}

void Srq::on_event(const Event& event) { home.events.put({{.srq = this}, event.type}); }

void Cq::on_event(const Event& event) {
    if (event.type != event_completion) { return home.events.put({{.cq = ibv_cq_ex_to_cq(this)}, event.type}); }
    if (channel != nullptr) { static_cast<CompletionChannel*>(channel)->events.put(this); }
}

void Cq::release_native() {
    // A context that is closing may come here a second time, when the channel has gone.
    if (!native) { return; }
    native.reset();
    if (channel == nullptr) { return; }
    static_cast<CompletionChannel*>(channel)->events.withdraw([this](const Cq* cq) { return cq == this; });
    --std::atomic_ref{channel->refcnt};
}

extern "C" {

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
    if (shim_of(context).engine.inherited()) { return with_errno(EIO), -1; }
    const auto taken = shim_of(context).events.take([](const ibv_async_event& each) {
        if (Object* const subject = subject_of(each)) { ++subject->unacknowledged; }
    });
    if (taken) { *event = *taken; }
    return taken ? 0 : -1;
}

void ibv_ack_async_event(ibv_async_event* event) {
    if (Object* const subject = subject_of(*event)) { --subject->unacknowledged; }
}

}  // extern "C"
}  // namespace rpdk::verbs
