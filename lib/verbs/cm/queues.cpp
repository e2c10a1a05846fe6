// The queues that an id makes and moves for the program, and endpoints, which are ids that come with them.

#include <rdma/rdma_verbs.h>

#include <algorithm>
#include <cstring>

#include "verbs/cm/id.hpp"

namespace rpdk::verbs::cm {
namespace {

constexpr int resolve_timeout_ms = 2000;
constexpr std::uint8_t longest_rnr_delay = 0;  ///< 655 ms.

Result<QpChange> datagram_change(ibv_qp_state state, std::uint8_t port) {
    QpChange change{.mask = IBV_QP_STATE};
    change.attributes.qp_state = state;
    change.attributes.port_num = port;
    change.attributes.qkey = RDMA_UDP_QKEY;
    switch (state) {
        case IBV_QPS_INIT: change.mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY; return change;
        case IBV_QPS_RTR: return change;
        case IBV_QPS_RTS: change.mask |= IBV_QP_SQ_PSN; return change;
        default: return invalid("there are attributes only for INIT, RTR and RTS");
    }
}

/// Fills in a CQ that the program left out, with the id's own.
Result<> supply_cq(rdma_cm_id& id, ibv_cq*& wanted, std::uint32_t depth, ibv_cq*& cq, ibv_comp_channel*& channel) {
    if (wanted != nullptr) { return {}; }
    channel = RPDK_TRY(verb_object(ibv_create_comp_channel(id.verbs), "ibv_create_comp_channel"));
    const auto entries = static_cast<int>(std::clamp<std::uint32_t>(depth, 1, INT32_MAX));
    wanted = cq = RPDK_TRY(verb_object(ibv_create_cq(id.verbs, entries, &id, channel, 0), "ibv_create_cq"));
    return {};
}

/// Destroying a queue waits for its events to be acknowledged, so it is best done without the library's mutex.
struct TakenQueues {
    static TakenQueues from(Id& id) {
        for (Membership& membership : id.memberships) { id.detach(membership); }
        return {std::exchange(id.qp, nullptr),
                {std::exchange(id.send_cq, nullptr), std::exchange(id.recv_cq, nullptr)},
                {std::exchange(id.send_cq_channel, nullptr), std::exchange(id.recv_cq_channel, nullptr)}};
    }

    void destroy() const {
        if (qp != nullptr) { ibv_destroy_qp(qp); }
        for (ibv_cq* const cq : cqs) {
            if (cq != nullptr) { ibv_destroy_cq(cq); }
        }
        for (ibv_comp_channel* const channel : channels) {
            if (channel != nullptr) { ibv_destroy_comp_channel(channel); }
        }
    }

    ibv_qp* qp = nullptr;
    std::array<ibv_cq*, 2> cqs{};
    std::array<ibv_comp_channel*, 2> channels{};
};

/// Leaves what it has made in the id, also when it fails.
Result<> create_qp(Id& id, ibv_qp_init_attr_ex& attributes) {
    if (attributes.srq == nullptr) { attributes.srq = id.srq; }
    ibv_srq_attr receives{.max_wr = attributes.cap.max_recv_wr, .max_sge = 0, .srq_limit = 0};
    if (attributes.srq != nullptr) { RPDK_TRY(verb_status(ibv_query_srq(attributes.srq, &receives), "ibv_query_srq")); }
    RPDK_TRY(supply_cq(id, attributes.send_cq, attributes.cap.max_send_wr, id.send_cq, id.send_cq_channel));
    RPDK_TRY(supply_cq(id, attributes.recv_cq, receives.max_wr, id.recv_cq, id.recv_cq_channel));
    id.qp = RPDK_TRY(verb_object(ibv_create_qp_ex(id.verbs, &attributes), "ibv_create_qp"));
    RPDK_TRY(id.move_qp(IBV_QPS_INIT));
    if (id.is_datagram()) {
        RPDK_TRY(id.move_qp(IBV_QPS_RTR));
        RPDK_TRY(id.move_qp(IBV_QPS_RTS));
    }
    id.pd = id.qp->pd;
    return {};
}

/// Gives extended attributes the id's domain, unless they have one.
template <class Attributes>
Result<> supply_pd(const Id& id, Attributes* attributes, std::uint32_t pd_bit) {
    RPDK_TRY(id.require_device());
    if (attributes == nullptr) { return invalid("the attributes are missing"); }
    if ((attributes->comp_mask & pd_bit) == 0 || attributes->pd == nullptr) { attributes->pd = id.pd; }
    attributes->comp_mask |= pd_bit;
    if (attributes->pd->context == id.verbs) { return {}; }
    return invalid("the domain is of another context than the id", "allocate it from id->verbs");
}

/// Plain attributes are the start of the extended ones, and get back what `create` changes.
template <class Extended, class Plain>
int create_by_extending(int (*create)(rdma_cm_id*, Extended*), rdma_cm_id* id, Plain* plain, ibv_pd* pd,
                        std::uint32_t comp_mask) {
    if (plain == nullptr) { return create(id, nullptr); }
    constexpr std::size_t common = offsetof(Extended, comp_mask);
    static_assert(common <= sizeof(Plain));
    Extended extended{};
    std::memcpy(&extended, plain, common);
    extended.comp_mask = comp_mask;
    extended.pd = pd;
    if (create(id, &extended) != 0) { return -1; }
    std::memcpy(plain, &extended, common);
    return 0;
}

bool set_up_endpoint(Id& id, const rdma_addrinfo& info, ibv_pd* pd, ibv_qp_init_attr* attributes) {
    if (info.ai_qp_type != 0) { id.qp_type = static_cast<ibv_qp_type>(info.ai_qp_type); }
    if (attributes != nullptr) { attributes->qp_type = id.qp_type; }
    if ((info.ai_flags & RAI_PASSIVE) != 0) {
        id.pd = pd;
        if (attributes != nullptr) { id.request_qp = *attributes; }
        return rdma_bind_addr(&id, info.ai_src_addr) == 0;
    }
    return rdma_resolve_addr(&id, info.ai_src_addr, info.ai_dst_addr, resolve_timeout_ms) == 0 &&
           rdma_resolve_route(&id, resolve_timeout_ms) == 0 &&
           (attributes == nullptr || rdma_create_qp(&id, pd, attributes) == 0);
}

int abandon(rdma_cm_id* endpoint) {
    const int cause = errno;
    rdma_destroy_ep(endpoint);
    errno = cause;
    return -1;
}

}  // namespace

Result<QpChange> Id::qp_change(ibv_qp_state state) {
    RPDK_TRY(require_device());
    if (is_datagram()) { return datagram_change(state, port_num); }
    if (state == IBV_QPS_INIT) { return QpChange::to_init(port_num); }
    if (!connection) { return invalid("until there is a peer, there are attributes only for INIT"); }
    QpChange change = RPDK_TRY(under_control(adapter->engine, [&] { return connection.qp_change(state); }));
    // A program that counts its retries has chosen their number for Linux's delay.
    if (!peer_retries_forever) { change.attributes.min_rnr_timer = longest_rnr_delay; }
    change.attributes.timeout = ack_timeout.value_or(change.attributes.timeout);
    return change;
}

Result<> Id::move_qp(ibv_qp_state state, const ConnectionOptions& limits) {
    auto [attributes, mask] = RPDK_TRY(qp_change(state));
    attributes.max_dest_rd_atomic = std::min(attributes.max_dest_rd_atomic, limits.responder_resources);
    attributes.max_rd_atomic = std::min(attributes.max_rd_atomic, limits.initiator_depth);
    return verb_status(ibv_modify_qp(qp, &attributes, static_cast<int>(mask)), "ibv_modify_qp");
}

void Id::flush_qp() {
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_ERR;
    if (qp != nullptr) { ibv_modify_qp(qp, &attributes, IBV_QP_STATE); }
}

extern "C" {

int rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* qp_attr, int* qp_attr_mask) {
    return call_on(__func__, id, [&](Id& self) -> Result<Outcome> {
        if (qp_attr == nullptr || qp_attr_mask == nullptr) {
            return invalid("it needs places for the attributes and the mask");
        }
        const QpChange change = RPDK_TRY(self.qp_change(qp_attr->qp_state));
        *qp_attr = change.attributes;
        *qp_attr_mask = static_cast<int>(change.mask);
        return Outcome::finished;
    });
}

int rdma_create_qp_ex(rdma_cm_id* id, ibv_qp_init_attr_ex* qp_init_attr) {
    return call_on("rdma_create_qp", id, [&](Id& self) -> Result<Outcome> {
        if (self.qp != nullptr) { return invalid("the id has a QP already"); }
        RPDK_TRY(supply_pd(self, qp_init_attr, IBV_QP_INIT_ATTR_PD));
        ibv_qp_init_attr_ex attributes = *qp_init_attr;
        RPDK_TRY(create_qp(self, attributes).or_else([&](const Error&) { TakenQueues::from(self).destroy(); }));
        *qp_init_attr = attributes;
        return Outcome::finished;
    });
}

int rdma_create_qp(rdma_cm_id* id, ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
    return create_by_extending(rdma_create_qp_ex, id, qp_init_attr, pd, IBV_QP_INIT_ATTR_PD);
}

void rdma_destroy_qp(rdma_cm_id* id) {
    TakenQueues taken;
    call_on(__func__, id, [&](Id& self) {
        taken = TakenQueues::from(self);
        return Outcome::finished;
    });
    taken.destroy();
}

int rdma_create_srq_ex(rdma_cm_id* id, ibv_srq_init_attr_ex* attr) {
    return call_on("rdma_create_srq", id, [&](Id& self) -> Result<Outcome> {
        if (self.srq != nullptr) { return invalid("the id has an SRQ already"); }
        RPDK_TRY(supply_pd(self, attr, IBV_SRQ_INIT_ATTR_PD));
        self.srq = RPDK_TRY(verb_object(ibv_create_srq_ex(self.verbs, attr), "ibv_create_srq"));
        return Outcome::finished;
    });
}

int rdma_create_srq(rdma_cm_id* id, ibv_pd* pd, ibv_srq_init_attr* attr) {
    return create_by_extending(rdma_create_srq_ex, id, attr, pd, IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_TYPE);
}

void rdma_destroy_srq(rdma_cm_id* id) {
    ibv_srq* taken = nullptr;
    call_on(__func__, id, [&](Id& self) {
        taken = std::exchange(self.srq, nullptr);
        return Outcome::finished;
    });
    if (taken != nullptr) { ibv_destroy_srq(taken); }
}

int rdma_create_ep(rdma_cm_id** id, rdma_addrinfo* res, ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
    const int sign = sign_of(__func__, [&]() -> Result<> {
        if (id == nullptr || res == nullptr) { return invalid("it needs a place for the id, and an rdma_addrinfo"); }
        const bool known = res->ai_qp_type == 0 || res->ai_qp_type == IBV_QPT_RC || res->ai_qp_type == IBV_QPT_UD;
        return known ? Result<>{} : unsupported("endpoints other than RC and UD");
    });
    rdma_cm_id* endpoint = nullptr;
    if (sign != 0 ||
        rdma_create_id(nullptr, &endpoint, nullptr, static_cast<rdma_port_space>(res->ai_port_space)) != 0) {
        return -1;
    }
    if (!set_up_endpoint(static_cast<Id&>(*endpoint), *res, pd, qp_init_attr)) { return abandon(endpoint); }
    *id = endpoint;
    return 0;
}

void rdma_destroy_ep(rdma_cm_id* id) {
    rdma_destroy_qp(id);
    rdma_destroy_srq(id);
    rdma_destroy_id(id);
}

int rdma_get_request(rdma_cm_id* listen, rdma_cm_id** id) {
    const int sign = call_on(__func__, listen, [&](Id& self) -> Result<Outcome> {
        RPDK_TRY(self.require(Id::Stage::listening));
        if (!self.synchronous || id == nullptr) {
            return invalid("it needs a synchronous listener, and a place for the id");
        }
        return Outcome::event_follows;
    });
    if (sign != 0) { return -1; }
    rdma_cm_id* const request = listen->event->id;
    request->event = std::exchange(listen->event, nullptr);
    if (auto attributes = static_cast<Id*>(listen)->request_qp;
        attributes && rdma_create_qp(request, listen->pd, &*attributes) != 0) {
        return abandon(request);
    }
    *id = request;
    return 0;
}

}  // extern "C"

}  // namespace rpdk::verbs::cm
