#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include <rpdk/eal.hpp>

#include "ib/roce.hpp"
#include "support/end.hpp"

struct rte_ring;

namespace rpdk::roce {

using namespace std::chrono_literals;

/// It has two lcores.
const Eal& eal();

/// A frame on the wire, which a test may read and change.
struct Frame {
    std::vector<std::byte> bytes;

    [[nodiscard]] net::Frame link() const { return net::Frame::parse(bytes).value(); }
    [[nodiscard]] bool is_roce() const { return ib::RoceFrame::is_meant(link()); }
    [[nodiscard]] ib::RoceFrame roce() const { return ib::RoceFrame::parse(link()).value(); }
    [[nodiscard]] ib::Packet packet() const { return ib::Packet::parse(roce().transport).value(); }
    [[nodiscard]] bool carries(ib::Operation operation) const { return is_roce() && packet().operation() == operation; }

    /// The bytes of a view of this frame, to change them.
    [[nodiscard]] std::byte* at(Bytes view) { return bytes.data() + (view.data() - bytes.data()); }

    /// Makes the IPv4 checksum and the ICRC right again, by the reference.
    void reseal();
};

/// Two ring ports, and a switch between them that records what it carries and spreads it over the queues.
class Switched : public testing::Test {
protected:
    static constexpr unsigned max_queues = 4;

    /// Checks that every buffer has gone back to its pool, once.
    ~Switched() override;

    /// A device on port 0 or 1.
    static Result<Device> try_open(unsigned port, const std::string& arguments);
    Device open(unsigned port, const std::string& arguments, unsigned queues = 1);

    void forward();
    void inject(unsigned port, const Frame& frame);

    /// Polls every worker of the opened devices, and `ends`.
    void await(const std::function<bool()>& done, const std::vector<End*>& ends = {}, Caller caller = {});
    void settle(const std::vector<End*>& ends = {});

    /// Returns the completion of a request from `from`.
    ibv_wc complete(End& from, End& to, const SendRequest& request);

    /// Through the connection manager.
    std::pair<Connection, Connection> connect(End& client, End& server);

    /// Sees each frame on its way to a port, and returns whether to carry it.
    std::function<bool(Frame&, unsigned to)> tap;
    std::vector<Frame> carried;
    std::vector<Device> devices;

private:
    std::array<unsigned, 2> queues_{1, 1};
    unsigned next_queue_ = 0;
};

}  // namespace rpdk::roce
