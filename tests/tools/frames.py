"""RoCE frames and capture files, read with none of RPDK's code."""

import struct
import zlib

ETHERNET_BYTES = 14
BTH_BYTES = 12
ICRC_BYTES = 4
UDP = 17
ROCE_UDP_PORT = 4791

# The bits that routers may change, which the ICRC takes as ones (InfiniBand Architecture, 7.8.1 and annex A17).
IPV4_VARIANT = bytes.fromhex("00ff0000 00000000 ff00ffff") + bytes(8)
IPV6_VARIANT = bytes.fromhex("0fffffff 000000ff") + bytes(32)
UDP_VARIANT = bytes.fromhex("00000000 0000ffff")
BTH_VARIANT = bytes.fromhex("00000000 ff000000 00000000")

PCAP_HEADER = struct.pack("<IHHiIII", 0xa1b2c3d4, 2, 4, 0, 0, 65535, 1)
PCAP_RECORD = struct.Struct("<IIII")


class Roce:
    """A view of an untagged frame of RoCEv1, or RoCEv2 over either IP."""

    def __init__(self, frame, variant, length):
        self.frame = frame
        self._variant = variant + BTH_VARIANT
        self._bth = ETHERNET_BYTES + len(variant)
        self._icrc = ETHERNET_BYTES + length - ICRC_BYTES
        self.body = self._bth + BTH_BYTES
        self.opcode = frame[self._bth]
        self.qp = int.from_bytes(frame[self._bth + 5:self._bth + 8], "big")
        self.psn = int.from_bytes(frame[self._bth + 9:self._bth + 12], "big")

    @classmethod
    def parse(cls, frame):
        """Gives None for any other frame."""
        def field(offset):
            return int.from_bytes(frame[ETHERNET_BYTES + offset:ETHERNET_BYTES + offset + 2], "big")

        ether_type = field(-2)
        if ether_type == 0x0800 and frame[ETHERNET_BYTES + 9] == UDP and field(22) == ROCE_UDP_PORT:
            return cls(frame, IPV4_VARIANT + UDP_VARIANT, field(2))
        if ether_type == 0x86dd and frame[ETHERNET_BYTES + 6] == UDP and field(42) == ROCE_UDP_PORT:
            return cls(frame, IPV6_VARIANT + UDP_VARIANT, 40 + field(4))
        if ether_type == 0x8915:
            return cls(frame, IPV6_VARIANT, 40 + field(4))
        return None

    def carried_icrc(self):
        return bytes(self.frame[self._icrc:self._icrc + ICRC_BYTES])

    def right_icrc(self):
        headers = bytes(byte | mask for byte, mask in zip(self.frame[ETHERNET_BYTES:self.body], self._variant))
        return struct.pack("<I", zlib.crc32(b"\xff" * 8 + headers + self.frame[self.body:self._icrc]))

    def mend_icrc(self):
        self.frame[self._icrc:self._icrc + ICRC_BYTES] = self.right_icrc()


def pcap_record(frame, time):
    return PCAP_RECORD.pack(int(time), int(time % 1 * 1e6), len(frame), len(frame)) + frame


def read_pcap(path):
    data, at = path.read_bytes(), len(PCAP_HEADER)
    while at < len(data):
        length = PCAP_RECORD.unpack_from(data, at)[2]
        at += PCAP_RECORD.size + length
        yield data[at - length:at]
