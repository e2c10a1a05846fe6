#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include <rpdk/error.hpp>

#include "net/headers.hpp"

struct rte_mempool;

namespace rpdk::roce {

/// A DPDK port that a device has claimed, configured and started.
class Ethdev {
public:
    struct Config {
        std::optional<std::uint32_t> mtu;  ///< By default, the port's own.
        std::uint16_t queues = 1;
        unsigned workers = 1;
    };

    struct LinkStatus {
        bool up = false;
        std::uint32_t megabits = 0;
    };

    static Result<std::unique_ptr<Ethdev>> claim(const std::string& name);

    Ethdev(std::uint16_t id, std::uint64_t owner, std::string name) noexcept
        : id_{id}, owner_{owner}, name_{std::move(name)} {}
    Ethdev(const Ethdev&) = delete;
    Ethdev& operator=(const Ethdev&) = delete;

    /// Stops the port and lets it go, so that it can be claimed again.
    ~Ethdev();

    Result<> start(const Config& config);

    [[nodiscard]] std::uint16_t id() const noexcept { return id_; }
    [[nodiscard]] net::MacAddress mac() const noexcept;
    [[nodiscard]] int numa_node() const noexcept;

    // Once it has started.
    [[nodiscard]] std::uint32_t mtu() const noexcept { return mtu_; }
    [[nodiscard]] std::uint16_t queues() const noexcept { return queues_; }
    [[nodiscard]] rte_mempool* pool() const noexcept { return pool_; }
    [[nodiscard]] LinkStatus link() const;

    /// Frames that the port dropped for want of a descriptor or a buffer.
    [[nodiscard]] std::uint64_t missed() const;

private:
    Result<> configure(const Config& config);
    Result<> find_pool(unsigned workers);
    Result<> set_up_queues();
    void open_multicast_filter();

    std::uint16_t id_;
    std::uint64_t owner_;
    std::string name_;
    std::uint32_t mtu_ = 0;
    std::uint16_t queues_ = 0;
    rte_mempool* pool_ = nullptr;
    bool started_ = false;
    bool made_promiscuous_ = false;
    std::uint64_t missed_before_ = 0;
    mutable std::mutex mutex_;  ///< DPDK's control calls on one port must not overlap.
};

/// The frames that may wait between two workers.
inline constexpr unsigned handover_depth = 1024;

}  // namespace rpdk::roce
