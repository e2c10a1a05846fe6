"""What others make of our frames: Wireshark's dissectors, a second ICRC, and the Linux kernel."""

import pathlib
import tempfile
import unittest

import frames
import launch
import network
import perf

SENDS, WRITES, READS = {0, 1, 2, 4}, {6, 7, 8, 10}, {12, 13, 14, 15, 16}
ACKNOWLEDGE, FETCH_ADD, ATOMIC_ACKNOWLEDGE, UD_SEND = 17, 20, 18, 100
REQUEST, REPLY, READY_TO_USE, DISCONNECT_REQUEST, DISCONNECT_REPLY = 0x10, 0x13, 0x14, 0x15, 0x16
EXPERT_WARNING = 0x600000

# Both need padding. Wireshark 4.0 takes any SEND of under 16 bytes for a broken RPC-over-RDMA message.
SIZES = [61, 3001]


def dissect(capture):
    """Returns the RoCE opcodes, the connection messages and the complaints, as tshark sees them."""
    fields = ("infiniband.bth.opcode", "infiniband.mad.attributeid", "_ws.malformed", "_ws.expert.severity",
              "frame.number", "_ws.expert.message")
    command = ["tshark", "-n", "-r", capture, "-o", "ip.check_checksum:TRUE",
               "-o", "udp.ignore_ipv6_zero_checksum:TRUE",  # RoCEv2 leaves the checking to the ICRC.
               "-T", "fields", *(f"-e{field}" for field in fields)]
    with launch.Process(command) as tshark:
        rows = [line.split("\t") for line in tshark.await_exit().out.splitlines()]
    complaints = [row for row in rows if row[2] or any(int(level) >= EXPERT_WARNING for level in row[3].split(",")
                                                       if level)]
    return [int(row[0]) for row in rows if row[0]], {int(row[1], 0) for row in rows if row[1]}, complaints


class Captures(unittest.TestCase):
    def check_capture(self, tests, opcodes, **how):
        capture = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "rpdk.pcap")
        with network.relayed("--record", capture) as (link, _):
            for test in tests:
                link.measure(perf.PERF, perf.arguments(test, SIZES, 0.005, "--verify", *perf.shallow(test)), **how)

        seen, connection_messages, complaints = dissect(capture)
        self.assertEqual(complaints, [])
        self.assertEqual(set(seen), opcodes | {ACKNOWLEDGE, UD_SEND})
        self.assertLessEqual({REQUEST, REPLY, READY_TO_USE, DISCONNECT_REQUEST, DISCONNECT_REPLY}, connection_messages)

        packets = list(filter(None, map(frames.Roce.parse, frames.read_pcap(capture))))
        self.assertEqual([packet.opcode for packet in packets], seen)
        self.assertEqual([packet.psn for packet in packets if packet.carried_icrc() != packet.right_icrc()], [])
        return {bytes(packet.frame[12:14]).hex() for packet in packets}

    def test_roce_v2_over_ipv4(self):
        every_opcode = SENDS | WRITES | READS | {FETCH_ADD, ATOMIC_ACKNOWLEDGE}
        self.assertEqual(self.check_capture(perf.TESTS, every_opcode), {"0800"})

    def test_roce_v2_over_ipv6(self):
        self.assertEqual(self.check_capture(["send_lat"], SENDS, address="2001:db8::1"), {"86dd"})

    def test_roce_v1(self):
        self.assertEqual(self.check_capture(["send_lat"], SENDS, roce=",roce=v1"), {"8915"})


class Kernel(unittest.TestCase):
    def test_it_can_ping_both_our_addresses(self):
        with network.namespaces(2) as (ours, kernels):
            ours.join(network.IFACE, kernels, network.IFACE)
            link = network.link_between(ours, kernels)
            kernels.run("ip", "address", "add", f"{link.client.ipv4}/24", "dev", network.IFACE)
            kernels.run("ip", "address", "add", f"{link.client.ipv6}/64", "dev", network.IFACE, "nodad")
            with link.server.start_perf(perf.PERF, ["--server"]) as server:
                server.await_text("listening")
                for address in (link.server.ipv4, link.server.ipv6):
                    for size in (56, 1001):
                        with self.subTest(address, size=size):
                            answers = kernels.run("ping", "-n", "-c", 2, "-i", 0.2, "-w", 10, "-s", size, address)
                            self.assertIn(f"{size + 8} bytes from {address}:", answers)
                            self.assertNotRegex(answers, "wrong data|BAD CHECKSUM|DUP|truncated")
