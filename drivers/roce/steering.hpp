#pragma once

#include <cstdint>
#include <vector>

struct rte_flow;

namespace rpdk::roce {

/// Has the port put each RoCEv2 packet on the queue of its QP's worker. RSS cannot see the destination QP, so the
/// queue is the low bits of the QP's number, and a flow rule matches those. It saves a handover, and nothing depends
/// on it: where the port refuses the rules, there are none.
class Steering {
public:
    Steering(std::uint16_t port, std::uint16_t queues);
    Steering(const Steering&) = delete;
    Steering& operator=(const Steering&) = delete;
    ~Steering() { remove_rules(); }

    /// Workers that have no queue get their packets from worker 0.
    [[nodiscard]] std::uint32_t qp_number(std::uint32_t random, unsigned worker) const noexcept {
        return rules_.empty() ? random : (random & ~mask_) | (worker < queues_ ? worker : 0);
    }

private:
    bool add_rule(bool ipv4, std::uint16_t queue);
    void remove_rules() noexcept;

    std::uint16_t port_;
    std::uint16_t queues_;
    std::uint32_t mask_;
    std::vector<rte_flow*> rules_;
};

}  // namespace rpdk::roce
