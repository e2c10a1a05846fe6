#pragma once

#include <vector>

#include "verbs/objects.hpp"

namespace rpdk::verbs {

/// A device, as ibv_get_device_list() shows it. Listing opens nothing, so a program may list and then fork.
struct Listing : ibv_device {
    /// Vendors' libraries read a pointer here, just past the ibv_device, to tell whether it is theirs.
    std::array<void*, 8> nobodys;
};

/// An open device. It lasts as long as the process.
class Adapter final : Subscriber {
public:
    Adapter(Device opened, std::optional<unsigned> lcore, const std::optional<cpu_set_t>& cpus)
        : engine{std::move(opened), lcore, cpus, *this} {}

    /// The first call in a process opens all its devices.
    static Result<Adapter*> of(const ibv_device& listed);

    Engine engine;
    std::vector<Context*> contexts;  ///< The engine guards it.

private:
    void on_event(const Event& event) override;
};

}  // namespace rpdk::verbs
