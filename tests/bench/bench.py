"""Measures RPDK side by side with its baselines, and prints their ratios as a Markdown table.

Virtual CPUs move, and for seconds at a time everything between two of them can run several times slower or faster. So
each round runs ours and the baseline back to back, and probes a cache line's crossing time before, between and after.
A round counts only if its probes agree with each other, and each placement of the CPUs gets a row of its own.
"""

import argparse
import collections
import dataclasses
import pathlib
import statistics
import subprocess
import sys

import launch

SAME_PLACEMENT = 1.4  # Crossing times within this factor. Those of different placements are twofold apart or more.
SEVERAL = 3

# A bare port's work: the roles of its server and client, and frames as long as ours for 8 bytes and for a full MTU.
PING = ("echo", "ping", 96)
SMALL_FRAMES = ("sink", "source", 96)
LARGE_FRAMES = ("sink", "source", 4170)


@dataclasses.dataclass(frozen=True)
class Figure:
    title: str
    key: str
    at_least: float = None
    at_most: float = None

    def target(self):
        if self.at_least:
            return f"≥ {self.at_least}"
        return f"≤ {self.at_most}" if self.at_most else ""

    def missed_by(self, ratio):
        return ratio < (self.at_least or ratio) or ratio > (self.at_most or ratio)


Measure = collections.namedtuple("Measure", "test size baseline figures")
MEASURES = {
    "rate": Measure("write_bw", "8", SMALL_FRAMES, [Figure("WRITE rate, 8 B (M/s)", "mmsg_per_s", at_least=0.55)]),
    "write": Measure("write_bw", "1MiB", LARGE_FRAMES,
                     [Figure("WRITE bandwidth, 1 MiB (Gbit/s)", "gbit_per_s", at_least=0.55)]),
    "rtt": Measure("send_lat", "8", PING, [Figure("SEND round trip, 8 B, median (µs)", "rtt_p50_us", at_most=1.7),
                                           Figure("SEND round trip, 8 B, p99 (µs)", "rtt_p99_us")]),
    "read": Measure("read_bw", "1MiB", LARGE_FRAMES, [Figure("READ bandwidth, 1 MiB (Gbit/s)", "gbit_per_s")]),
    "send": Measure("send_bw", "1MiB", LARGE_FRAMES, [Figure("SEND bandwidth, 1 MiB (Gbit/s)", "gbit_per_s")]),
}
QUICK = ["rate", "write", "rtt"]

Round = collections.namedtuple("Round", "ours baseline probes")


class Bench:
    PROGRAMS = ("apps/rpdk-perf", "tests/bench/rpdk-bare-port", "tests/bench/rpdk-line-probe")

    def __init__(self, build, seconds):
        self.perf, self.bare_port, self.line_probe = (build / program for program in self.PROGRAMS)
        self.seconds = seconds

    def probe(self):
        with launch.Process([self.line_probe, launch.SERVER_CPU, launch.CLIENT_CPU]) as probe:
            return float(probe.await_exit().out)

    def ours(self, measure):
        arguments = ["--test", measure.test, "--size", measure.size, "--seconds", self.seconds]
        return launch.memif().measure(self.perf, arguments)[0]

    def baseline(self, measure):
        server_role, client_role, frame_bytes = measure.baseline
        link = launch.memif()
        with link.server.start(self.bare_port, [server_role, frame_bytes, self.seconds]) as server:
            server.await_text("listening")
            with link.client.start(self.bare_port, [client_role, frame_bytes, self.seconds]) as client:
                return (client.await_exit().results + server.await_exit().results)[0]

    def round(self, measure, ours_first):
        results, probes = {}, [self.probe()]
        for side in ("ours", "baseline") if ours_first else ("baseline", "ours"):
            results[side] = getattr(self, side)(measure)
            probes.append(self.probe())
        return Round(probes=probes, **results)


def alike(crossings):
    return max(crossings) <= SAME_PLACEMENT * min(crossings)


def placements(rounds):
    """Groups of rounds whose probes all agree, nearest cores first: the largest, and any other of several rounds."""
    groups = []
    while rounds:
        group = max(([r for r in rounds if min(r.probes) >= fastest and alike([fastest, *r.probes])]
                     for fastest in (min(r.probes) for r in rounds)), key=len)
        if len(group) < (SEVERAL if groups else 1):
            break
        groups.append(group)
        rounds = [r for r in rounds if r not in group]
    return sorted(groups, key=lambda group: group[0].probes[0])


def summarise(figure, kept, total):
    """Returns a row of the table, and whether the figure failed to meet its target."""
    count = f"{len(kept)} of {total}"
    if not kept:
        return [figure.title, "", "", "", figure.target(), "the CPUs kept moving", count, ""], bool(figure.target())
    pairs = [(r.ours[figure.key], r.baseline[figure.key]) for r in kept]
    ours, baseline = (statistics.median(side) for side in zip(*pairs))
    ratio = statistics.median(a / b for a, b in pairs)
    missed = figure.missed_by(ratio)
    verdict = figure.target() and ("missed" if missed else "met")
    crossing = statistics.median(probe for r in kept for probe in r.probes)
    return [figure.title, f"{ours:.4g}", f"{baseline:.4g}", f"{ratio:.2f}", figure.target(), verdict, count,
            f"{crossing:.0f} ns"], missed


def judge(figure, rounds):
    return [summarise(figure, kept, len(rounds)) for kept in placements(rounds) or [[]]]


def print_table(rows):
    rows = [["`roce` on memif", "RPDK", "Bare port", "Ratio", "Target", "Verdict", "Rounds", "Line crossing"], *rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths)), "|")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="tests/bench/run", description=__doc__,
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"of {', '.join(MEASURES)}; by default all")
    parser.add_argument("--quick", action="store_true", help=f"a look of about 20 s: 4 rounds of {', '.join(QUICK)}")
    parser.add_argument("--rounds", type=int, help="of each measure; by default 15")
    parser.add_argument("--seconds", type=float, default=0.2, help="of each run; by default 0.2")
    parser.add_argument("--build", type=pathlib.Path, default=pathlib.Path(__file__).parent / "../../build/release",
                        help="a Meson build folder; by default build/release")
    parser.add_argument("--no-rebuild", action="store_true", help="take the programs as they are")
    parser.add_argument("--check", action="store_true", help="fail unless every target is met")
    arguments = parser.parse_args()
    arguments.measures = arguments.measures or (QUICK if arguments.quick else list(MEASURES))
    if arguments.rounds is None:
        arguments.rounds = 4 if arguments.quick else 15
    if unknown := [name for name in arguments.measures if name not in MEASURES]:
        parser.error(f"there is no measure {unknown[0]}; choose from {', '.join(MEASURES)}")
    if arguments.rounds < 1 or not 0 < arguments.seconds <= 10:
        parser.error("give at least one round, of up to 10 seconds")
    if launch.ONE_CPU:
        parser.error("each end needs a CPU of its own, and this process may use only one")
    return arguments


def main():
    arguments = parse_arguments()
    if not arguments.no_rebuild:
        subprocess.run(["ninja", "-C", arguments.build, "--quiet", *Bench.PROGRAMS], stdout=sys.stderr, check=True)
    bench = Bench(arguments.build, arguments.seconds)

    rounds = {name: [] for name in arguments.measures}
    for number in range(arguments.rounds):
        for name in rounds:
            done = bench.round(MEASURES[name], ours_first=number % 2 == 0)
            rounds[name].append(done)
            key = MEASURES[name].figures[0].key
            print(f"round {number + 1:2} {name:5} {done.ours[key]:8.3f} to {done.baseline[key]:8.3f} {key},",
                  "a line crosses in", *(f"{probe:.0f}" for probe in done.probes), "ns", file=sys.stderr)

    rows, misses = zip(*(row for name in rounds for figure in MEASURES[name].figures
                         for row in judge(figure, rounds[name])))
    print_table(rows)
    return 1 if arguments.check and any(misses) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (launch.Failed, subprocess.CalledProcessError, FileNotFoundError) as error:
        sys.exit(f"tests/bench/run: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
