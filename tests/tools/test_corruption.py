"""A relay flips one bit. If it mends the ICRC, only --verify can tell; if not, the transport drops and resends."""

import unittest

import network
import perf

SEND_MIDDLE, WRITE_MIDDLE, READ_RESPONSE_MIDDLE, ATOMIC_ACKNOWLEDGE = 1, 7, 14, 18
AETH_BYTES = 4

# At an MTU of 1024 a message of this size has one middle packet, so counting those counts messages.
SIZE = 3000
IN_MIDDLE, IN_MESSAGE = 100, 1024 + 100

# The test, the packet to spoil, the message that it is part of, and the end that receives it.
CASES = (
    ("send_bw", SEND_MIDDLE, 3, "server"),
    ("write_bw", WRITE_MIDDLE, 3, "server"),
    ("read_bw", READ_RESPONSE_MIDDLE, 3, "client"),
    ("send_lat", SEND_MIDDLE, 0, "server"),
    ("write_lat", WRITE_MIDDLE, 0, "server"),
    ("read_lat", READ_RESPONSE_MIDDLE, 0, "client"),
)


def arguments(test):
    return perf.arguments(test, [SIZE], 0.1, "--verify", "--json", *perf.shallow(test))


class Corruption(unittest.TestCase):
    def expect_mismatch(self, test, flip, message, offset, receiver):
        with network.relayed("--flip", *flip, "--mend") as (link, _), link.perf(perf.PERF, arguments(test)) as ends:
            for name, end in zip(("server", "client"), ends):
                blame = "" if name == receiver else f"the {receiver} failed: "
                self.assertRegex(end.await_exit(perf.FAILED).err,
                                 f"rpdk-perf: {blame}verification failed: message {message} .* at offset {offset},")
            self.assertEqual(ends[1].results, [])

    def test_a_flip_under_a_right_icrc_fails_both_ends(self):
        for test, opcode, message, receiver in CASES:
            with self.subTest(test):
                self.expect_mismatch(test, (opcode, message, IN_MIDDLE), message, IN_MESSAGE, receiver)

    def test_a_flip_in_a_reply_fails_both_ends(self):
        self.expect_mismatch("send_lat", (SEND_MIDDLE, 1, IN_MIDDLE), 0, IN_MESSAGE, "client")

    def test_a_flip_in_the_result_of_an_atomic_fails_both_ends(self):
        lowest_byte = AETH_BYTES + 7
        self.expect_mismatch("atomic_lat", (ATOMIC_ACKNOWLEDGE, 0, lowest_byte), 0, 0, "client")

    def test_a_flip_under_a_wrong_icrc_is_survived(self):
        for test, opcode, message, receiver in CASES[:3]:
            with self.subTest(test), network.relayed("--flip", opcode, message, IN_MIDDLE) as (link, relay), \
                    link.perf(perf.PERF, arguments(test), ["--json"]) as (server, client):
                results = {"client": client.await_exit().results, "server": server.await_exit().results}
                self.assertEqual(relay.out.count("flipped"), 1)
                self.assertEqual(results[receiver][0]["counters"]["rx_drop_icrc"], 1)
