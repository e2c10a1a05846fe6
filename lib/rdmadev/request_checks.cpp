#include "rdmadev/request_checks.hpp"

#include <algorithm>
#include <bit>

#include <rpdk/queues.hpp>

#include "base/failures.hpp"
#include "rdmadev/protection.hpp"

namespace rpdk {
namespace {

template <class... Opcodes>
constexpr std::uint32_t set_of(Opcodes... opcodes) {
    return ((1U << opcodes) | ...);
}

constexpr std::uint32_t atomic_opcodes = set_of(IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD);
constexpr std::uint32_t response_opcodes = atomic_opcodes | set_of(IBV_WR_RDMA_READ);

/// IBTA volume 1, 11.4.1.1: which operations each service has.
std::uint32_t opcodes_of(ibv_qp_type type) {
    constexpr std::uint32_t ud = set_of(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM);
    constexpr std::uint32_t uc =
        ud | set_of(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_LOCAL_INV, IBV_WR_BIND_MW, wr_fast_register);
    constexpr std::uint32_t rc = uc | response_opcodes | set_of(IBV_WR_SEND_WITH_INV);
    return type == IBV_QPT_RC ? rc : type == IBV_QPT_UC ? uc : ud;
}

std::uint32_t opcodes_of(Capabilities capabilities) {
    const auto with = [&](Capability capability, std::uint32_t opcodes) {
        return capabilities.has(capability) ? opcodes : 0;
    };
    return set_of(IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ) |
           with(Capability::send_immediate, set_of(IBV_WR_SEND_WITH_IMM)) |
           with(Capability::write_immediate, set_of(IBV_WR_RDMA_WRITE_WITH_IMM)) |
           with(Capability::atomics, atomic_opcodes) |
           with(Capability::invalidate, set_of(IBV_WR_LOCAL_INV, IBV_WR_SEND_WITH_INV)) |
           with(Capability::windows_type1, set_of(IBV_WR_BIND_MW)) |
           with(Capability::windows_type2, set_of(IBV_WR_BIND_MW)) |
           with(Capability::fast_registration, set_of(wr_fast_register));
}

constexpr bool takes_sends(ibv_qp_state state) { return state >= IBV_QPS_RTS; }

}  // namespace

std::uint64_t pages_used(const PageList& list) noexcept {
    if (list.page_size < 4096 || !std::has_single_bit(list.page_size) || list.length == 0 ||
        wraps(list.address, list.length)) {
        return 0;
    }
    const std::uint64_t count = pages_spanned(list.address, list.length, list.page_size);
    const auto aligned = [&](const std::byte* page) {
        return reinterpret_cast<std::uintptr_t>(page) % list.page_size == 0;
    };
    return count <= list.pages.size() && std::ranges::all_of(list.pages.first(count), aligned) ? count : 0;
}

RequestChecks::RequestChecks(const DeviceInfo& device, ibv_qp_type type, const ibv_qp_cap& cap, bool has_srq) noexcept
    : device_opcodes_{opcodes_of(device.capabilities)},
      type_opcodes_{opcodes_of(type)},
      max_message_{device.max_message},
      max_inline_{cap.max_inline_data},
      max_send_sge_{cap.max_send_sge},
      max_receive_sge_{cap.max_recv_sge},
      max_fast_region_pages_{device.max_fast_region_pages},
      has_srq_{has_srq} {}

void RequestChecks::follow(const ibv_qp_attr& attributes) noexcept {
    state_ = attributes.qp_state;
    open_opcodes_ = takes_sends(state_) ? device_opcodes_ & type_opcodes_ : 0;
    if (attributes.max_rd_atomic == 0 && state_ != IBV_QPS_ERR) { open_opcodes_ &= ~response_opcodes; }
}

PostStatus RequestChecks::check(const BindRequest& request) const noexcept {
    if (!has(open_opcodes_, IBV_WR_BIND_MW)) { return why_not(IBV_WR_BIND_MW); }
    const bool known = (request.flags & ~known_flags) == 0 &&
                       (request.access & ~(access_remote | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ZERO_BASED)) == 0;
    return known ? PostStatus::ok : PostStatus::wrong_flags;
}

PostStatus RequestChecks::check(const FastRegisterRequest& request) const noexcept {
    if (!has(open_opcodes_, wr_fast_register)) { return why_not(wr_fast_register); }
    if ((request.flags & ~known_flags) != 0 || (request.access & ~(access_remote | IBV_ACCESS_LOCAL_WRITE)) != 0 ||
        !backs_remote_writes(request.access, request.access)) {
        return PostStatus::wrong_flags;
    }
    const std::uint64_t pages = pages_used(request.memory);
    return pages != 0 && pages <= max_fast_region_pages_ ? PostStatus::ok : PostStatus::bad_page_list;
}

PostStatus RequestChecks::why_not(unsigned opcode) const noexcept {
    if (!has(device_opcodes_, opcode)) { return PostStatus::unsupported_opcode; }
    if (!has(type_opcodes_, opcode)) { return PostStatus::wrong_opcode; }
    if (!takes_sends(state_)) { return PostStatus::wrong_state; }
    return needs_response(opcode) ? PostStatus::no_read_depth : PostStatus::wrong_opcode;
}

Result<> to_result(PostStatus status) {
    switch (status) {
        case PostStatus::ok: return {};
        case PostStatus::queue_full:
            return fail(std::errc::not_enough_memory, "the queue is full", "poll for completions, or make it deeper");
        case PostStatus::wrong_state:
            return invalid("the QP's state takes no such request", "sends need RTS, and receives INIT");
        case PostStatus::unsupported_opcode:
            return fail(std::errc::operation_not_supported, "the device lacks this operation",
                        "test for it with Device::has()");
        case PostStatus::wrong_opcode:
            return invalid("the QP's type has no such operation",
                           "use an RC QP; binds and fast registrations have calls of their own");
        case PostStatus::wrong_flags:
            return invalid("the flags or rights do not suit the operation",
                           "READs and atomics cannot be inline, remote writes need IBV_ACCESS_LOCAL_WRITE, "
                           "and a fast region takes no windows");
        case PostStatus::too_many_entries:
            return invalid("the scatter list has too many entries", "create the queue with a larger max_sge");
        case PostStatus::too_long: return invalid("the message is longer than DeviceInfo::max_message", "split it");
        case PostStatus::inline_too_long:
            return invalid("the inline data is longer than the QP's max_inline", "raise that, or register the memory");
        case PostStatus::atomic_length: return invalid("an atomic's result is 8 bytes", "give it exactly 8");
        case PostStatus::no_read_depth:
            return invalid("the QP may have no READ or atomic in flight",
                           "connect it with an initiator depth (max_rd_atomic) of 1 or more");
        case PostStatus::bad_page_list:
            return invalid("the page list is malformed or too long",
                           "give enough aligned pages for the length, of a size that is a power of two from 4096");
        case PostStatus::has_shared_queue: return invalid("the QP takes its receives from an SRQ", "post to the SRQ");
    }
    return invalid("unknown post status");
}

}  // namespace rpdk
