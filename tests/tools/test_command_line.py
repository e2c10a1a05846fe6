"""What rpdk-perf takes, refuses and prints."""

import os
import pty
import select
import unittest

import launch
import perf
from perf import PERF


class Arguments(unittest.TestCase):
    def test_help_and_version_start_no_eal(self):
        for arguments, text in ((["--help"], "--verify"), (["--version"], "rpdk-perf 0."),
                                (["--vdev", "no_such_device", "--", "--help"], "write_lat")):
            with self.subTest(arguments), launch.Process([PERF, *arguments]) as process:
                self.assertIn(text, process.await_exit().out)
                self.assertEqual(process.err, "")

    def test_bad_options_give_cause_and_remedy(self):
        client = "-- --connect 192.0.2.1 "
        for arguments, cause in (
            ("", "nothing to do"),
            ("-l 0 --server", "-l"),
            ("-- --server --verify", "excludes"),
            ("-- --server --port 65536", "--port"),
            ("--vdev rdma_roce0,queues=2,port=p -- --server", "leave out queues="),
            ("--vdev=rdma_roce0,port=p,queues=16 " + client, "leave out queues="),
            ("-- --connect 192.0.2", "192.0.2"),
            (client + "--frobnicate", "--frobnicate"),
            (client + "--test fast", "no test 'fast'"),
            (client + "--size 0", "no message can be 0"),
            (client + "--size 4G", "no message can be 4G"),
            (client + "--size 99999999999999999999999", "no message can be"),
            (client + "--size 4X", "not a size"),
            (client + "--size=-1", "not a size"),
            (client + "--size 8,,16", "not a size"),
            (client + "--size ,", "not a size"),
            (client + "--size 1M:8", "backwards"),
            (client + "--test atomic_lat --size 16", "8 bytes"),
            (client + "--seconds 0", "--seconds"),
            (client + "--seconds nan", "--seconds"),
            (client + "--qps 0", "--qps"),
            (client + "--test write_bw --depth 0", "--depth"),
            (client + "--test send_lat --depth 4", "one message in flight"),
        ):
            with self.subTest(arguments), launch.Process([PERF, *arguments.split()]) as process:
                process.await_exit(perf.MISUSED)
                self.assertRegex(process.err, r"\Arpdk-perf: .+; .+\n\Z")
                self.assertIn(cause, process.err)
                self.assertEqual(process.out, "")

    def test_what_the_device_cannot_do_gives_cause_and_remedy(self):
        for arguments, roce, cause in (
            ("--size 3G", "", "at most 2 GiB"),
            ("--test write_bw --size 2G --depth 4096 --verify", "", "memory"),
            ("--device elsewhere", "", "elsewhere"),
            ("", ",ip=192.0.2.2/24", "192.0.2.2 is this device's own address"),
            ("", ",colour=blue", "colour"),
        ):
            alone = launch.memif().server
            with self.subTest(arguments + roce), \
                    alone.start_perf(PERF, ["--connect", "192.0.2.2", *arguments.split()], roce) as process:
                self.assertRegex(process.await_exit(perf.FAILED).err, f"rpdk-perf: .*{cause}.*; .+")

    def test_device_and_port_can_be_chosen(self):
        choice = ["--device", "mine", "--port", "4000"]
        [result] = launch.memif().measure(PERF, ["--seconds", "0.01", *choice], server_arguments=choice,
                                          roce=",name=mine,queues=1")
        self.assertEqual(result["device"], "mine")


class Output(unittest.TestCase):
    def test_json_is_consistent_and_the_same_at_both_ends(self):
        for test in ("send_lat", "write_bw"):
            arguments = perf.arguments(test, ["4K"], 0.1, "--json", "--qps", "2")
            with self.subTest(test), launch.memif().perf(PERF, arguments, ["--json"]) as (server, client):
                [ours], [theirs] = client.await_exit().results, server.await_exit().results
                self.assertGreaterEqual(ours.pop("counters")["tx_packets"], ours["messages"])
                self.assertGreaterEqual(theirs.pop("counters")["rx_packets"], ours["messages"])
                self.assertEqual(ours, theirs)

                asked = {"test": test, "size": 4096, "qps": 2, "verified": False, "interrupted": False}
                self.assertEqual({key: ours[key] for key in asked}, asked)
                self.assertGreaterEqual(ours["seconds"], 0.1)
                self.assertAlmostEqual(ours["mmsg_per_s"], ours["messages"] / ours["seconds"] / 1e6)
                self.assertAlmostEqual(ours["gbit_per_s"], ours["messages"] * 4096 * 8 / ours["seconds"] / 1e9)
                times = [ours[f"rtt_{name}_us"] for name in ("min", "p50", "p99", "p999", "max")]
                self.assertEqual(times, sorted(times))
                self.assertGreater(times[0], 0)

    def test_round_trips_add_up_to_the_run(self):
        [result] = launch.memif().measure(PERF, perf.arguments("write_lat", [8], 0.1))
        mean_us = result["seconds"] * 1e6 / result["messages"]
        self.assertLessEqual(result["rtt_min_us"], mean_us * 1.01)
        self.assertLessEqual(result["rtt_p50_us"], mean_us * 2.02)
        self.assertGreaterEqual(result["rtt_max_us"], mean_us * 0.99)

    def test_a_sweep_is_a_row_for_each_size_at_both_ends(self):
        with launch.memif().perf(PERF, perf.arguments("send_bw", ["512:3k", "1MiB", 7], 0.01)) as (server, client):
            rows = perf.table_rows(client.await_exit().out)
            self.assertEqual([" ".join(row[:2]) for row in rows], ["512 B", "1 KiB", "2 KiB", "3 KiB", "1 MiB", "7 B"])
            self.assertEqual(rows, perf.table_rows(server.await_exit().out))
            self.assertRegex(client.out, r"size +messages +Mmsg/s +Gbit/s +min +p50 +p99 +p99.9 +max")

    def test_progress_shows_on_a_terminal_only(self):
        arguments = perf.arguments("write_bw", [8], 1.2)
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        launch.memif().measure(PERF, arguments, stderr=terminal)
        self.assertTrue(select.select([screen], [], [], 1)[0])
        self.assertRegex(os.read(screen, 65536).decode(), r"1 s of 1.2: [\d.]+ Mmsg/s")

        with launch.memif().perf(PERF, arguments) as (server, client):
            self.assertNotIn("Mmsg/s", client.await_exit().err)
            server.await_exit()
