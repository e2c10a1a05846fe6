// Calls about what only the kernel's RDMA stack has. The header's inline functions refuse the rest of what RPDK lacks,
// since their entries in a context's tables are null.

#include <fcntl.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include "base/descriptor.hpp"
#include "base/uncancellable.hpp"
#include "verbs/failures.hpp"

namespace rpdk::verbs {
namespace {

std::nullptr_t no_object() noexcept {
    errno = EOPNOTSUPP;
    return nullptr;
}

}  // namespace

extern "C" {

const char* ibv_get_sysfs_path() { return "/sys"; }

/// Returns the length of the text, less a final newline.
int ibv_read_sysfs_file(const char* dir, const char* file, char* buf, std::size_t size) {
    const Uncancellable uncancellable;
    const int number = open(fmt::format("{}/{}", dir, file).c_str(), O_RDONLY | O_CLOEXEC);
    const Descriptor opened{[&] { return number; }};
    ssize_t length = opened ? read(number, buf, size) : -1;
    if (length > 0 && buf[length - 1] == '\n') { --length; }
    if (length < 0 || static_cast<std::size_t>(length) == size) { return -1; }
    buf[length] = '\0';
    return static_cast<int>(length);
}

// Objects shared between processes. Nothing can be imported, so there is nothing to give back.
ibv_context* ibv_import_device(int /*cmd_fd*/) { return no_object(); }
ibv_pd* ibv_import_pd(ibv_context* /*context*/, std::uint32_t /*pd_handle*/) { return no_object(); }
ibv_mr* ibv_import_mr(ibv_pd* /*pd*/, std::uint32_t /*mr_handle*/) { return no_object(); }
ibv_dm* ibv_import_dm(ibv_context* /*context*/, std::uint32_t /*dm_handle*/) { return no_object(); }
void ibv_unimport_pd(ibv_pd* /*pd*/) {}
void ibv_unimport_mr(ibv_mr* /*mr*/) {}
void ibv_unimport_dm(ibv_dm* /*dm*/) {}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* /*pd*/, std::uint64_t /*offset*/, std::size_t /*length*/, std::uint64_t /*iova*/,
                          int /*fd*/, int /*access*/) {
    return no_object();
}

int ibv_resolve_eth_l2_from_gid(ibv_context* /*context*/, ibv_ah_attr* /*attr*/,
                                std::uint8_t /*eth_mac*/[ETHERNET_LL_SIZE], std::uint16_t* /*vid*/) {
    return with_errno(EOPNOTSUPP);
}

// Options that vendors' adapters agree on among themselves.
int ibv_set_ece(ibv_qp* /*qp*/, ibv_ece* /*ece*/) { return with_errno(EOPNOTSUPP); }
int ibv_query_ece(ibv_qp* /*qp*/, ibv_ece* /*ece*/) { return with_errno(EOPNOTSUPP); }

}  // extern "C"
}  // namespace rpdk::verbs
