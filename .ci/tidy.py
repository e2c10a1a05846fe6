#!/usr/bin/env python3
"""Runs clang-tidy on sources of build/release: .ci/tidy.py SOURCE...

The static analyser and the compiler's warnings take each source alone. The other checks spend their time in headers,
so they take the sources of a folder as one text: concatenated and not included, as some look only at the main file. If
they find anything there, even two private names that clash, they take each source alone, and that verdict stands.
"""

import collections
import concurrent.futures
import itertools
import json
import os
import pathlib
import re
import shlex
import subprocess
import sys
import tempfile

Flags = tuple[str, ...]

ROOT = pathlib.Path(__file__).resolve().parent.parent
BUILD = ROOT / "build/release"
TIDY = ("clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy")

ENABLED = re.findall(r"^ +(\S+)$", subprocess.check_output([*TIDY, "--list-checks"], text=True), re.MULTILINE)
ANALYSIS = ",".join("-" + check for check in ENABLED if not check.startswith("clang-analyzer-"))
MATCHING = "-clang-analyzer-*,-clang-diagnostic-*"


def compiler_flags() -> dict[pathlib.Path, Flags]:
    """For each source, its command without the compiler, the input and the outputs."""
    flags = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        words = list(itertools.dropwhile(lambda word: word[0] != "-", words[:words.index("-MD")]))
        source = BUILD / entry["file"]
        members = re.findall(r"#include<(.*)>", source.read_text()) if "-unity" in source.name else [source]
        flags.update({pathlib.Path(member).resolve(): (*words, "-Wno-error") for member in members})
    return flags


def findings(checks: str, source: pathlib.Path, flags: Flags) -> str:
    command = [*TIDY, f"--checks={checks}", str(source), "--", *flags]
    run = subprocess.run(command, cwd=BUILD, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return f"{run.stdout}{source}: clang-tidy ended with status {run.returncode}\n" if run.returncode else ""


def analyse(source: pathlib.Path, flags: Flags) -> str:
    if "-DGTEST_HAS_PTHREAD=1" in flags:
        flags += ("-include", f"{ROOT}/tests/support/analysis.hpp")
    return findings(ANALYSIS, source, flags)


def match(sources: list[pathlib.Path], flags: Flags) -> str:
    folder = os.path.relpath(sources[0].parent, BUILD)
    with tempfile.NamedTemporaryFile("w", dir=BUILD, suffix=".cpp") as joined:
        joined.writelines(source.read_text() for source in sources)
        joined.flush()
        if not findings(MATCHING, pathlib.Path(joined.name), (*flags, "-iquote", folder)):
            return ""
    print(f"{sources[0].parent} does not pass as one text; trying each source")
    return "".join(findings(MATCHING, source, flags) for source in sources)


def main(sources: list[pathlib.Path]) -> bool:
    flags = compiler_flags()
    folders = collections.defaultdict(list)
    for source in sources:
        if source not in flags:
            sys.exit(f"{source} is in no target of {BUILD}")
        folders[source.parent, flags[source]].append(source)

    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = [pool.submit(match, members, shared_flags) for (_, shared_flags), members in folders.items()]
        jobs += [pool.submit(analyse, source, flags[source]) for source in sources]
    found = "".join(job.result() for job in jobs)
    print(found, end="")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main([pathlib.Path(name).resolve() for name in sys.argv[1:]]))
