#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include <rpdk/device_info.hpp>
#include <rpdk/work.hpp>

namespace rpdk {

[[nodiscard]] constexpr bool is_atomic(unsigned opcode) noexcept {
    return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

/// READs and atomics, which bring data back.
[[nodiscard]] constexpr bool needs_response(unsigned opcode) noexcept {
    return opcode == IBV_WR_RDMA_READ || is_atomic(opcode);
}

/// SENDs and WRITEs.
[[nodiscard]] constexpr bool carries_data(unsigned opcode) noexcept {
    return opcode <= IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_SEND_WITH_INV;
}

/// Operations on keys, which send nothing.
[[nodiscard]] constexpr bool is_local(unsigned opcode) noexcept {
    return opcode == IBV_WR_LOCAL_INV || opcode == IBV_WR_BIND_MW || opcode == wr_fast_register;
}

[[nodiscard]] constexpr std::uint64_t pages_spanned(std::uint64_t address, std::uint64_t length,
                                                    std::uint32_t page_size) noexcept {
    return (address + length - 1) / page_size - address / page_size + 1;
}

/// The pages that a list's address and length span; zero if the list is malformed or has too few.
[[nodiscard]] std::uint64_t pages_used(const PageList& list) noexcept;

[[nodiscard]] inline std::uint64_t total_length(std::span<const ibv_sge> entries) noexcept {
    std::uint64_t length = 0;
    for (const ibv_sge& entry : entries) { length += entry.length; }
    return length;
}

/// What every driver asks of a request before it queues it. Keys are checked later, when they are used.
class RequestChecks {
public:
    RequestChecks(const DeviceInfo& device, ibv_qp_type type, const ibv_qp_cap& cap, bool has_srq) noexcept;

    /// After each change to the QP.
    void follow(const ibv_qp_attr& attributes) noexcept;

    [[nodiscard]] ibv_qp_state state() const noexcept { return state_; }
    [[nodiscard]] bool has_srq() const noexcept { return has_srq_; }

    /// `entries` are the request's.
    PostStatus check(const SendRequest& request, std::span<const ibv_sge> entries) const noexcept {
        const std::uint64_t length = total_length(entries);
        const unsigned opcode = request.opcode;
        if (!has(open_opcodes_ & ~key_granting_opcodes, opcode)) [[unlikely]] { return why_not(opcode); }
        if ((request.flags & ~known_flags) != 0) [[unlikely]] { return PostStatus::wrong_flags; }
        if (length > max_message_) [[unlikely]] { return PostStatus::too_long; }
        if ((request.flags & IBV_SEND_INLINE) != 0) {
            if (needs_response(opcode)) [[unlikely]] { return PostStatus::wrong_flags; }
            return length <= max_inline_ ? PostStatus::ok : PostStatus::inline_too_long;
        }
        if (entries.size() > max_send_sge_) [[unlikely]] { return PostStatus::too_many_entries; }
        if (is_atomic(opcode) && length != sizeof(std::uint64_t)) [[unlikely]] { return PostStatus::atomic_length; }
        return PostStatus::ok;
    }

    PostStatus check(const ReceiveRequest& request) const noexcept {
        if (has_srq_) [[unlikely]] { return PostStatus::has_shared_queue; }
        if (state_ == IBV_QPS_RESET) [[unlikely]] { return PostStatus::wrong_state; }
        return request.local.entries().size() <= max_receive_sge_ ? PostStatus::ok : PostStatus::too_many_entries;
    }

    PostStatus check(const BindRequest& request) const noexcept;
    PostStatus check(const FastRegisterRequest& request) const noexcept;

private:
    static constexpr unsigned known_flags = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE;
    static constexpr std::uint32_t key_granting_opcodes = 1U << IBV_WR_BIND_MW | 1U << wr_fast_register;

    static constexpr bool has(std::uint32_t opcodes, unsigned opcode) noexcept {
        return opcode < 32 && (opcodes >> opcode & 1) != 0;
    }

    PostStatus why_not(unsigned opcode) const noexcept;

    // Sets of ibv_wr_opcode.
    std::uint32_t device_opcodes_;
    std::uint32_t type_opcodes_;
    std::uint32_t open_opcodes_ = 0;  ///< In both of those, and allowed in this state.

    std::uint32_t max_message_;
    std::uint32_t max_inline_;
    std::uint32_t max_send_sge_;
    std::uint32_t max_receive_sge_;
    std::uint32_t max_fast_region_pages_;
    ibv_qp_state state_ = IBV_QPS_RESET;
    bool has_srq_;
};

}  // namespace rpdk
