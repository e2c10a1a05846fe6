#include "common/ib_device.hpp"

namespace rpdk {

DeviceInfo ib_device_info(unsigned workers) {
    using enum Capability;
    DeviceInfo info = host_device_info(workers);
    info.capabilities = {uc,
                         ud,
                         address_handle_modify,
                         multicast,
                         management_datagrams,
                         send_immediate,
                         write_immediate,
                         atomics,
                         invalidate,
                         reregistration,
                         fast_registration,
                         page_list_regions,
                         dma_regions,
                         windows_type1,
                         windows_type2,
                         cq_resize,
                         srq,
                         srq_resize,
                         srq_limit,
                         send_queue_drain,
                         port_modify,
                         loopback};
    info.private_data = ib::cm::private_data_limits;

    ibv_device_attr& limits = info.attributes;
    limits.max_qp = ib_max_qps;
    limits.max_ah = ib_max_address_handles;
    limits.max_qp_rd_atom = limits.max_qp_init_rd_atom = 16;
    limits.max_res_rd_atom = limits.max_qp * limits.max_qp_rd_atom;
    limits.max_mcast_grp = MulticastGroups<void>::max_groups;
    limits.max_mcast_qp_attach = MulticastGroups<void>::max_members;
    limits.max_total_mcast_qp_attach = limits.max_mcast_grp * limits.max_mcast_qp_attach;
    limits.max_pkeys = 1;
    limits.local_ca_ack_delay = 15;
    limits.device_cap_flags |=
        IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SHUTDOWN_PORT;
    return info;
}

}  // namespace rpdk
