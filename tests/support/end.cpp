#include "end.hpp"

#include <array>

namespace rpdk {

End::End(const Device& its_device, ibv_qp_type type, unsigned worker, std::size_t bytes)
    : device{its_device},
      memory(bytes),
      pd{must(device.create_pd())},
      region{must(pd.register_memory(memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | access_remote))},
      cq{must(must(device.worker(worker)).create_cq(2 * depth))},
      qp{must(pd.create_qp({.type = type,
                            .send_cq = &cq,
                            .send_depth = depth,
                            .receive_depth = depth,
                            .max_send_sge = 4,
                            .max_receive_sge = 4,
                            .max_inline = 64}))} {}

void End::ready(const IpAddress& peer, std::uint32_t peer_qp, const Terms& terms) {
    const bool connected = qp.type() != IBV_QPT_UD;
    const bool reliable = qp.type() == IBV_QPT_RC;
    ibv_qp_attr attributes{};
    attributes.port_num = 1;
    attributes.qkey = qkey;
    attributes.qp_access_flags = access_remote;
    if (connected) { attributes.ah_attr = must(device.path_to(peer)); }
    attributes.ah_attr.sl = terms.service_level;
    attributes.ah_attr.grh.traffic_class = terms.traffic_class;
    attributes.path_mtu = terms.mtu;
    attributes.dest_qp_num = peer_qp;
    attributes.rq_psn = attributes.sq_psn = terms.psn;
    attributes.max_rd_atomic = attributes.max_dest_rd_atomic = terms.reads;
    attributes.min_rnr_timer = terms.rnr_delay;
    attributes.timeout = terms.timeout;
    attributes.retry_cnt = terms.retry_count;
    attributes.rnr_retry = terms.rnr_retry;

    const auto move_to = [&](ibv_qp_state state, unsigned mask) {
        attributes.qp_state = state;
        must(qp.modify(attributes, IBV_QP_STATE | mask));
    };
    move_to(IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX | (connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY));
    move_to(IBV_QPS_RTR, (connected ? IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN : 0) |
                             (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0));
    move_to(IBV_QPS_RTS,
            IBV_QP_SQ_PSN |
                (reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0));
}

SendRequest End::request(ibv_wr_opcode opcode, std::uint32_t length, const End& peer) const {
    return {
        .opcode = opcode, .flags = IBV_SEND_SIGNALED, .local = region.slice(0, length), .remote = peer.region.remote()};
}

void End::post_receive(std::uint32_t length, std::uint64_t offset) {
    must(qp.post_receive({.id = offset, .local = region.slice(offset, length)}));
}

void End::poll() {
    std::array<ibv_wc, 64> batch;
    const auto taken = cq.poll(batch);
    completions.insert(completions.end(), taken.begin(), taken.end());
}

IpAddress address_of(const Device& device) { return IpAddress::from_gid(must(device.query_gid(1, 0)).gid); }

void join(End& a, End& b, const Terms& terms) {
    a.ready(address_of(b.device), b.qp.number(), terms);
    b.ready(address_of(a.device), a.qp.number(), terms);
}

std::uint64_t count_of(const Device& device, std::string_view counter) {
    for (const auto& [name, value] : device.counters()) {
        if (name == counter) { return value; }
    }
    Caller{}.give_up("there is no counter " + std::string{counter});
}

}  // namespace rpdk
