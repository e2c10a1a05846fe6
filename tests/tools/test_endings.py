"""Signals, links that are down, and peers that refuse, are absent or die.

Deaths are staged on shm and over af_packet, since memif itself can crash.
"""

import os
import pathlib
import pty
import re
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


def on_hangup(action):
    return lambda: signal.signal(signal.SIGHUP, action)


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

    def test_a_closed_pipe_ends_both_in_good_order(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        with launch.memif().perf(PERF, long_run("send_lat"), stdout=writer) as (server, client):
            client.await_exit()
            [row] = perf.table_rows(server.await_exit().out)
            self.assertIn("interrupted", row)

    def test_a_closed_terminal_ends_both_in_good_order(self):
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, terminal)
        with launch.memif().perf(PERF, long_run("send_lat"), stdout=terminal, stderr=terminal,
                                 preexec_fn=on_hangup(signal.SIG_DFL)) as (server, client):
            under_way([server])
            os.close(screen)
            client.signal(signal.SIGHUP)
            client.await_exit()
            [row] = perf.table_rows(server.await_exit().out)
            self.assertIn("interrupted", row)

    def test_nohup_is_respected(self):
        with launch.memif().perf(PERF, ["--seconds", 0.5], preexec_fn=on_hangup(signal.SIG_IGN)) as (server, client):
            client.await_text("p99.9").signal(signal.SIGHUP)
            [row] = perf.table_rows(client.await_exit().out)
            self.assertNotIn("interrupted", row)
            server.await_exit()

    def test_a_server_with_no_client_ends(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            with self.subTest(number), launch.memif().server.start_perf(PERF, ["--server"]) as server:
                server.await_text("listening").signal(number)
                self.assertEqual(perf.table_rows(server.await_exit().out), [])


class Waiting(unittest.TestCase):
    def setUp(self):
        self.link = launch.memif()

    def client_with_no_link(self):
        """It takes the end of the memif that listens, whose link is down until the other attaches."""
        return self.link.server.start_perf(PERF, ["--connect", self.link.client.ipv4, "--seconds", 0.01])

    def test_a_client_waits_for_a_late_link(self):
        with self.client_with_no_link() as client:
            client.await_text("waiting for the link")
            with self.link.client.start_perf(PERF, ["--server"]) as server:
                self.assertEqual(len(perf.table_rows(client.await_exit().out)), 1)
                server.await_exit()

    def test_a_link_that_stays_down_is_named(self):
        with self.client_with_no_link() as client:
            self.assertRegex(client.await_exit(perf.FAILED).err, "rpdk-perf: the link of rdma_roce0 .*down.*; .+")

    def test_the_wait_for_a_link_can_be_interrupted(self):
        with self.client_with_no_link() as client:
            client.await_text("waiting for the link").signal(signal.SIGINT)
            self.assertIn("rpdk-perf: interrupted", client.await_exit(perf.FAILED).err)

    def test_a_server_sleeps_until_a_client_comes(self):
        def sleeps():
            status = pathlib.Path(f"/proc/{server.pid}/status").read_text()
            return int(re.search(r"^voluntary_ctxt_switches:\s+(\d+)", status, re.MULTILINE)[1])

        with self.link.server.start_perf(PERF, ["--server"]) as server:
            server.await_text("listening")
            before = sleeps()
            time.sleep(0.5)
            self.assertGreater(sleeps() - before, 10)


class LostPeers(unittest.TestCase):
    def expect_noticed(self, test, victim, survivor):
        for driver, link in ("shm", launch.Shm()), ("roce", self.enterContext(network.veth())):
            with self.subTest(driver), link.perf(PERF, long_run(test)) as ends:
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
