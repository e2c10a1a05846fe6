"""memif can crash a poller whose peer closes, so an orderly end has to be right every time."""

import itertools
import unittest

import launch
import perf

RUNS = 21 if perf.SANITIZED else 200


class ShortRuns(unittest.TestCase):
    def test_all_end_cleanly(self):
        for number, test in zip(range(RUNS), itertools.cycle(perf.TESTS)):
            more = ["--qps", 1 + number % 3, *(["--verify"] if number % 2 else [])]
            [result] = launch.memif().measure(perf.PERF, perf.arguments(test, [8 << number % 13], 0.002, *more))
            self.assertGreater(result["messages"], 0)
