// RPDK has no rsockets. Programs also wait on ordinary descriptors with rpoll() and rselect(), so those two work.

#include <rdma/rsocket.h>

namespace {

int lacking() {
    errno = EOPNOTSUPP;
    return -1;
}

}  // namespace

int rpoll(pollfd* fds, nfds_t nfds, int timeout) { return poll(fds, nfds, timeout); }

int rselect(int nfds, fd_set* readfds, fd_set* writefds, fd_set* exceptfds, timeval* timeout) {
    return select(nfds, readfds, writefds, exceptfds, timeout);
}

int rsocket(int, int, int) { return lacking(); }
int rbind(int, const sockaddr*, socklen_t) { return lacking(); }
int rlisten(int, int) { return lacking(); }
int raccept(int, sockaddr*, socklen_t*) { return lacking(); }
int rconnect(int, const sockaddr*, socklen_t) { return lacking(); }
int rshutdown(int, int) { return lacking(); }
int rclose(int) { return lacking(); }
int rgetpeername(int, sockaddr*, socklen_t*) { return lacking(); }
int rgetsockname(int, sockaddr*, socklen_t*) { return lacking(); }
int rsetsockopt(int, int, int, const void*, socklen_t) { return lacking(); }
int rgetsockopt(int, int, int, void*, socklen_t*) { return lacking(); }
int rfcntl(int, int, ...) { return lacking(); }

ssize_t rrecv(int, void*, size_t, int) { return lacking(); }
ssize_t rrecvfrom(int, void*, size_t, int, sockaddr*, socklen_t*) { return lacking(); }
ssize_t rrecvmsg(int, msghdr*, int) { return lacking(); }
ssize_t rread(int, void*, size_t) { return lacking(); }
ssize_t rreadv(int, const iovec*, int) { return lacking(); }
ssize_t rsend(int, const void*, size_t, int) { return lacking(); }
ssize_t rsendto(int, const void*, size_t, int, const sockaddr*, socklen_t) { return lacking(); }
ssize_t rsendmsg(int, const msghdr*, int) { return lacking(); }
ssize_t rwrite(int, const void*, size_t) { return lacking(); }
ssize_t rwritev(int, const iovec*, int) { return lacking(); }

off_t riomap(int, void*, size_t, int, int, off_t) { return lacking(); }
int riounmap(int, void*, size_t) { return lacking(); }
size_t riowrite(int, const void*, size_t, off_t, int) { return static_cast<size_t>(lacking()); }
