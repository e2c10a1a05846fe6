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

}  // namespace

Request write_request(const Session& session, const ConnectionManager::Port& port, Bytes data) noexcept {
    const Offer& ours = session.ours;
    const Terms& terms = session.terms;
    const ibv_global_route& route = terms.path.grh;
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
                    .primary = {.local_lid = permissive_lid,
                                .remote_lid = permissive_lid,
                                .local_gid = IpAddress::from_gid(port.gids[route.sgid_index].gid),
                                .remote_gid = IpAddress::from_gid(route.dgid),
                                .flow_and_rate = Path::flow_label(route.flow_label),
                                .traffic_class = route.traffic_class,
                                .hop_limit = route.hop_limit,
                                .level = byte(Path::service_level(terms.path.sl)),
                                .timeout = byte(Path::ack_timeout(terms.ack_timeout))},
                    .ip = {.ip = byte(IpService::ip_version(session.peer.address.is_v4() ? 4 : 6)),
                           .source_port = session.local.port,
                           .source = to_service(session.local.address),
                           .destination = to_service(session.peer.address)}};
    copy_bytes(request.data.data(), data);
    return request;
}

Reply write_reply(const Session& session, const ConnectionManager::Port& port, Bytes data) noexcept {
    const Offer& ours = session.ours;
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
    const std::uint64_t service_port = request.service_id - IpService::tcp_ports;
    const std::uint32_t ip_version = IpService::ip_version.get(request.ip.ip);
    const std::uint32_t mtu = Request::mtu.get(request.mtu_and_rnr);
    if (service_port > UINT16_MAX || request.ip.version >> 4 != 0 || (ip_version != 4 && ip_version != 6)) {
        return Reason::invalid_service;
    }
    if (Request::transport.get(request.timeout_and_service) != 0) { return Reason::invalid_transport; }
    if (mtu < IBV_MTU_256 || mtu > port.mtu) { return Reason::invalid_mtu; }

    session.local = {from_service(request.ip.destination, ip_version == 4), static_cast<std::uint16_t>(service_port)};
    session.peer = {from_service(request.ip.source, ip_version == 4), request.ip.source_port};
    session.private_data.assign(request.data.begin(), request.data.end());
    session.theirs = {.qp = number.get(request.qp_and_resources),
                      .psn = number.get(request.psn_and_retries),
                      .responder_resources = byte(request.qp_and_resources),
                      .initiator_depth = byte(request.initiator_depth),
                      .rnr_retry_count = byte(Request::retry_count.get(request.mtu_and_rnr))};

    // The addresses are those of the packet, whatever the message claims, so that no one can aim us at a third party.
    session.terms = {.path = path,
                     .mtu = static_cast<ibv_mtu>(mtu),
                     .retry_count = byte(Request::retry_count.get(request.psn_and_retries)),
                     .ack_timeout = byte(Path::ack_timeout.get(request.primary.timeout))};
    session.terms.path.grh.flow_label = Path::flow_label.get(request.primary.flow_and_rate);
    session.terms.path.grh.traffic_class = request.primary.traffic_class;
    return Reason::none;
}

void read_reply(const Reply& reply, Session& session) {
    session.private_data.assign(reply.data.begin(), reply.data.end());
    session.theirs = {.qp = number.get(reply.qp),
                      .psn = number.get(reply.psn),
                      .responder_resources = reply.responder_resources,
                      .initiator_depth = reply.initiator_depth,
                      .rnr_retry_count = byte(Reply::rnr_retry_count.get(reply.rnr_and_srq))};
}

}  // namespace rpdk::ib::cm
