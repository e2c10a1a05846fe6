#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <span>

#include <rpdk/work.hpp>

#include "base/bytes.hpp"
#include "base/ring.hpp"
#include "rdmadev/request_checks.hpp"

namespace rpdk {

/// The rest of a bind or a fast registration, whose key and address are in the WQE.
struct KeyOperands {
    std::uint64_t length;
    std::byte* const* pages;
    union {
        std::uint32_t region_key;
        std::uint32_t page_size;
    };
    std::uint32_t access;
};

/// A checked request. Its scatter list, or its inline bytes, follow it in memory.
struct SendWqe {
    std::uint64_t id;
    std::uint8_t opcode;  ///< ibv_wr_opcode
    std::uint8_t flags;   ///< ibv_send_flags
    std::uint16_t entry_count;
    std::uint32_t length;
    std::uint64_t address;
    std::uint32_t key;
    std::uint32_t immediate;  ///< Or the key that a peer is to invalidate; in network byte order either way.
    union {
        AtomicOperands atomic;
        Destination destination;
        KeyOperands grant;
    };

    [[nodiscard]] bool has(ibv_send_flags flag) const noexcept { return (flags & flag) != 0; }
    [[nodiscard]] const std::byte* inline_data() const noexcept { return reinterpret_cast<const std::byte*>(this + 1); }
    [[nodiscard]] std::span<const ibv_sge> entries() const noexcept {
        return {reinterpret_cast<const ibv_sge*>(this + 1), entry_count};
    }
};

/// Its scatter list follows it in memory.
struct ReceiveWqe {
    std::uint64_t id;
    std::uint32_t entry_count;
    std::uint32_t capacity;

    [[nodiscard]] std::span<const ibv_sge> entries() const noexcept {
        return {reinterpret_cast<const ibv_sge*>(this + 1), entry_count};
    }
};

/// The requests of a send queue that have not completed, in order.
class SendQueue : private Ring<SendWqe> {
public:
    SendQueue(const ibv_qp_cap& cap, bool signal_all)
        : Ring{cap.max_send_wr, std::max<std::size_t>(cap.max_send_sge * sizeof(ibv_sge), cap.max_inline_data)},
          forced_flags_{static_cast<std::uint8_t>(signal_all ? IBV_SEND_SIGNALED : 0)} {}

    using Ring::empty;
    using Ring::front;
    using Ring::full;
    using Ring::head;
    using Ring::operator[];

    /// The index after the newest request that the device may start.
    [[nodiscard]] std::uint32_t submitted() const noexcept { return submitted_; }
    void submit() noexcept { submitted_ = tail(); }
    void discard() noexcept { truncate(submitted_); }

    /// `entries` are the request's.
    void push(const SendRequest& request, std::span<const ibv_sge> entries) noexcept {
        SendWqe& wqe = start(request.id, request.opcode, request.flags);
        if (request.opcode == IBV_WR_LOCAL_INV) [[unlikely]] {
            wqe.key = request.invalidate_key;
            return;
        }
        wqe.length = static_cast<std::uint32_t>(total_length(entries));
        wqe.address = request.remote.address;
        wqe.key = request.remote.key;
        wqe.immediate = request.opcode == IBV_WR_SEND_WITH_INV ? htobe32(request.invalidate_key) : request.immediate;
        if (is_atomic(request.opcode)) {
            wqe.atomic = request.atomic;
        } else {
            wqe.destination = request.destination;
        }

        auto* trailer = reinterpret_cast<std::byte*>(&wqe + 1);
        if ((request.flags & IBV_SEND_INLINE) != 0) {
            for (const ibv_sge& entry : entries) {
                trailer = copy_bytes(trailer, {reinterpret_cast<const std::byte*>(entry.addr), entry.length});
            }
        } else {
            wqe.entry_count = static_cast<std::uint16_t>(entries.size());
            for (const ibv_sge& entry : entries) { trailer = store(trailer, entry); }
        }
    }

    void push(const BindRequest& request) noexcept {
        SendWqe& wqe = start(request.id, IBV_WR_BIND_MW, request.flags);
        wqe.key = request.key;
        wqe.address = request.address;
        wqe.grant = {request.length, nullptr, {request.region_key}, request.access};
    }

    void push(const FastRegisterRequest& request) noexcept {
        SendWqe& wqe = start(request.id, wr_fast_register, request.flags);
        wqe.key = request.key;
        wqe.address = request.memory.address;
        wqe.grant = {request.memory.length, request.memory.pages.data(), {request.memory.page_size}, request.access};
    }

    /// Retires the oldest request, and gives `sink` its completion if it was signalled or has failed.
    template <class Sink>
    void complete(ibv_wc_status status, Sink sink) noexcept {
        const SendWqe& wqe = pop();
        if (status == IBV_WC_SUCCESS && !wqe.has(IBV_SEND_SIGNALED)) { return; }
        ibv_wc completion{};
        completion.wr_id = wqe.id;
        completion.status = status;
        completion.opcode = completion_opcodes[wqe.opcode];
        completion.byte_len = wqe.length;
        sink(completion);
    }

    template <class Sink>
    void flush(Sink sink) noexcept {
        submit();
        while (!empty()) { complete(IBV_WC_WR_FLUSH_ERR, sink); }
    }

    void clear() noexcept {
        submit();
        Ring::clear();
    }

private:
    /// By ibv_wr_opcode.
    static constexpr std::array<ibv_wc_opcode, wr_fast_register + 1> completion_opcodes{
        IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_WC_SEND,    IBV_WC_SEND, IBV_WC_RDMA_READ, IBV_WC_COMP_SWAP,
        IBV_WC_FETCH_ADD,  IBV_WC_LOCAL_INV,  IBV_WC_BIND_MW, IBV_WC_SEND, IBV_WC_TSO,       wc_fast_register};

    SendWqe& start(std::uint64_t id, ibv_wr_opcode opcode, unsigned flags) noexcept {
        SendWqe& wqe = Ring::push();
        wqe.id = id;
        wqe.opcode = static_cast<std::uint8_t>(opcode);
        wqe.flags = static_cast<std::uint8_t>(flags | forced_flags_);
        wqe.entry_count = 0;
        wqe.length = 0;
        return wqe;
    }

    std::uint32_t submitted_ = 0;
    std::uint8_t forced_flags_;
};

/// Posted receives, of a QP or an SRQ.
class ReceiveQueue : private Ring<ReceiveWqe> {
public:
    ReceiveQueue(std::uint32_t depth, std::uint32_t max_sge) : Ring{depth, max_sge * sizeof(ibv_sge)} {}

    using Ring::capacity;
    using Ring::clear;
    using Ring::empty;
    using Ring::front;
    using Ring::full;
    using Ring::resize;
    using Ring::size;

    void push(std::uint64_t id, std::span<const ibv_sge> entries) noexcept { fill(Ring::push(), id, entries); }
    void push_front(std::uint64_t id, std::span<const ibv_sge> entries) noexcept {
        fill(Ring::push_front(), id, entries);
    }

    /// The receive stays readable until the next push.
    const ReceiveWqe& pop() noexcept { return Ring::pop(); }

    template <class Sink>
    void flush(Sink sink) noexcept {
        while (!empty()) {
            ibv_wc completion{};
            completion.wr_id = pop().id;
            completion.status = IBV_WC_WR_FLUSH_ERR;
            completion.opcode = IBV_WC_RECV;
            sink(completion);
        }
    }

private:
    static void fill(ReceiveWqe& wqe, std::uint64_t id, std::span<const ibv_sge> entries) noexcept {
        wqe.id = id;
        wqe.entry_count = static_cast<std::uint32_t>(entries.size());
        wqe.capacity = static_cast<std::uint32_t>(std::min<std::uint64_t>(total_length(entries), UINT32_MAX));
        auto* trailer = reinterpret_cast<std::byte*>(&wqe + 1);
        for (const ibv_sge& entry : entries) { trailer = store(trailer, entry); }
    }
};

}  // namespace rpdk
