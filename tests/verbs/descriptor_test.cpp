// The three kinds of event channel, each of which is a real descriptor.

#include <fcntl.h>
#include <sys/epoll.h>

#include <atomic>
#include <csignal>

#include "connections.hpp"

namespace rpdk::verbs_test {
namespace {

struct Source {
    virtual ~Source() = default;
    [[nodiscard]] virtual int descriptor() const = 0;

    /// Causes one event, about a new object.
    virtual void raise() = 0;
    virtual void destroy_objects() = 0;

    /// The library's call, with its status.
    virtual int get() = 0;
    virtual void acknowledge() = 0;
};

struct Completions : Source {
    [[nodiscard]] int descriptor() const override { return end.channel->fd; }
    void raise() override {
        ibv_qp_init_attr_ex attributes = end.qp_attributes();
        attributes.recv_cq = cqs.emplace_back(ibv_create_cq(context, 1, this, end.channel, 0));
        end.open(attributes);
        end.aim_at(end);
        end.post_receive();
        ok(ibv_req_notify_cq(attributes.recv_cq, 0));
        end.move_to(IBV_QPS_ERR);
    }
    void destroy_objects() override {
        end.own_qp.reset();
        cqs.clear();
    }
    int get() override { return ibv_get_cq_event(end.channel, &cq, &cq_context); }
    void acknowledge() override {
        EXPECT_EQ(cq_context, this);
        ibv_ack_cq_events(cq, 1);
    }

    Owned<ibv_context> context{open_device()};
    End end{context};
    std::vector<Owned<ibv_cq>> cqs;
    ibv_cq* cq = nullptr;
    void* cq_context = nullptr;
};

struct AsyncEvents : Source {
    [[nodiscard]] int descriptor() const override { return context->async_fd; }
    void raise() override {
        ibv_qp_init_attr_ex attributes = end.qp_attributes();
        attributes.srq = srq;
        attributes.qp_context = this;
        end.qp = qps.emplace_back(ibv_create_qp_ex(context, &attributes));
        end.aim_at(end);
        end.move_to(IBV_QPS_ERR);
    }
    void destroy_objects() override { qps.clear(); }
    int get() override { return ibv_get_async_event(context, &event); }
    void acknowledge() override {
        EXPECT_EQ(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
        EXPECT_EQ(event.element.qp->qp_context, this);
        ibv_ack_async_event(&event);
    }

    Owned<ibv_context> context{open_device()};
    End end{context};
    Owned<ibv_srq> srq = create_srq(end.pd, 1);
    std::vector<Owned<ibv_qp>> qps;
    ibv_async_event event{};
};

struct CmEvents : Source {
    [[nodiscard]] int descriptor() const override { return channel->fd; }
    void raise() override {
        ids.push_back(channel.create_id());
        ids.back()->context = this;
        ok(rdma_resolve_addr(ids.back(), nullptr, Address{1}, patience.count()));
    }
    void destroy_objects() override { ids.clear(); }
    int get() override { return rdma_get_cm_event(channel, &event); }
    void acknowledge() override {
        EXPECT_EQ(event->event, RDMA_CM_EVENT_ADDR_RESOLVED);
        EXPECT_EQ(event->id->context, this);
        ok(rdma_ack_cm_event(event));
    }

    Channel channel;
    std::vector<Owned<rdma_cm_id>> ids;
    rdma_cm_event* event = nullptr;
};

class Descriptors : public testing::TestWithParam<std::string> {
protected:
    Descriptors() {
        if (GetParam() == "Completions") { source = std::make_unique<Completions>(); }
        if (GetParam() == "AsyncEvents") { source = std::make_unique<AsyncEvents>(); }
        if (GetParam() == "CmEvents") { source = std::make_unique<CmEvents>(); }
    }
    ~Descriptors() override {
        if (waiter.joinable()) { pthread_cancel(waiter.native_handle()); }
        waiter = {};
        source->destroy_objects();
        std::signal(SIGUSR1, SIG_DFL);
    }

    void take() {
        ASSERT_TRUE(readable(source->descriptor()));
        ok(source->get());
        source->acknowledge();
    }

    /// Starts a thread that blocks for an event, and leaves what came of it in `outcome`.
    pthread_t start_waiter() {
        waiter = std::jthread{[this] { outcome = error_of(source->get()); }};
        std::this_thread::sleep_for(a_while);
        return waiter.native_handle();
    }

    static void catch_signal(int flags) {
        struct sigaction action {};
        action.sa_handler = [](int /*signal*/) {};
        action.sa_flags = flags;
        ok(sigaction(SIGUSR1, &action, nullptr));
    }

    static constexpr int still_waiting = -1;
    std::unique_ptr<Source> source;
    std::atomic<int> outcome{still_waiting};
    std::jthread waiter;
};

TEST_P(Descriptors, AreReadableExactlyWhileAnEventWaits) {
    EXPECT_EQ(fcntl(source->descriptor(), F_GETFD), FD_CLOEXEC);
    EXPECT_FALSE(readable(source->descriptor(), a_while));
    source->raise();
    source->raise();
    take();
    take();
    EXPECT_FALSE(readable(source->descriptor(), a_while));
}

TEST_P(Descriptors, GiveAnEdgeForEachEvent) {
    const int poller = epoll_create1(EPOLL_CLOEXEC);
    epoll_event interest{.events = EPOLLIN | EPOLLET};
    ok(epoll_ctl(poller, EPOLL_CTL_ADD, source->descriptor(), &interest));
    for (int round = 0; round < 3; ++round) {
        source->raise();
        EXPECT_EQ(epoll_wait(poller, &interest, 1, patience.count()), 1);
        take();
    }
    close(poller);
}

TEST_P(Descriptors, HonourNonblocking) {
    make_nonblocking(source->descriptor());
    EXPECT_EQ(error_of(source->get()), EAGAIN);
    source->raise();
    take();
    EXPECT_EQ(error_of(source->get()), EAGAIN);
}

TEST_P(Descriptors, AreInterruptedByASignal) {
    catch_signal(0);
    const pthread_t thread = start_waiter();
    await([&] {
        pthread_kill(thread, SIGUSR1);  // Again and again, since it may not have blocked yet.
        return outcome != still_waiting;
    });
    waiter.join();
    EXPECT_EQ(outcome, EINTR);
}

TEST_P(Descriptors, BlockThroughASignalThatRestartsUntilTheEvent) {
    catch_signal(SA_RESTART);
    ok(pthread_kill(start_waiter(), SIGUSR1));
    std::this_thread::sleep_for(a_while);
    EXPECT_EQ(outcome, still_waiting);
    source->raise();
    waiter.join();
    ASSERT_EQ(outcome, 0);
    source->acknowledge();
}

TEST_P(Descriptors, OutliveAWaiterThatIsCancelled) {
    ok(pthread_cancel(start_waiter()));
    waiter.join();
    EXPECT_EQ(outcome, still_waiting);
    source->raise();
    take();
}

TEST_P(Descriptors, DropTheEventsOfDestroyedObjects) {
    source->raise();
    ASSERT_TRUE(readable(source->descriptor()));
    source->destroy_objects();
    EXPECT_FALSE(readable(source->descriptor(), a_while));
    make_nonblocking(source->descriptor());
    EXPECT_EQ(error_of(source->get()), EAGAIN);
    source->raise();
    take();
}

TEST_P(Descriptors, KeepAnObjectUntilItsEventIsAcknowledged) {
    source->raise();
    ok(source->get());
    const std::jthread destroyer{[&] {
        source->destroy_objects();
        outcome = 0;
    }};
    std::this_thread::sleep_for(a_while);
    ASSERT_EQ(outcome, still_waiting);
    source->acknowledge();
}

INSTANTIATE_TEST_SUITE_P(, Descriptors, testing::Values("Completions", "AsyncEvents", "CmEvents"),
                         [](const auto& instance) { return instance.param; });

using Notification = Joined;

TEST_F(Notification, OfSolicitedWorkPassesOverOtherMessages) {
    ok(ibv_req_notify_cq(far.cq, 1));
    deliver(near, far);
    EXPECT_FALSE(readable(far.channel->fd, a_while));
    far.post_receive();
    ibv_sge data = near.store("wake up");
    ibv_send_wr request = End::request(IBV_WR_SEND, data);
    request.send_flags |= IBV_SEND_SOLICITED;
    ok(near.post(request));
    EXPECT_TRUE(readable(far.channel->fd));
}

TEST_F(Notification, GoesOnlyToTheContextOfItsObject) {
    AsyncEvents other;
    other.raise();
    EXPECT_TRUE(readable(other.descriptor()));
    EXPECT_FALSE(readable(context->async_fd, a_while));
}

}  // namespace
}  // namespace rpdk::verbs_test
