"""Writes the version script of libibverbs.so.1, and stand-ins for its private symbols, from the system's own library.

usage: exports.py SYSTEM_LIBRARY VERSION_SCRIPT STAND_INS

Vendors' libraries, which perftest, libfabric, UCX and DPDK load, bind the private symbols as they load. They call them
only for devices of their own. The set and its version differ with each distribution.
"""

import pathlib
import subprocess
import sys

library, script, stand_ins = sys.argv[1:]
listing = subprocess.run(["nm", "-D", "--defined-only", library], check=True, capture_output=True, text=True).stdout

versions: dict[str, list[str]] = {"RPDK_PRIVATE": ["rpdk_*", 'extern "C++" { rpdk::*; }']}
definitions = ['#include <cerrno>\n\nextern "C" {']
for _, kind, symbol in (line.split() for line in listing.splitlines()):
    name, is_default, version = symbol.partition("@@")
    if not is_default:
        continue
    versions.setdefault(version, []).append(name)
    # The copy functions convert the kernel's structures for the system's librdmacm.
    if "PRIVATE" in version or name.startswith("ibv_copy_"):
        body = f"int {name}() {{ return errno = EOPNOTSUPP; }}" if kind == "T" else f"bool {name};"
        definitions.append(f"[[gnu::weak]] {body}")

nodes = [f"{version} {{ global: {'; '.join(names)}; local: *; }};" for version, names in versions.items()]
pathlib.Path(script).write_text("\n".join(nodes) + "\n")
pathlib.Path(stand_ins).write_text("\n".join(definitions) + "\n}\n")
