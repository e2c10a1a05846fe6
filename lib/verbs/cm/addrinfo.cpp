// rdma_getaddrinfo(). Programs build and change these lists themselves, so every part comes from malloc().

#include <netdb.h>
#include <rdma/rdma_cma.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>

namespace {

/// False if memory has run out.
bool copy_address(const sockaddr* from, socklen_t length, sockaddr*& to, socklen_t& copied) {
    if (from == nullptr || length == 0 || to != nullptr) { return true; }
    to = static_cast<sockaddr*>(std::malloc(length));
    if (to == nullptr) { return false; }
    std::memcpy(to, from, copied = length);
    return true;
}

bool asks_for_datagrams(const rdma_addrinfo& hints) {
    if (hints.ai_qp_type != 0) { return hints.ai_qp_type == IBV_QPT_UD; }
    return hints.ai_port_space == RDMA_PS_UDP || hints.ai_port_space == RDMA_PS_IPOIB;
}

/// Zero, or an error of getaddrinfo().
int look_up(const char* node, const char* service, rdma_addrinfo& result) {
    if ((result.ai_flags & RAI_FAMILY) != 0 && result.ai_family == AF_IB) { return EAI_FAMILY; }
    const bool passive = (result.ai_flags & RAI_PASSIVE) != 0;
    const bool datagrams = asks_for_datagrams(result);
    addrinfo question{};
    question.ai_flags = (passive ? AI_PASSIVE : 0) | ((result.ai_flags & RAI_NUMERICHOST) != 0 ? AI_NUMERICHOST : 0);
    question.ai_family = result.ai_family == AF_IB ? AF_UNSPEC : result.ai_family;
    question.ai_socktype = datagrams ? SOCK_DGRAM : SOCK_STREAM;
    addrinfo* answer = nullptr;
    if (const int error = getaddrinfo(node, service, &question, &answer); error != 0) { return error; }
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner{answer, freeaddrinfo};

    result.ai_flags &= RAI_PASSIVE;
    result.ai_family = answer->ai_family;
    if (result.ai_qp_type == 0) { result.ai_qp_type = datagrams ? IBV_QPT_UD : IBV_QPT_RC; }
    if (result.ai_port_space == 0) { result.ai_port_space = datagrams ? RDMA_PS_UDP : RDMA_PS_TCP; }
    const bool copied =
        copy_address(answer->ai_addr, answer->ai_addrlen, passive ? result.ai_src_addr : result.ai_dst_addr,
                     passive ? result.ai_src_len : result.ai_dst_len);
    return copied ? 0 : EAI_MEMORY;
}

}  // namespace

int rdma_getaddrinfo(const char* node, const char* service, const rdma_addrinfo* hints, rdma_addrinfo** res) {
    const bool named = node != nullptr || service != nullptr;
    if (res == nullptr || (!named && hints == nullptr)) {
        errno = EINVAL;
        return -1;
    }
    std::unique_ptr<rdma_addrinfo, decltype(&rdma_freeaddrinfo)> result{
        static_cast<rdma_addrinfo*>(std::calloc(1, sizeof(rdma_addrinfo))), rdma_freeaddrinfo};
    if (result == nullptr) { return EAI_MEMORY; }

    const rdma_addrinfo given = hints != nullptr ? *hints : rdma_addrinfo{};
    result->ai_flags = given.ai_flags;
    result->ai_family = given.ai_family;
    result->ai_qp_type = given.ai_qp_type;
    result->ai_port_space = given.ai_port_space;
    if (const int error = named ? look_up(node, service, *result) : 0; error != 0) { return error; }
    if (!copy_address(given.ai_src_addr, given.ai_src_len, result->ai_src_addr, result->ai_src_len) ||
        (!named && !copy_address(given.ai_dst_addr, given.ai_dst_len, result->ai_dst_addr, result->ai_dst_len))) {
        return EAI_MEMORY;
    }
    *res = result.release();
    return 0;
}

void rdma_freeaddrinfo(rdma_addrinfo* res) {
    while (res != nullptr) {
        for (void* part : std::initializer_list<void*>{res->ai_src_addr, res->ai_dst_addr, res->ai_src_canonname,
                                                       res->ai_dst_canonname, res->ai_route, res->ai_connect}) {
            std::free(part);
        }
        std::free(std::exchange(res, res->ai_next));
    }
}
