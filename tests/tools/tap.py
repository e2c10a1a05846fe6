"""Runs unittest modules, classes or cases by name, and reports in TAP, so that Meson sees each case and each skip.

With --jobs, that many cases run at once. It is for cases that mostly wait, and that have no class or module fixture.
"""

import argparse
import concurrent.futures
import signal
import sys
import threading
import traceback
import unittest


class TapResult(unittest.TestResult):
    count = 0
    lock = threading.Lock()

    def report(self, verdict, test, directive="", error=None):
        with self.lock:
            self.count += 1
            print(f"{verdict} {self.count} {test.id().replace('#', '')}{directive}", flush=True)
            if error:
                traceback.print_exception(*error)

    def addSuccess(self, test):
        self.report("ok", test)

    def addSkip(self, test, reason):
        self.report("ok", test, f" # SKIP {reason}")

    def addError(self, test, error):
        super().addError(test, error)
        self.report("not ok", test, error=error)

    addFailure = addError

    def addSubTest(self, test, subtest, error):
        if error:
            self.addError(subtest, error)


def cases(suite):
    for item in suite:
        yield from cases(item) if isinstance(item, unittest.TestSuite) else [item]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("names", nargs="+")
    options = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinds, so that no poller is left behind.
    suite, result = unittest.defaultTestLoader.loadTestsFromNames(options.names), TapResult()
    if options.jobs == 1:
        suite.run(result)
    else:
        with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(lambda case: case.run(result), cases(suite)))
    print(f"1..{result.count}")
    return 0 if result.count and result.wasSuccessful() else 1


if __name__ == "__main__":
    sys.exit(main())
