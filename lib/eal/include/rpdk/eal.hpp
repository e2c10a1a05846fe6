#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <rpdk/device.hpp>
#include <rpdk/error.hpp>

namespace rpdk {

/// DPDK's environment, and the RDMA devices that its arguments name. The EAL is cleaned up when this and every device
/// are gone; with a memif port, which would crash that, only its ports are closed.
class Eal {
public:
    /// Takes a command line: the program's name, EAL arguments and, after "--", the program's own. It opens each
    /// `--vdev rdma_*` and gives the rest to rte_eal_init(). With no free hugepages it runs on ordinary pages.
    /// A program that already runs an EAL keeps it, and only the RDMA devices are opened.
    static Result<Eal> start(std::span<const std::string> command_line);
    static Result<Eal> start(int argc, const char* const* argv);

    Eal(Eal&&) noexcept = default;
    Eal& operator=(Eal&&) noexcept = default;

    /// The program's name, and what followed "--".
    [[nodiscard]] std::span<const std::string> program_arguments() const noexcept { return program_arguments_; }

    /// The devices from the command line, in its order.
    [[nodiscard]] std::span<const Device> devices() const noexcept { return devices_; }

    /// The device of that name, or with no name the first.
    Result<Device> device(std::string_view name = {}) const;

    /// Opens one more device from the text of a --vdev argument. It is not added to devices(), so it closes when the
    /// program lets go of it.
    Result<Device> open(std::string_view specification) const;

    [[nodiscard]] unsigned lcore_count() const noexcept;

    /// From the main lcore: runs `job` on every lcore at once, and waits for all. The main lcore has index 0.
    void run_on_each_lcore(const std::function<void(unsigned index)>& job) const;

private:
    class Runtime;
    Eal() = default;

    std::shared_ptr<Runtime> runtime_;
    std::vector<Device> devices_;
    std::vector<std::string> program_arguments_;
};

}  // namespace rpdk
