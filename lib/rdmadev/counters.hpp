#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

namespace rpdk {

// One list gives both the enumerators and the names that users see. doc/counters.md explains each.
#define RPDK_COUNTERS(X)        \
    X(rx_packets)               \
    X(tx_packets)               \
    X(direct_copies)            \
    X(rx_drop_not_ours)         \
    X(rx_drop_malformed)        \
    X(rx_drop_icrc)             \
    X(rx_drop_unknown_qp)       \
    X(rx_drop_qp_state)         \
    X(rx_drop_wrong_transport)  \
    X(rx_drop_wrong_source)     \
    X(rx_drop_pkey)             \
    X(rx_drop_qkey)             \
    X(rx_drop_no_receive)       \
    X(rx_drop_too_long)         \
    X(rx_drop_out_of_sequence)  \
    X(rx_drop_stale_response)   \
    X(rx_drop_invalid_request)  \
    X(rx_drop_access)           \
    X(rx_drop_mad)              \
    X(rx_drop_backlog)          \
    X(rx_drop_port_full)        \
    X(rx_duplicates)            \
    X(drop_handover_full)       \
    X(drop_port_disabled)       \
    X(tx_drop_unreachable)      \
    X(tx_drop_port_stalled)     \
    X(tx_drop_management)       \
    X(tx_retransmits)           \
    X(tx_sequence_naks)         \
    X(tx_rnr_naks)              \
    X(tx_error_naks)            \
    X(retry_sequence_nak)       \
    X(retry_missing_response)   \
    X(retry_rnr)                \
    X(retry_probe)              \
    X(retry_timeout)            \
    X(retry_connection_message) \
    X(rx_congestion_marks)      \
    X(rx_cnps)                  \
    X(tx_cnps)                  \
    X(cq_overflows)

#define RPDK_ENUMERATOR(name) name,
#define RPDK_NAME(name) std::string_view{#name},
enum class Counter : std::uint8_t { RPDK_COUNTERS(RPDK_ENUMERATOR) };
inline constexpr std::array counter_names{RPDK_COUNTERS(RPDK_NAME)};
#undef RPDK_NAME
#undef RPDK_ENUMERATOR
#undef RPDK_COUNTERS

/// One thread at a time adds, so adding is a plain increment; any thread may read.
class Counters {
public:
    void add(Counter counter, std::uint64_t amount = 1) noexcept {
        auto& value = values_[static_cast<std::size_t>(counter)];
        value.store(value.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
    }

    [[nodiscard]] std::uint64_t operator[](Counter counter) const noexcept {
        return values_[static_cast<std::size_t>(counter)].load(std::memory_order_relaxed);
    }

private:
    std::array<std::atomic<std::uint64_t>, counter_names.size()> values_{};
};

}  // namespace rpdk
