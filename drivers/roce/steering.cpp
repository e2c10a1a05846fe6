#include "roce/steering.hpp"

#include <fmt/core.h>
#include <rte_flow.h>

#include "base/log.hpp"
#include "ib/roce.hpp"

namespace rpdk::roce {

Steering::Steering(std::uint16_t port, std::uint16_t queues)
    : port_{port}, queues_{queues}, mask_{std::bit_ceil<std::uint32_t>(queues) - 1} {
    for (std::uint16_t queue = 0; queues > 1 && queue < queues; ++queue) {
        if (!add_rule(true, queue) || !add_rule(false, queue)) {
            log_info(fmt::format("port {} cannot steer by QP number, so workers hand packets over", port));
            remove_rules();
            return;
        }
    }
}

bool Steering::add_rule(bool ipv4, std::uint16_t queue) {
    rte_flow_item_udp udp{};
    rte_flow_item_udp udp_mask{};
    udp.hdr.dst_port = htobe16(ib::roce_udp_port);
    udp_mask.hdr.dst_port = UINT16_MAX;

    // The BTH's first two words, since NICs take a raw pattern only in whole words from the start of the payload.
    const std::array<Be32, 2> words{0, ib::Bth::qp(queue)};
    const std::array<Be32, 2> words_mask{0, ib::Bth::qp(mask_)};
    rte_flow_item_raw qp{};
    qp.relative = 1;
    qp.length = sizeof words;
    qp.pattern = reinterpret_cast<const std::uint8_t*>(words.data());
    const rte_flow_item_raw qp_mask{
        1, 1, 0x3fffffff, -1, UINT16_MAX, UINT16_MAX, reinterpret_cast<const std::uint8_t*>(words_mask.data())};

    const std::array<rte_flow_item, 5> pattern{
        {{RTE_FLOW_ITEM_TYPE_ETH, nullptr, nullptr, nullptr},
         {ipv4 ? RTE_FLOW_ITEM_TYPE_IPV4 : RTE_FLOW_ITEM_TYPE_IPV6, nullptr, nullptr, nullptr},
         {RTE_FLOW_ITEM_TYPE_UDP, &udp, nullptr, &udp_mask},
         {RTE_FLOW_ITEM_TYPE_RAW, &qp, nullptr, &qp_mask},
         {RTE_FLOW_ITEM_TYPE_END, nullptr, nullptr, nullptr}}};
    const rte_flow_action_queue target{queue};
    const std::array<rte_flow_action, 2> actions{
        {{RTE_FLOW_ACTION_TYPE_QUEUE, &target}, {RTE_FLOW_ACTION_TYPE_END, nullptr}}};
    rte_flow_attr attributes{};
    attributes.ingress = 1;

    rte_flow_error error{};
    rte_flow* const rule = rte_flow_create(port_, &attributes, pattern.data(), actions.data(), &error);
    if (rule != nullptr) { rules_.push_back(rule); }
    return rule != nullptr;
}

void Steering::remove_rules() noexcept {
    rte_flow_error error{};
    for (rte_flow* const rule : rules_) { rte_flow_destroy(port_, rule, &error); }
    rules_.clear();
}

}  // namespace rpdk::roce
