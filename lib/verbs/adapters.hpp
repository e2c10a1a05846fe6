#pragma once

#include <vector>

#include "verbs/objects.hpp"

namespace rpdk::verbs {

/// A device, as ibv_get_device_list() shows it.
struct Listing : ibv_device {
    /// Vendors' libraries read a pointer here, just past the ibv_device, to tell whether it is theirs.
    std::array<void*, 8> nobodys;
};

/// It is opened when it is first listed, and lasts as long as the process.
class Adapter final : public Listing, Subscriber {
public:
    Adapter(Device opened, unsigned index, bool on_eal, const std::optional<cpu_set_t>& cpus);

    /// This process's own adapter of that name: a forked child gets a new one.
    static Result<Adapter*> own(const ibv_device& listed);

    Engine engine;
    std::vector<Context*> contexts;  ///< The engine guards it.

private:
    void on_event(const Event& event) override;
};

}  // namespace rpdk::verbs
