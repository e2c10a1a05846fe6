#include "shm/sockets.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/log.hpp"
#include "base/uncancellable.hpp"

namespace rpdk::shm {
namespace {

constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

/// Makes a socket, and calls bind() or connect() with the station's name.
Descriptor attach(std::string_view scope, Station station, int (*call)(int, const sockaddr*, socklen_t)) {
    sockaddr_un address{AF_UNIX, {}};
    const char* const end = fmt::format_to_n(&address.sun_path[1], sizeof address.sun_path - 1, "{}/{}.{}", scope,
                                             station.lid(), station.worker())
                                .out;
    const auto size = static_cast<socklen_t>(end - reinterpret_cast<const char*>(&address));
    const Uncancellable uncancellable;
    Descriptor made{[] { return socket(AF_UNIX, SOCK_SEQPACKET | socket_flags, 0); }};
    return made && call(made.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0 ? std::move(made)
                                                                                            : Descriptor{};
}

/// Anyone can bind or connect to an abstract name, so this check is what keeps users apart.
Descriptor if_same_user(Descriptor socket) {
    ucred peer{};
    socklen_t size = sizeof peer;
    if (!socket || (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid())) {
        return socket;
    }
    errno = EACCES;
    return {};
}

/// A note, and room for one descriptor.
struct Envelope {
    explicit Envelope(const Note& note) noexcept : body{const_cast<Note*>(&note), sizeof note} {
        header.msg_iov = &body;
        header.msg_iovlen = 1;
        header.msg_control = control.data();
        header.msg_controllen = CMSG_LEN(sizeof(int));
    }

    iovec body;
    msghdr header{};
    alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(int))> control{};
};

}  // namespace

Descriptor listen_at(std::string_view scope, Station station) {
    Descriptor listener = attach(scope, station, bind);
    return listener && listen(listener.get(), SOMAXCONN) == 0 ? std::move(listener) : Descriptor{};
}

Descriptor connect_to(std::string_view scope, Station station) { return if_same_user(attach(scope, station, connect)); }

Descriptor accept_from(const Descriptor& listener) {
    return if_same_user(Descriptor{[fd = listener.get()] { return accept4(fd, nullptr, nullptr, socket_flags); }});
}

bool send_note(const Descriptor& socket, const Note& note, int file) noexcept {
    Envelope envelope{note};
    std::byte* const data = store(envelope.control.data(), cmsghdr{CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS});
    store(data, file);
    if (file < 0) { envelope.header.msg_controllen = 0; }
    const Uncancellable uncancellable;
    return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) == sizeof note;
}

Heard receive_note(const Descriptor& socket, Note& note, Descriptor& file) {
    Envelope envelope{note};
    ssize_t size = 0;
    file = Descriptor{[&, fd = socket.get()] {
        // A peer that closes with notes unread leaves a reset, which comes once, ahead of what it has sent.
        do { size = recvmsg(fd, &envelope.header, MSG_CMSG_CLOEXEC); } while (size < 0 && errno == ECONNRESET);
        const bool has_file = size > 0 && envelope.header.msg_controllen >= CMSG_LEN(sizeof(int));
        return has_file ? load<int>(&envelope.control[CMSG_LEN(0)]) : -1;
    }};
    if (size < 0 && errno == EAGAIN) { return Heard::nothing; }
    if (size > 0 && !file && (envelope.header.msg_flags & MSG_CTRUNC) != 0) {
        log_once("cannot take a shm peer's memory for want of a file descriptor; raise ulimit -n");
    }
    if (size > 0 && note.version != Note::current_version) {
        log_once("a shm peer runs another version of RPDK, and is refused");
        return Heard::end;
    }
    return size == sizeof note ? Heard::note : Heard::end;
}

bool has_hung_up(const Descriptor& socket) noexcept {
    pollfd watch{socket.get(), 0, 0};
    const Uncancellable uncancellable;
    return !socket || poll(&watch, 1, 0) > 0;
}

}  // namespace rpdk::shm
