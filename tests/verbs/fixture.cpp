#include "fixture.hpp"

#include <fcntl.h>
#include <poll.h>

#include <atomic>
#include <cstring>
#include <thread>

namespace rpdk::verbs_test {

std::string eal_arguments() {
    const char* const arguments = std::getenv("RPDK_EAL_ARGS");
    return arguments == nullptr ? "" : arguments;
}

bool on_shm() { return eal_arguments().find("rdma_roce") == std::string::npos; }

void await(const std::function<bool()>& condition, Caller caller) {
    for (const auto start = Clock::now(); !condition();) {
        const auto waited = Clock::now() - start;
        if (waited > patience) { caller.give_up("it never happened"); }
        if (waited > 50us) { std::this_thread::sleep_for(waited / 8); }
    }
}

bool readable(int descriptor, std::chrono::milliseconds within) {
    pollfd wanted{descriptor, POLLIN, 0};
    return poll(&wanted, 1, static_cast<int>(within.count())) == 1 && (wanted.revents & POLLIN) != 0;
}

void make_nonblocking(int descriptor) { ok(fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK)); }

void in_threads(unsigned count, const std::function<void(unsigned)>& work) {
    std::vector<std::jthread> threads(count);
    for (unsigned index = 0; index < count; ++index) {
        threads[index] = std::jthread{[&work, index] { EXPECT_NO_THROW(work(index)); }};
    }
}

void ok(int status, Caller caller) {
    if (status != 0) { caller.give_up(std::strerror(error_of(status))); }
}

int destroy(rdma_event_channel* channel) {
    rdma_destroy_event_channel(channel);
    return 0;
}

int destroy(rdma_cm_id* id) {
    if (id->qp != nullptr) { rdma_destroy_qp(id); }
    return rdma_destroy_id(id);
}

int destroy(rdma_addrinfo* list) {
    rdma_freeaddrinfo(list);
    return 0;
}

ibv_context* open_device() {
    const std::unique_ptr<ibv_device* [], void (*)(ibv_device**)> list {
        ibv_get_device_list(nullptr), ibv_free_device_list
    };
    return list && list[0] != nullptr ? ibv_open_device(list[0]) : nullptr;
}

ibv_port_attr port_of(ibv_context* context) {
    ibv_port_attr port{};
    ok(ibv_query_port(context, 1, &port));
    return port;
}

ibv_device_attr limits_of(ibv_context* context) {
    ibv_device_attr limits{};
    ok(ibv_query_device(context, &limits));
    return limits;
}

ibv_ah_attr path_to(ibv_context* context) {
    ibv_ah_attr path{.grh = {.hop_limit = 64}, .dlid = port_of(context).lid, .is_global = 1, .port_num = 1};
    ok(ibv_query_gid(context, 1, 0, &path.grh.dgid));
    return path;
}

Owned<ibv_srq> create_srq(ibv_pd* pd, std::uint32_t depth) {
    ibv_srq_init_attr attributes{.attr = {.max_wr = depth, .max_sge = 1}};
    return Owned{ibv_create_srq(pd, &attributes)};
}

Queues::Queues(ibv_context* its_context, std::size_t size)
    : context{its_context},
      memory(size),
      pd{ibv_alloc_pd(context)},
      mr{ibv_reg_mr(pd, memory.data(), size, full_access)},
      channel{ibv_create_comp_channel(context)},
      cq{ibv_create_cq(context, 4 * depth, this, channel, 0)} {}

Queues::~Queues() = default;

ibv_qp_init_attr_ex Queues::qp_attributes(ibv_qp_type type) const {
    return {.send_cq = cq,
            .recv_cq = cq,
            .cap = {depth, depth, 4, 4, max_inline},
            .qp_type = type,
            .comp_mask = IBV_QP_INIT_ATTR_PD,
            .pd = pd};
}

ibv_sge Queues::slice(std::size_t offset, std::uint32_t length) const {
    return {reinterpret_cast<std::uintptr_t>(memory.data() + offset), length, mr->lkey};
}

ibv_sge Queues::store(const std::string& text) { return slice(0, text.copy(memory.data(), memory.size())); }

std::string Queues::text(std::size_t length, std::size_t offset) const { return {memory.data() + offset, length}; }

ibv_send_wr Queues::request(ibv_wr_opcode opcode, ibv_sge& data, Remote target, std::uint64_t id) {
    ibv_send_wr made{.wr_id = id, .sg_list = &data, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        made.wr.atomic = {.remote_addr = target.address, .compare_add = 1, .rkey = target.key};
    } else {
        made.wr.rdma = {target.address, target.key};
    }
    return made;
}

int Queues::post(ibv_send_wr request) const {
    ibv_send_wr* bad = nullptr;
    return ibv_post_send(qp, &request, &bad);
}

void Queues::post(ibv_wr_opcode opcode, ibv_sge data, Remote target, std::uint64_t id, Caller caller) const {
    ok(post(request(opcode, data, target, id)), caller);
}

void Queues::perform(ibv_wr_opcode opcode, ibv_sge data, Remote target, Caller caller) const {
    post(opcode, data, target, 0, caller);
    completion(IBV_WC_SUCCESS, caller);
}

void Queues::send_datagram(const std::string& text, ibv_ah* ah, std::uint32_t qp_number, std::uint32_t qkey) {
    ibv_sge data = store(text);
    ibv_send_wr datagram = request(IBV_WR_SEND, data);
    datagram.wr.ud = {ah, qp_number, qkey};
    ok(post(datagram));
    completion();
}

void Queues::post_receive(std::uint64_t id, Caller caller) const {
    ibv_sge whole = slice(0, memory.size());
    ibv_recv_wr receive{id, nullptr, &whole, 1};
    ibv_recv_wr* bad = nullptr;
    ok(qp->srq != nullptr ? ibv_post_srq_recv(qp->srq, &receive, &bad) : ibv_post_recv(qp, &receive, &bad), caller);
}

ibv_wc Queues::completion(ibv_wc_status status, Caller caller) const {
    ibv_wc taken{};
    await([&] { return ibv_poll_cq(cq, 1, &taken) == 1; }, caller);
    if (taken.status != status) { caller.give_up(std::string{"completed with "} + ibv_wc_status_str(taken.status)); }
    return taken;
}

bool Queues::no_completion() const {
    std::this_thread::sleep_for(a_while);
    ibv_wc taken{};
    return ibv_poll_cq(cq, 1, &taken) == 0;
}

ibv_qp_attr Queues::query() const {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr initial{};
    ok(ibv_query_qp(qp, &attributes, ~0, &initial));
    return attributes;
}

void Queues::move_to(ibv_qp_state state) const {
    ibv_qp_attr attributes{.qp_state = state};
    ok(ibv_modify_qp(qp, &attributes, IBV_QP_STATE));
}

End::End(ibv_context* its_context, ibv_qp_type type, std::size_t size) : Queues{its_context, size} {
    open(qp_attributes(type));
}

void End::open(ibv_qp_init_attr_ex attributes, Caller caller) {
    own_qp = Owned{ibv_create_qp_ex(context, &attributes), caller};
    qp = own_qp;
}

void End::aim_at(const Queues& peer) {
    ibv_qp_attr attributes{.path_mtu = port_of(context).active_mtu,
                           .qkey = qkey,
                           .dest_qp_num = peer.qp->qp_num,
                           .qp_access_flags = full_access & ~IBV_ACCESS_MW_BIND,
                           .ah_attr = path_to(peer.context),
                           .max_rd_atomic = 16,
                           .max_dest_rd_atomic = 16,
                           .min_rnr_timer = 1,
                           .port_num = 1,
                           .timeout = ack_timeout,
                           .retry_cnt = 7,
                           .rnr_retry = 7};
    const auto step = [&](ibv_qp_state state, int for_datagrams, int for_connections, int for_reliability) {
        attributes.qp_state = state;
        const int mask = qp->qp_type == IBV_QPT_UD ? for_datagrams : for_connections;
        ok(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | mask | (qp->qp_type == IBV_QPT_RC ? for_reliability : 0)));
    };
    constexpr int port = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    step(IBV_QPS_INIT, port | IBV_QP_QKEY, port | IBV_QP_ACCESS_FLAGS, 0);
    step(IBV_QPS_RTR, 0, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    step(IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_SQ_PSN,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

void join(End& a, End& b) {
    a.aim_at(b);
    b.aim_at(a);
}

void deliver(Queues& from, Queues& to, Caller caller) {
    static std::atomic<unsigned> count{0};
    const std::string message = "message " + std::to_string(++count);
    to.post_receive(0, caller);
    from.perform(IBV_WR_SEND, from.store(message), {}, caller);
    const std::string arrived = to.text(to.completion(IBV_WC_SUCCESS, caller).byte_len);
    if (arrived != message) { caller.give_up("sent " + message + ", and got " + arrived); }
}

}  // namespace rpdk::verbs_test
