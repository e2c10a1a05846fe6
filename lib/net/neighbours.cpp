#include "net/neighbours.hpp"

#include <algorithm>

#include "base/failures.hpp"

namespace rpdk::net {
namespace {

using namespace std::chrono_literals;

constexpr Duration lifetime = 30s;
constexpr Duration recheck_on_use = 1s;  // A peer that restarts on a virtual port has a new MAC address.

}  // namespace

Result<std::shared_ptr<const Neighbour>> Neighbours::resolve(const IpAddress& address, Time now) {
    if (entries_.size() >= max_entries && !entries_.contains(address) &&
        std::erase_if(entries_, [](const auto& pair) { return !pair.second.in_use(); }) == 0) {
        return fail(std::errc::no_buffer_space, fmt::format("{} neighbours are in use, the limit", max_entries),
                    "destroy QPs or address handles that are not needed");
    }
    const auto [position, added] = entries_.try_emplace(address);
    Entry& entry = position->second;
    const Reachability reachability = entry.neighbour->state().reachability;
    if (added || reachability == Reachability::unreachable) {
        entry.neighbour->set({});
        start_asking(entry, now);
    } else if (reachability == Reachability::reachable && now - entry.confirmed_at > recheck_on_use) {
        start_asking(entry, now);
    }
    return entry.neighbour;
}

void Neighbours::learn(const IpAddress& address, const MacAddress& mac, bool wanted, Time now) {
    if (!entries_.contains(address) && (!wanted || entries_.size() >= max_entries / 2)) { return; }
    Entry& entry = entries_[address];
    entry.neighbour->set({mac, Reachability::reachable});
    entry.confirmed_at = now;
    entry.asking_since = entry.ask_at = now + lifetime;
    deadline_ = std::min(deadline_, entry.ask_at);
}

void Neighbours::refresh(Time now) noexcept {
    for (auto& [address, entry] : entries_) { start_asking(entry, now); }
}

void Neighbours::start_asking(Entry& entry, Time now) noexcept { deadline_ = entry.asking_since = entry.ask_at = now; }

Time Neighbours::poll(Time now, const std::function<void(const IpAddress&)>& solicit) {
    if (now < deadline_) { return deadline_; }
    std::erase_if(entries_, [&](const auto& pair) { return now >= pair.second.ask_at && !pair.second.in_use(); });
    deadline_ = never;
    for (auto& [address, entry] : entries_) {
        if (now >= entry.ask_at) {
            // Time in which we did not ask, because the program did not poll, is not held against the peer.
            entry.asking_since += now - entry.ask_at;
            const Duration asked_for = now - entry.asking_since;
            // An address that has worked is kept: it is the transport that decides when a peer is dead.
            if (asked_for >= patience && entry.neighbour->state().reachability == Reachability::resolving) {
                entry.neighbour->set({{}, Reachability::unreachable});
            }
            solicit(address);
            entry.ask_at = now + std::clamp<Duration>(asked_for, 4ms, asked_for < patience ? 250ms : 1000ms);
        }
        deadline_ = std::min(deadline_, entry.ask_at);
    }
    return deadline_;
}

}  // namespace rpdk::net
