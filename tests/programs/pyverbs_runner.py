"""Runs rdma-core's Python suite from the current folder, and writes how each test ended to results.json."""

import importlib
import json
import pathlib
import sys
import unittest


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.passed = []

    def startTest(self, test):
        print(test.id(), flush=True)  # Names the culprit of a crash or a hang.

    def addSuccess(self, test):
        self.passed.append(test)


def name(test):
    return test.id().removeprefix("tests.")


if __name__ == "__main__":
    sys.path[:0] = [".", "tests"]
    suite = importlib.import_module("tests")
    suite.parser.parse_args()
    loader, outcomes = unittest.TestLoader(), Outcomes()
    loader.testNamePatterns = sys.argv[1:] or None
    loader.loadTestsFromModule(suite).run(outcomes)
    pathlib.Path("results.json").write_text(json.dumps({
        "passed": [name(test) for test in outcomes.passed],
        "skipped": {name(test): str(reason) for test, reason in outcomes.skipped},
        "failed": {name(test): trace for test, trace in outcomes.failures + outcomes.errors},
    }))
