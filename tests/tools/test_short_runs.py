"""memif can crash a poller whose peer closes, so an orderly end has to be right every time."""

import concurrent.futures
import unittest

import launch
import perf

RUNS = 21 if perf.SANITIZED else 200
AT_ONCE = 4  # A run is mostly sleep: in the EAL's start-up, and in waiting for the peer to close.


def run(number):
    test = perf.TESTS[number % len(perf.TESTS)]
    more = ["--qps", 1 + number % 3, *(["--verify"] if number % 2 else [])]
    return launch.memif().measure(perf.PERF, perf.arguments(test, [8 << number % 13], 0.002, *more))


class ShortRuns(unittest.TestCase):
    def test_all_end_cleanly(self):
        with concurrent.futures.ThreadPoolExecutor(AT_ONCE) as pool:
            for [result] in pool.map(run, range(RUNS)):
                self.assertGreater(result["messages"], 0)
