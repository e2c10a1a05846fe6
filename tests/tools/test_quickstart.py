"""apps/quickstart, on the program that is already built."""

import pathlib
import unittest

import launch
import perf

QUICKSTART = pathlib.Path(__file__).resolve().parents[2] / "apps/quickstart"


class Quickstart(unittest.TestCase):
    def expect_figures(self, *command):
        with launch.Process(command) as quickstart:
            output = quickstart.await_exit().out
        self.assertRegex(output, "(?s)send_lat .* every byte verified.*write_bw .* every byte verified")
        rows = perf.table_rows(output)
        self.assertEqual(len(rows), 5)
        for row in rows:
            self.assertGreater(int(row[2]), 0)
        return output

    def test_it_prints_latency_and_bandwidth(self):
        self.expect_figures(QUICKSTART)

    def test_shm(self):
        self.assertIn("rdma_shm0", self.expect_figures(QUICKSTART, "shm"))

    def test_one_cpu_is_enough(self):
        output = self.expect_figures("taskset", "--cpu-list", launch.CLIENT_CPU, QUICKSTART, "roce")
        self.assertIn("share one CPU", output)

    def test_an_unknown_driver_is_refused(self):
        with launch.Process([QUICKSTART, "carrier-pigeon"]) as quickstart:
            self.assertRegex(quickstart.await_exit(perf.MISUSED).err, "no driver 'carrier-pigeon'; choose roce or shm")
