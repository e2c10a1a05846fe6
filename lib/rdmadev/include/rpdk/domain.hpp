#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include <rpdk/error.hpp>
#include <rpdk/owner.hpp>
#include <rpdk/queues.hpp>
#include <rpdk/work.hpp>

// Protection domains, regions, windows and address handles serve every worker, and may be used from any thread.

namespace rpdk {

namespace driver {
class Ah;
class Mr;
class Mw;
class Pd;
struct RegionSetup;
}  // namespace driver

class ProtectionDomain;
class Worker;

/// What a re-registration changes; what is left empty stays.
struct RegionChange {
    const ProtectionDomain* domain = nullptr;
    std::optional<std::span<std::byte>> memory{};
    std::optional<unsigned> access{};
};

/// Destroying a region returns only when neither a worker nor a peer can touch its memory, even through a window.
class MemoryRegion : public internal::Owner<driver::Mr> {
public:
    /// For a fast region these are the key as allocated, and both address() and length() are zero.
    [[nodiscard]] std::uint32_t local_key() const noexcept { return local_key_; }
    [[nodiscard]] std::uint32_t remote_key() const noexcept { return remote_key_; }

    /// What requests call the region's first byte.
    [[nodiscard]] std::uint64_t address() const noexcept { return address_; }
    [[nodiscard]] std::uint64_t length() const noexcept { return length_; }

    [[nodiscard]] ibv_sge slice(std::uint64_t offset, std::uint32_t length) const noexcept {
        return {address_ + offset, length, local_key_};
    }
    [[nodiscard]] RemoteMemory remote(std::uint64_t offset = 0) const noexcept {
        return {address_ + offset, remote_key_};
    }

    /// For regions from register_memory(). The keys may change. On failure the region stays as it was.
    Result<> reregister(const RegionChange& change);

private:
    friend class ProtectionDomain;
    static Result<MemoryRegion> create(const std::shared_ptr<driver::Pd>& domain, const driver::RegionSetup& setup);
    void copy_keys() noexcept;

    // Copies, so that slice() is inline.
    std::uint64_t address_ = 0;
    std::uint64_t length_ = 0;
    std::uint32_t local_key_ = 0;
    std::uint32_t remote_key_ = 0;
};

/// Bind it with QueuePair::enqueue_bind(). Type 1 serves the whole domain and is rebound at will. Type 2 serves only
/// the QP that bound it, and must be invalidated before it is bound again.
class MemoryWindow : public internal::Owner<driver::Mw> {
public:
    /// The key as allocated. Each bind chooses a new low byte.
    [[nodiscard]] std::uint32_t key() const noexcept;
    [[nodiscard]] ibv_mw_type type() const noexcept;
};

/// Keep it until the datagrams that name it have completed.
class AddressHandle : public internal::Owner<driver::Ah> {
public:
    [[nodiscard]] Destination to(std::uint32_t qp, std::uint32_t qkey) const noexcept;
    [[nodiscard]] ibv_ah_attr query() const noexcept;
    Result<> modify(const ibv_ah_attr& path);
};

class ProtectionDomain : public internal::Owner<driver::Pd> {
public:
    /// Registers any mapped memory, and makes it resident. `access` takes ibv_access_flags. Requests address the
    /// region by its virtual address, from `address` if that is given, or from zero with IBV_ACCESS_ZERO_BASED.
    Result<MemoryRegion> register_memory(std::span<std::byte> memory, unsigned access,
                                         std::optional<std::uint64_t> address = {}) const;

    /// A physical region: pages that need not be adjacent, addressed as one range.
    Result<MemoryRegion> register_pages(const PageList& memory, unsigned access) const;

    /// One key for all the memory that the device can reach, by virtual address and with no range check.
    /// Remote rights hand the whole process to any peer that learns the key.
    Result<MemoryRegion> register_dma(unsigned access = IBV_ACCESS_LOCAL_WRITE) const;

    /// A region with no memory, until QueuePair::enqueue_fast_register() gives it some.
    Result<MemoryRegion> allocate_fast_region(std::uint32_t max_pages) const;

    Result<MemoryWindow> allocate_window(ibv_mw_type type) const;
    Result<AddressHandle> create_address_handle(const ibv_ah_attr& path) const;
    Result<SharedReceiveQueue> create_srq(const Worker& worker, const SrqConfig& config = {}) const;

    /// The QP starts in RESET.
    Result<QueuePair> create_qp(const QpConfig& config) const;
};

}  // namespace rpdk
