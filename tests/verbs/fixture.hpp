#pragma once

#include <gmock/gmock.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "../support/caller.hpp"

namespace rpdk::verbs_test {

using namespace std::chrono_literals;
using testing::HasSubstr;
using Clock = std::chrono::steady_clock;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

/// How long a test waits for what should happen. Only a failing test takes that long.
inline constexpr std::chrono::milliseconds patience = 30s;

/// How long a test watches for what should not happen.
inline constexpr std::chrono::milliseconds a_while = 20ms;

/// RPDK_EAL_ARGS, whose last word is the device.
std::string eal_arguments();
bool on_shm();

void await(const std::function<bool()>& condition, Caller caller = {});
bool readable(int descriptor, std::chrono::milliseconds within = patience);
void make_nonblocking(int descriptor);

/// Runs `work(0)` to `work(count - 1)` at once, each on a thread.
void in_threads(unsigned count, const std::function<void(unsigned)>& work);

/// Gives up unless a call returned 0.
void ok(int status, Caller caller = {});

/// The errno of a call that returned -1 or null, and else what it returned.
inline int error_of(int status) { return status == -1 ? errno : status; }
inline int error_of(const void* object) { return object == nullptr ? errno : 0; }

inline int destroy(ibv_context* context) { return ibv_close_device(context); }
inline int destroy(ibv_pd* pd) { return ibv_dealloc_pd(pd); }
inline int destroy(ibv_mr* mr) { return ibv_dereg_mr(mr); }
inline int destroy(ibv_mw* mw) { return ibv_dealloc_mw(mw); }
inline int destroy(ibv_ah* ah) { return ibv_destroy_ah(ah); }
inline int destroy(ibv_comp_channel* channel) { return ibv_destroy_comp_channel(channel); }
inline int destroy(ibv_cq* cq) { return ibv_destroy_cq(cq); }
inline int destroy(ibv_cq_ex* cq) { return ibv_destroy_cq(ibv_cq_ex_to_cq(cq)); }
inline int destroy(ibv_srq* srq) { return ibv_destroy_srq(srq); }
inline int destroy(ibv_qp* qp) { return ibv_destroy_qp(qp); }
int destroy(rdma_event_channel* channel);
int destroy(rdma_cm_id* id);
int destroy(rdma_addrinfo* list);

struct Destroy {
    void operator()(auto* object) const { EXPECT_EQ(destroy(object), 0); }
};

/// An object whose creation and destruction must both succeed.
template <class T>
struct Owned : std::unique_ptr<T, Destroy> {
    Owned() = default;
    explicit Owned(T* object, Caller caller = {}) : std::unique_ptr<T, Destroy>{object} {
        ok(object == nullptr ? -1 : 0, caller);
    }
    operator T*() const { return this->get(); }
};

/// The first device, or null.
ibv_context* open_device();
ibv_port_attr port_of(ibv_context* context);
ibv_device_attr limits_of(ibv_context* context);

/// The way to a port by its first GID and its LID.
ibv_ah_attr path_to(ibv_context* context);

Owned<ibv_srq> create_srq(ibv_pd* pd, std::uint32_t depth);

struct Remote {
    std::uint64_t address = 0;
    std::uint32_t key = 0;
};

inline constexpr unsigned full_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                                        IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND;
inline constexpr std::uint32_t grh_size = sizeof(ibv_grh);

/// All that a QP needs, and the means to use one.
struct Queues {
    static constexpr std::uint32_t depth = 128;
    static constexpr std::uint32_t max_inline = 256;

    explicit Queues(ibv_context* its_context, std::size_t size = 4096);
    Queues(const Queues&) = delete;
    Queues& operator=(const Queues&) = delete;
    ~Queues();  // Out of line, or the static analyser would try each set of empty owners in every test.

    [[nodiscard]] ibv_qp_init_attr_ex qp_attributes(ibv_qp_type type = IBV_QPT_RC) const;
    [[nodiscard]] ibv_sge slice(std::size_t offset, std::uint32_t length) const;
    [[nodiscard]] Remote remote(std::size_t offset = 0) const { return {slice(offset, 0).addr, mr->rkey}; }

    /// Puts text at the start of the memory, and gives back what is there.
    ibv_sge store(const std::string& text);
    [[nodiscard]] std::string text(std::size_t length, std::size_t offset = 0) const;

    /// A signalled request, which points to `data`.
    static ibv_send_wr request(ibv_wr_opcode opcode, ibv_sge& data, Remote target = {}, std::uint64_t id = 0);
    [[nodiscard]] int post(ibv_send_wr request) const;
    void post(ibv_wr_opcode opcode, ibv_sge data, Remote target = {}, std::uint64_t id = 0, Caller caller = {}) const;
    void perform(ibv_wr_opcode opcode, ibv_sge data, Remote target = {}, Caller caller = {}) const;
    void send_datagram(const std::string& text, ibv_ah* ah, std::uint32_t qp_number, std::uint32_t qkey);

    /// Offers the whole of the memory.
    void post_receive(std::uint64_t id = 0, Caller caller = {}) const;

    ibv_wc completion(ibv_wc_status status = IBV_WC_SUCCESS, Caller caller = {}) const;
    [[nodiscard]] bool no_completion() const;
    [[nodiscard]] ibv_qp_attr query() const;
    void move_to(ibv_qp_state state) const;

    ibv_context* context;
    std::vector<char> memory;
    Owned<ibv_pd> pd;
    Owned<ibv_mr> mr;
    Owned<ibv_comp_channel> channel;
    Owned<ibv_cq> cq;
    ibv_qp* qp = nullptr;
};

/// Queues whose QP is driven by hand.
struct End : Queues {
    static constexpr std::uint32_t qkey = 0x1234;

    explicit End(ibv_context* its_context, ibv_qp_type type = IBV_QPT_RC, std::size_t size = 4096);

    /// Replaces the QP.
    void open(ibv_qp_init_attr_ex attributes, Caller caller = {});

    /// From RESET to RTS.
    void aim_at(const Queues& peer);

    std::uint8_t ack_timeout = 18;
    Owned<ibv_qp> own_qp;
};

void join(End& a, End& b);

/// Sends a message and checks that it arrives.
void deliver(Queues& from, Queues& to, Caller caller = {});

/// A device with two RC QPs that are joined.
struct Pair {
    Pair() { join(near, far); }

    Owned<ibv_context> context{open_device()};
    End near{context};
    End far{context};
};

struct Joined : testing::Test, Pair {};

}  // namespace rpdk::verbs_test
