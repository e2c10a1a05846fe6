"""Runs unittest modules, classes or cases by name, and reports in TAP, so that Meson sees each case and each skip."""

import signal
import sys
import traceback
import unittest


class TapResult(unittest.TestResult):
    count = 0

    def report(self, verdict, test, directive="", error=None):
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


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinds, so that no poller is left behind.
    result = TapResult()
    unittest.defaultTestLoader.loadTestsFromNames(sys.argv[1:]).run(result)
    print(f"1..{result.count}")
    sys.exit(0 if result.count and result.wasSuccessful() else 1)
