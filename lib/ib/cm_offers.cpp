#include "ib/cm_offers.hpp"

namespace rpdk::ib::cm {
namespace {

// For peers that time their own resends by what we announce: about a second, 15 times.
constexpr std::uint32_t announced_response_timeout = 18;
constexpr std::uint32_t announced_resends = 15;
constexpr std::uint32_t announced_ack_delay = 15;

constexpr std::uint16_t permissive_lid = 0xffff;
constexpr std::uint16_t default_pkey = 0xffff;

constexpr std::uint8_t byte(std::uint32_t value) { return static_cast<std::uint8_t>(value); }

IpAddress to_service(IpAddress address) {
    if (address.is_v4()) { address.bytes[10] = address.bytes[11] = 0; }
    return address;
}

IpAddress from_service(const IpAddress& field, bool v4) { return v4 ? IpAddress::v4(field.v4_octets()) : field; }

IpService write_endpoints(const Session& session) {
    return {.ip = byte(IpService::ip_version(session.peer.address.is_v4() ? 4 : 6)),
            .source_port = session.local.port,
            .source = to_service(session.local.address),
            .destination = to_service(session.peer.address)};
}

bool read_endpoints(const IpService& service, std::uint64_t port, Session& session) {
    const std::uint32_t ip_version = IpService::ip_version.get(service.ip);
    if (port > UINT16_MAX || service.version >> 4 != 0 || (ip_version != 4 && ip_version != 6)) { return false; }
    session.local = {from_service(service.destination, ip_version == 4), static_cast<std::uint16_t>(port)};
    session.peer = {from_service(service.source, ip_version == 4), service.source_port};
    return true;
}

Path write_path(const ConnectionTerms& terms, const ConnectionManager::Port& port) {
    const ibv_ah_attr& path = terms.path;
    return {.local_lid = port.lid != 0 ? port.lid : permissive_lid,
            .remote_lid = path.dlid != 0 ? path.dlid : permissive_lid,
            .local_gid = IpAddress::from_gid(port.gids[path.grh.sgid_index].gid),
            .remote_gid = IpAddress::from_gid(path.grh.dgid),
            .flow_and_rate = Path::flow_label(path.grh.flow_label),
            .traffic_class = path.grh.traffic_class,
            .hop_limit = path.grh.hop_limit,
            .level = byte(Path::service_level(path.sl) | Path::subnet_local(path.is_global == 0 ? 1 : 0)),
            .timeout = byte(Path::ack_timeout(terms.ack_timeout))};
}

}  // namespace

Request write_request(const Session& session, const ConnectionManager::Port& port, Bytes data) noexcept {
    const QpOffer& ours = session.ours;
    const ConnectionTerms& terms = session.terms;
    constexpr std::uint32_t timeout = Request::response_timeout(announced_response_timeout);
    Request request{.service_id = IpService::tcp_ports + session.peer.port,
                    .guid = std::bit_cast<decltype(Request::guid)>(port.guid),
                    .qp_and_resources = number(ours.qp) | last_byte(ours.responder_resources),
                    .initiator_depth = last_byte(ours.initiator_depth),
                    .timeout_and_service = timeout,
                    .psn_and_retries = number(ours.psn) | timeout | Request::retry_count(terms.retry_count),
                    .pkey = default_pkey,
                    .mtu_and_rnr = byte(Request::mtu(terms.mtu) | Request::retry_count(ours.rnr_retry_count)),
                    .resends_and_srq = byte(Request::max_resends(announced_resends) | Request::srq(ours.srq ? 1 : 0)),
                    .primary = write_path(terms, port),
                    .ip = write_endpoints(session)};
    copy_bytes(request.data.data(), data);
    return request;
}

Reply write_reply(const Session& session, const ConnectionManager::Port& port, Bytes data) noexcept {
    const QpOffer& ours = session.ours;
    Reply reply{.qp = number(ours.qp),
                .psn = number(ours.psn),
                .responder_resources = ours.responder_resources,
                .initiator_depth = ours.initiator_depth,
                .delay = byte(Reply::ack_delay(announced_ack_delay)),
                .rnr_and_srq = byte(Reply::rnr_retry_count(ours.rnr_retry_count) | Reply::srq(ours.srq ? 1 : 0)),
                .guid = std::bit_cast<decltype(Reply::guid)>(port.guid)};
    copy_bytes(reply.data.data(), data);
    return reply;
}

Reason read_request(const Request& request, const ibv_ah_attr& path, const ConnectionManager::Port& port,
                    Session& session) {
    const std::uint32_t mtu = Request::mtu.get(request.mtu_and_rnr);
    if (!read_endpoints(request.ip, request.service_id - IpService::tcp_ports, session)) {
        return Reason::invalid_service;
    }
    if (Request::transport.get(request.timeout_and_service) != 0) { return Reason::invalid_transport; }
    if (mtu < IBV_MTU_256 || mtu > port.mtu) { return Reason::invalid_mtu; }

    session.private_data.assign(request.data.begin(), request.data.end());
    session.theirs = {.qp = number.get(request.qp_and_resources),
                      .psn = number.get(request.psn_and_retries),
                      .responder_resources = byte(request.qp_and_resources),
                      .initiator_depth = byte(request.initiator_depth),
                      .rnr_retry_count = byte(Request::retry_count.get(request.mtu_and_rnr)),
                      .srq = Request::srq.get(request.resends_and_srq) != 0};

    // The addresses are those of the packet, whatever the message claims, so that no one can aim us at a third party.
    session.terms = {.path = path,
                     .mtu = static_cast<ibv_mtu>(mtu),
                     .retry_count = byte(Request::retry_count.get(request.psn_and_retries)),
                     .ack_timeout = byte(Path::ack_timeout.get(request.primary.timeout))};
    session.terms.path.grh.flow_label = Path::flow_label.get(request.primary.flow_and_rate);
    session.terms.path.grh.traffic_class = request.primary.traffic_class;
    if (path.is_global == 0) { session.terms.path.grh.dgid = request.primary.local_gid.gid(); }  // Only to be shown.
    return Reason::none;
}

void read_reply(const Reply& reply, Session& session) {
    session.private_data.assign(reply.data.begin(), reply.data.end());
    session.theirs = {.qp = number.get(reply.qp),
                      .psn = number.get(reply.psn),
                      .responder_resources = reply.responder_resources,
                      .initiator_depth = reply.initiator_depth,
                      .rnr_retry_count = byte(Reply::rnr_retry_count.get(reply.rnr_and_srq)),
                      .srq = Reply::srq.get(reply.rnr_and_srq) != 0};
}

LookupRequest write_lookup(const Session& session, Bytes data) noexcept {
    LookupRequest request{
        .pkey = default_pkey, .service_id = IpService::udp_ports + session.peer.port, .ip = write_endpoints(session)};
    copy_bytes(request.data.data(), data);
    return request;
}

LookupReply write_lookup_reply(const Session& session, LookupStatus status, Bytes data) noexcept {
    LookupReply reply{.status = status,
                      .qp = number(session.ours.qp),
                      .service_id = IpService::udp_ports + session.local.port,
                      .qkey = session.ours.qkey};
    copy_bytes(reply.data.data(), data);
    return reply;
}

bool read_lookup(const LookupRequest& request, const ibv_ah_attr& path, Session& session) {
    session.space = ServiceSpace::datagram;
    session.terms.path = path;
    session.private_data.assign(request.data.begin(), request.data.end());
    return read_endpoints(request.ip, request.service_id - IpService::udp_ports, session);
}

void read_lookup_reply(const LookupReply& reply, Session& session) {
    session.private_data.assign(reply.data.begin(), reply.data.end());
    session.reject_reason = static_cast<std::uint16_t>(reply.status);
    if (reply.status == LookupStatus::found) { session.theirs = {.qp = number.get(reply.qp), .qkey = reply.qkey}; }
}

}  // namespace rpdk::ib::cm
