"""Checks that includes point one way: python3 tools/includes.py FILE...

docs/design.md has the same layers as a diagram.
"""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

BASE = ["proto/", "common/"]

# What the files of each folder may include, besides those right in that folder. The longest key
# that fits counts.
ALLOWED = {
    "proto/": [],
    "common/util/": ["proto/"],
    "common/": ["proto/", "common/util/"],
    "config/": BASE,
    "client/": BASE,
    "gpu/include/": [],
    "gpu/": [*BASE, "client/backend.h", "client/error.h", "gpu/"],
    "daemon/core/": [*BASE, "config/"],
    "daemon/cluster/": [*BASE, "config/", "daemon/core/"],
    "daemon/": [*BASE, "config/", "daemon/"],
    "adapters/": BASE,
    "python/": [*BASE, "client/binding.h"],
    "cli/lib/": [*BASE, "config/", "client/binding.h"],
    "cli/workers/": [*BASE, "gpu/vendor.h", "gpu/timer.h"],
    "cli/": [*BASE, "config/", "client/binding.h", "cli/"],
    "bench/": [*BASE, "cli/lib/", "bench/", "adapters/nccl_profiler.h"],
    "examples/": [],
    "tests/": [""],
}


def includes_of(file: str) -> list[str]:
    return re.findall(r'(?m)^#\s*include "(.+)"', Path(file).read_text())


def is_allowed(file: str, header: str) -> bool:
    if "/" not in header or Path(header).parent == Path(file).parent:
        return True
    folder = max((key for key in ALLOWED if file.startswith(key)), key=len, default=None)
    return folder is not None and header.startswith(tuple(ALLOWED[folder]))


def find_cycle(files: list[str]) -> list[str]:
    """A source file and the header of its name count as one."""
    uses: dict[str, set[str]] = {}
    for file in files:
        module = str(Path(file).with_suffix(""))
        used = {str(Path(header).with_suffix("")) for header in includes_of(file)}
        uses.setdefault(module, set()).update(used - {module})
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def main(files: list[str]) -> int:
    findings = [
        f"{file}: may not include {header}; see the layers in tools/includes.py"
        for file in files
        for header in includes_of(file)
        if not is_allowed(file, header)
    ]
    if cycle := find_cycle(files):
        findings.append("these include each other: " + " -> ".join(cycle))
    for finding in findings:
        print(finding, file=sys.stderr)
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
