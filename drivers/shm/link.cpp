// Packets into and out of rings.

#include "shm/link.hpp"

#include <thread>

#include "shm/device.hpp"

namespace rpdk::shm {
namespace {

using Slot = RingMemory::Slot;

/// For so long a sender goes by what the directory last said of a group.
constexpr Duration membership_lease = std::chrono::microseconds{200};

/// So that the writer gets room back, and fills it, while the rest is being read.
constexpr std::uint32_t bytes_per_read = RingMemory::arena_bytes / 8;

/// A private copy, since the sender could change what we have checked. A record always has this much behind its start.
struct alignas(16) Headers {
    std::array<std::byte, 48> bytes;
};
static_assert(ib::max_header <= sizeof(Headers) && sizeof(Headers) <= sizeof(Slot::record));

std::string group_topic(const IpAddress& group) { return "group " + group.str(); }

}  // namespace

// ---- Sending.

unsigned Link::aim(const Route& route, std::uint32_t qp) noexcept {
    const Station station = Station::of(route.lid, qp_worker.get(qp));
    traits_ = Slot::service_level(route.service_level);
    if (latest_ == nullptr || latest_->station != station) [[unlikely]] {
        leave_outlet();
        latest_ = route.lid != 0 ? outlet_to(station) : nullptr;
    }
    if (latest_ != nullptr && !route.has_grh && device_.port_state.enabled()) [[likely]] {
        const unsigned room = latest_->room(burst / 4);
        aimed_ = latest_;
        if (room != Outlet::stalled) [[likely]] { return room; }
    }
    return aim_through_staging(route, station);
}

/// For packets that need a GRH, or go to several rings, or to none.
unsigned Link::aim_through_staging(const Route& route, Station station) noexcept {
    leave_outlet();
    if (!device_.port_state.enabled()) {
        drops_.push_back(Counter::drop_port_disabled);
        return burst;
    }
    traits_ |= Slot::has_grh(route.has_grh ? 1 : 0);
    std::memcpy(staged_.data(), &route.grh, grh_bytes);

    unsigned least = burst;
    for (const Station each :
         route.lid != 0 ? std::span{&station, 1} : members_of(IpAddress::from_gid(route.grh.dgid))) {
        Outlet* const outlet = route.lid != 0 ? latest_ : outlet_to(each);
        const unsigned room = outlet != nullptr ? outlet->room(1) : Outlet::stalled;
        if (room == Outlet::stalled) {
            drops_.push_back(outlet == nullptr ? Counter::tx_drop_unreachable : Counter::tx_drop_port_stalled);
        } else {
            targets_.push_back(outlet);
            least = std::min(least, room);
        }
    }
    return least;
}

std::span<const Station> Link::members_of(const IpAddress& group) {
    if (group != group_.address || worker_.now() - group_.read_at > membership_lease) {
        group_ = {group, worker_.now(), device_.directory().stations(group_topic(group))};
    }
    return group_.members;
}

Result<Directory::Entry> Link::join(const IpAddress& group) {
    const std::string topic = group_topic(group);
    const bool known = device_.directory().has(topic, station_);
    Directory::Entry entry = RPDK_TRY(device_.directory().announce(topic, station_));
    if (!known) { std::this_thread::sleep_for(membership_lease); }
    return entry;
}

void Link::send_staged(std::uint32_t bytes) noexcept {
    constexpr std::uint32_t icrc_bytes = 4;  // There is none, but a GRH counts it (IBTA volume 1, 8.3.4).
    store(&staged_[offsetof(ibv_grh, paylen)], Be16{static_cast<std::uint16_t>(bytes + icrc_bytes)});
    const Bytes record =
        Bytes{staged_}.first(grh_bytes + bytes).subspan(Slot::has_grh.get(traits_) != 0 ? 0 : grh_bytes);
    for (Outlet* const outlet : targets_) {
        copy_bytes(outlet->writer().start(record.size()), record);
        outlet->writer().publish(record.size(), traits_);
    }
    counters_.add(Counter::tx_packets, targets_.size());
    for (const Counter cause : drops_) { counters_.add(cause); }
}

void Link::leave_outlet() noexcept {
    if (Outlet* const outlet = std::exchange(aimed_, nullptr)) {
        outlet->writer().finish();
        outlet->end_copying();
        outlet->wake_reader();
    }
    for (Outlet* const outlet : targets_) { outlet->wake_reader(); }
    targets_.clear();
    drops_.clear();
}

// ---- Receiving.

/// Hands over each run of packets that go to one QP.
void Link::read(Inlet& inlet) noexcept {
    std::array<Headers, burst> headers;
    std::array<ib::Packet, burst> packets;
    std::size_t count = 0;
    std::uint32_t run_word = 0;
    const auto end_run = [&] { deliver(inlet, std::span{packets}.first(std::exchange(count, 0)), run_word, nullptr); };

    // A lone packet is the program's at once: to look behind it would cost a cache miss.
    const unsigned most = std::exchange(inlet.streaming, true) ? burst : 1;
    unsigned taken = 0;
    for (std::uint32_t bytes = 0; taken < most && bytes < bytes_per_read; ++taken) {
        const std::uint32_t word = inlet.reader.peek();
        if (!inlet.reader.is_record(word)) { break; }
        const std::uint32_t length = Slot::length.get(word);
        if (length > max_record) [[unlikely]] {
            break_off(inlet, "its ring holds an impossible length");
            break;
        }
        const Bytes record = inlet.reader.take(length);
        bytes += length;
        if (Slot::has_grh.get(word) != 0) [[unlikely]] {
            end_run();
            read_global(inlet, record, word);
            continue;
        }
        std::memcpy(&headers[taken], record.data(), sizeof(Headers));
        const std::uint32_t qp = ib::Bth::qp.get(view<ib::Bth>(headers[taken].bytes.data()).destination);
        if (count != 0 && (qp != packets[0].destination_qp() || Slot::service_level.get(word ^ run_word) != 0)) {
            end_run();
        }
        run_word = word;
        if (packets[count].assign(record, headers[taken].bytes.data())) [[likely]] {
            ++count;
        } else {
            counters_.add(Counter::rx_drop_malformed);
        }
    }
    end_run();
    inlet.reader.release();
    counters_.add(Counter::rx_packets, taken);
}

void Link::read_global(Inlet& inlet, Bytes record, std::uint32_t word) noexcept {
    if (record.size() < grh_bytes + sizeof(ib::Bth) + sizeof(ib::Deth)) {
        return counters_.add(Counter::rx_drop_malformed);
    }
    auto grh = load<ibv_grh>(record.data());
    grh.sgid = gid_of(inlet.station.lid()).gid();
    Headers headers{};
    copy_bytes(headers.bytes.data(), record.subspan(grh_bytes, std::min(record.size() - grh_bytes, sizeof headers)));
    ib::Packet packet{};
    if (!packet.assign(record.subspan(grh_bytes), headers.bytes.data())) {
        return counters_.add(Counter::rx_drop_malformed);
    }
    deliver(inlet, {&packet, 1}, word, &grh);
}

void Link::deliver(const Inlet& inlet, std::span<const ib::Packet> packets, std::uint32_t word,
                   const ibv_grh* grh) noexcept {
    if (packets.empty()) { return; }
    if (!device_.port_state.enabled()) [[unlikely]] {
        return counters_.add(Counter::drop_port_disabled, packets.size());
    }
    const std::uint32_t number = packets.front().destination_qp();
    Qp* const qp = qp_worker.get(number) == station_.worker() ? device_.find_qp(number) : nullptr;
    worker_.deliver(qp, packets,
                    Arrival{inlet.station.lid(), static_cast<std::uint8_t>(Slot::service_level.get(word)), grh});
}

}  // namespace rpdk::shm
