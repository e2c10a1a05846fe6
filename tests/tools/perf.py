"""What the tests of rpdk-perf share. Meson names the program in the environment."""

import os

PERF = os.environ["RPDK_PERF"]
SANITIZED = bool(os.environ.get("RPDK_SANITIZED"))

TESTS = ("send_lat", "write_lat", "read_lat", "atomic_lat", "send_bw", "write_bw", "read_bw")
FAILED, MISUSED = 1, 2


def sizes_for(test, sizes):
    return [8] if test == "atomic_lat" else sizes


def arguments(test, sizes, seconds, *more):
    return ["--test", test, "--size", ",".join(map(str, sizes_for(test, sizes))), "--seconds", seconds, *more]


def shallow(test):
    """Arguments that keep so little in flight that a relay loses none of it."""
    return ["--depth", 4] if test.endswith("_bw") else []


def table_rows(text):
    """The rows of a table, each as its words."""
    return [words for words in map(str.split, text.splitlines()) if words and words[0].isdigit()]
