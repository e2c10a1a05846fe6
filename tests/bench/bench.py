"""Measures RPDK side by side with its baselines, and prints their ratios as Markdown tables.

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
import sides

SAME_PLACEMENT = 1.4  # Crossing times within this factor. Those of different placements are twofold apart or more.
SEVERAL = 3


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


Measure = collections.namedtuple("Measure", "ours baseline figures")
Table = collections.namedtuple("Table", "heading measures")

SMALL, LARGE = 8, 1 << 20


def rate(title, **target):
    return [Figure(f"{title}, 8 B (M/s)", "mmsg_per_s", **target)]


def bandwidth(title, **target):
    return [Figure(f"{title}, 1 MiB (Gbit/s)", "gbit_per_s", **target)]


def round_trip(**target):
    return [Figure("SEND round trip, 8 B, median (µs)", "rtt_p50_us", **target)]


def roce_table():
    """The bare port's frames are as long as ours for 8 bytes, and for a full MTU."""
    large_frames = sides.BarePort("sink", "source", 4170)

    def ours(test, size):
        return sides.Native(launch.memif, test, size)

    return Table(["`roce` on memif", "RPDK", "Bare port"], {
        "rate": Measure(ours("write_bw", SMALL), sides.BarePort("sink", "source", 96),
                        rate("WRITE rate", at_least=0.55)),
        "write": Measure(ours("write_bw", LARGE), large_frames, bandwidth("WRITE bandwidth", at_least=0.55)),
        "rtt": Measure(ours("send_lat", SMALL), sides.BarePort("echo", "ping", 96),
                       round_trip(at_most=1.7) + [Figure("SEND round trip, 8 B, p99 (µs)", "rtt_p99_us")]),
        "read": Measure(ours("read_bw", LARGE), large_frames, bandwidth("READ bandwidth")),
        "send": Measure(ours("send_bw", LARGE), large_frames, bandwidth("SEND bandwidth")),
    })


def shm_table():
    large_messages = sides.Ucx("tag_bw", LARGE, per_second=10_000)
    return Table(["`shm`", "RPDK", "UCX"], {
        "rate": Measure(sides.Native(launch.Shm, "send_bw", SMALL), sides.Ucx("tag_bw", SMALL, per_second=15_000_000),
                        rate("SEND rate", at_least=1)),
        "write": Measure(sides.Native(launch.Shm, "write_bw", LARGE), large_messages,
                         bandwidth("WRITE bandwidth, RPDK's memory", at_least=1.5)),
        "heap": Measure(sides.Native(launch.Shm, "write_bw", LARGE, heap=True), large_messages,
                        bandwidth("WRITE bandwidth, any memory", at_least=0.8)),
        "rtt": Measure(sides.Native(launch.Shm, "send_lat", SMALL), sides.Ucx("tag_lat", SMALL, per_second=2_500_000),
                       round_trip(at_most=1.2)),
    })


def shim_table(link, title):
    """A verbs program's memory is its own, so the native side uses the heap too."""
    def measure(test, size, figures):
        return Measure(sides.Verbs(link, test, size), sides.Native(link, test, size, heap=True), figures)

    return Table([title, "Shim", "Native"], {
        "rate": measure("write_bw", SMALL, rate("WRITE rate", at_least=0.7)),
        "send": measure("send_bw", SMALL, rate("SEND rate", at_least=0.7)),
        "write": measure("write_bw", LARGE, bandwidth("WRITE bandwidth", at_least=0.7)),
        "rtt": measure("send_lat", SMALL, round_trip(at_most=1.42)),  # 0.7 of the speed.
    })


TABLES = {"roce": roce_table(), "shm": shm_table(), "shim-shm": shim_table(launch.Shm, "The shim on `shm`"),
          "shim-roce": shim_table(launch.memif, "The shim on `roce`")}
MEASURES = {f"{table}.{name}": measure for table in TABLES for name, measure in TABLES[table].measures.items()}
QUICK = ["roce.rate", "roce.rtt", "shm.rate", "shm.rtt"]

Round = collections.namedtuple("Round", "ours baseline probes")


def run_round(measure, build, seconds, ours_first):
    results, probes = {}, [sides.line_crossing(build)]
    for side in ("ours", "baseline") if ours_first else ("baseline", "ours"):
        results[side] = getattr(measure, side).run(build, seconds)
        probes.append(sides.line_crossing(build))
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


def print_table(heading, rows):
    rows = [[*heading, "Ratio", "Target", "Verdict", "Rounds", "Line crossing"], *rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths)), "|")
    print()


def parse_arguments():
    parser = argparse.ArgumentParser(prog="tests/bench/run", description=__doc__,
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE",
                        help=f"of {', '.join(MEASURES)}, or a whole table such as shm; by default all")
    parser.add_argument("--quick", action="store_true", help=f"a look of about 20 s: 4 rounds of {', '.join(QUICK)}")
    parser.add_argument("--rounds", type=int, help="of each measure; by default 15")
    parser.add_argument("--seconds", type=float, default=0.2, help="of each run; by default 0.2")
    parser.add_argument("--build", type=pathlib.Path, default=pathlib.Path(__file__).parent / "../../build/release",
                        help="a Meson build folder; by default build/release")
    parser.add_argument("--no-rebuild", action="store_true", help="take the programs as they are")
    parser.add_argument("--check", action="store_true", help="fail unless every target is met")
    arguments = parser.parse_args()
    asked = arguments.measures or (QUICK if arguments.quick else list(TABLES))
    arguments.measures = [name for name in MEASURES if name in asked or name.partition(".")[0] in asked]
    if arguments.rounds is None:
        arguments.rounds = 4 if arguments.quick else 15
    if unknown := [name for name in asked if name not in MEASURES | TABLES]:
        parser.error(f"there is no measure {unknown[0]}; choose from {', '.join(MEASURES)}")
    if arguments.rounds < 1 or not 0 < arguments.seconds <= 10:
        parser.error("give at least one round, of up to 10 seconds")
    if launch.ONE_CPU:
        parser.error("each end needs a CPU of its own, and this process may use only one")
    return arguments


def main():
    arguments = parse_arguments()
    if not arguments.no_rebuild:
        subprocess.run(["ninja", "-C", arguments.build, "--quiet", *sides.PROGRAMS], stdout=sys.stderr, check=True)

    rounds = {name: [] for name in arguments.measures}
    for number in range(arguments.rounds):
        for name in rounds:
            done = run_round(MEASURES[name], arguments.build, arguments.seconds, ours_first=number % 2 == 0)
            rounds[name].append(done)
            key = MEASURES[name].figures[0].key
            print(f"round {number + 1:2} {name:15} {done.ours[key]:8.3f} to {done.baseline[key]:8.3f} {key},",
                  "a line crosses in", *(f"{probe:.0f}" for probe in done.probes), "ns", file=sys.stderr)

    missed = False
    for table in TABLES:
        judged = [row for name in rounds if name.startswith(table + ".") for figure in MEASURES[name].figures
                  for row in judge(figure, rounds[name])]
        if judged:
            print_table(TABLES[table].heading, [row for row, _ in judged])
            missed |= any(miss for _, miss in judged)
    return 1 if arguments.check and missed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (launch.Failed, subprocess.CalledProcessError, FileNotFoundError) as error:
        sys.exit(f"tests/bench/run: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
