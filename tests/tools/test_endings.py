"""Ctrl-C, and peers that refuse, are absent or die. Deaths are staged over af_packet, since memif itself can crash."""

import pathlib
import resource
import signal
import time
import unittest

import launch
import network
import perf
from perf import PERF

ENDS = ("server", "client")


def long_run(test, *more):
    return perf.arguments(test, [64, 128], 600, *more)


def under_way(ends):
    for end in ends:
        end.await_text("p99.9")
    time.sleep(0.3)
    return dict(zip(ENDS, ends))


class Interrupts(unittest.TestCase):
    def test_both_ends_print_the_results_so_far(self):
        for test, interrupted in (("send_lat", ["client"]), ("write_lat", ["server"]), ("write_bw", ["server"]),
                                  ("send_bw", ["client"]), ("read_bw", ENDS)):
            with self.subTest(test, interrupted=interrupted), launch.memif().perf(PERF, long_run(test)) as ends:
                running = under_way(ends)
                for name in interrupted:
                    running[name].signal(signal.SIGINT)
                for end in ends:
                    [row] = perf.table_rows(end.await_exit().out)
                    self.assertEqual(row[:2], ["64", "B"])
                    self.assertGreater(int(row[2]), 0)
                    self.assertIn("interrupted", row)

    def test_a_server_with_no_client_ends(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            with self.subTest(number), launch.memif().server.start_perf(PERF, ["--server"]) as server:
                server.await_text("listening").signal(number)
                self.assertEqual(perf.table_rows(server.await_exit().out), [])


class LostPeers(unittest.TestCase):
    def expect_noticed(self, test, victim, survivor):
        with network.veth() as link, link.perf(PERF, long_run(test)) as ends:
            running = under_way(ends)
            running[victim].signal(signal.SIGKILL)
            self.assertRegex(running[survivor].await_exit(perf.FAILED).err, f"rpdk-perf: .*the {victim} .+; .+")

    def test_a_client_notices_a_killed_server(self):
        self.expect_noticed("send_lat", "server", "client")

    def test_a_server_with_nothing_to_send_notices_a_killed_client(self):
        self.expect_noticed("write_bw", "client", "server")

    def test_an_absent_server(self):
        with network.veth() as link, link.client.start_perf(PERF, ["--connect", link.server.ipv4]) as client:
            self.assertRegex(client.await_exit(perf.FAILED).err, r"rpdk-perf: .*192\.0\.2\.1.*; .+")

    def test_a_server_that_cannot_run_the_test_says_why(self):
        link = launch.memif()
        with link.server.start_perf(PERF, ["--server"]) as server:
            server.await_text("listening")
            mapped = int(pathlib.Path(f"/proc/{server.pid}/statm").read_text().split()[0]) * resource.getpagesize()
            resource.prlimit(server.pid, resource.RLIMIT_AS, (mapped + (100 << 20),) * 2)
            with link.client.start_perf(PERF, ["--connect", link.server.ipv4, "--size", "64MiB"]) as client:
                self.assertRegex(client.await_exit(perf.FAILED).err, "rpdk-perf: the server refused: .*memory")
            self.assertRegex(server.await_exit(perf.FAILED).err, "rpdk-perf: .*memory.*; .+")

    def test_a_wrong_port_is_refused_and_the_server_carries_on(self):
        with network.veth() as link, link.perf(PERF, ["--port", 9]) as (server, client):
            self.assertRegex(client.await_exit(perf.FAILED).err, r"rpdk-perf: .*192\.0\.2\.1:9\b.*; .+")
            with link.client.start_perf(PERF, ["--connect", link.server.ipv4, "--seconds", 0.01]) as second:
                second.await_exit()
            self.assertEqual(len(perf.table_rows(server.await_exit().out)), 1)
