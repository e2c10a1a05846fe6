"""Counts the cases of a `meson test` run, from its folder of logs, and names those that were skipped."""

import json
import pathlib
import sys
from xml.etree import ElementTree


def main(logs):
    runs = [json.loads(line) for line in (logs / "testlog.json").read_text(errors="replace").splitlines()]
    bad_runs = [run["name"].split(" / ")[-1] for run in runs if run["result"] not in ("OK", "SKIP", "EXPECTEDFAIL")]

    passed = failed = skipped = 0
    for case in ElementTree.parse(logs / "testlog.junit.xml").iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None or case.get("name") in bad_runs:
            failed += 1
        elif case.find("skipped") is not None:
            skipped += 1
            reason = case.find("skipped").get("message") or case.findtext("system-out") or ""
            print(f"skipped {case.get('classname')} {case.get('name')}: {' '.join(reason.split())}")
        else:
            passed += 1

    # A program can fail with no case to blame: a leak at its exit, say.
    print(f"{passed} passed, {max(failed, len(bad_runs))} failed, {skipped} skipped")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
