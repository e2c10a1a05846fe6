"""The benchmark's arithmetic, and that it runs. What it measures is not judged here."""

import os
import pathlib
import unittest

import bench
import launch

RATE = bench.Figure("rate", "rate", at_least=0.55)


def round_of(ours, baseline, *probes):
    return bench.Round({"rate": ours}, {"rate": baseline}, probes)


class Summary(unittest.TestCase):
    def test_each_placement_is_judged_by_its_own_steady_rounds(self):
        near = [round_of(6, 10, 60, 62, 61), round_of(14, 20, 58, 60, 70), round_of(9, 10, 65, 65, 65)]
        far = [round_of(1, 4, 230 + i, 225, 240) for i in range(4)]
        strays = [round_of(1, 10, 60, 230, 230), round_of(1, 10, 20, 20, 20)]
        rows, misses = zip(*bench.judge(RATE, far + strays + near))
        self.assertEqual([row[1:7] for row in rows], [["9", "10", "0.70", "≥ 0.55", "met", "3 of 9"],
                                                      ["1", "4", "0.25", "≥ 0.55", "missed", "4 of 9"]])
        self.assertEqual(misses, (False, True))

    def test_a_target_can_be_missed_either_way(self):
        for figure in (RATE, bench.Figure("time", "rate", at_most=0.4)):
            [(row, missed)] = bench.judge(figure, [round_of(5, 10, 60, 60, 60)])
            self.assertIn("missed", row)
            self.assertTrue(missed)

    def test_no_steady_round_gives_no_figure(self):
        [(row, missed)] = bench.judge(RATE, [round_of(9, 10, 60, 230, 60)])
        self.assertEqual(row[1:4], ["", "", ""])
        self.assertTrue(missed)


class Command(unittest.TestCase):
    @unittest.skipIf(launch.ONE_CPU, "the benchmark needs two CPUs")
    def test_it_measures_both_sides_and_prints_a_table(self):
        command = [pathlib.Path(__file__).with_name("run"), "--build", os.environ["RPDK_BUILD"], "--no-rebuild",
                   "--rounds", 1, "--seconds", 0.02, "roce.rate", "roce.rtt", "shm.heap", "shim-shm.rtt"]
        with launch.Process(command) as run:
            self.assertRegex(run.await_exit().out, r"(?s)\| WRITE rate.*≥ 0.55.*\| SEND round trip.*≤ 1.7.*p99")
            self.assertRegex(run.err, r"rate +[\d.]+ to +[\d.]+ mmsg_per_s")
            self.assertRegex(run.err, r"shm.heap +[\d.]+ to +[\d.]+ gbit_per_s")
            self.assertRegex(run.err, r"shim-shm.rtt +[\d.]+ to +[\d.]+ rtt_p50_us")
