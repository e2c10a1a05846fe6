// Preloaded into a stock program, it tells the test when a client may start. The programs' own messages come too
// early, if at all, and stay in a buffer.

#include <dlfcn.h>
#include <sys/socket.h>

#include <cstdio>

namespace {

[[gnu::constructor]] void flush_each_line() { std::setvbuf(stdout, nullptr, _IOLBF, 0); }

/// RTLD_NEXT would miss a library that came with a plug-in.
template <class Function>
Function* original(const char* library, const char* name) {
    return reinterpret_cast<Function*>(dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), name));
}

bool is_local(int socket) {
    int domain = 0;
    socklen_t size = sizeof domain;
    return getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &size) == 0 && domain == AF_UNIX;
}

}  // namespace

extern "C" int listen(int fd, int n) noexcept {
    const int status = original<int(int, int)>("libc.so.6", "listen")(fd, n);
    if (status == 0 && !is_local(fd)) { std::fputs("[listen]\n", stderr); }
    return status;
}

extern "C" int rdma_listen(void* id, int backlog) {
    const int status = original<int(void*, int)>("librdmacm.so.1", "rdma_listen")(id, backlog);
    if (status == 0) { std::fputs("[rdma_listen]\n", stderr); }
    return status;
}
