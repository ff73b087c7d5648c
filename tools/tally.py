"""tally.py FOLDER BROKEN_STEPS: adds up pytest's XML reports in one line, and a status."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    marks = {child.tag for child in case}
    if marks & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in marks else "passed"


def main(folder: str, broken_steps: str) -> int:
    counts = Counter(failed=int(broken_steps))
    for report in Path(folder).glob("*.xml"):
        counts.update(map(outcome, ElementTree.parse(report).iter("testcase")))
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")))
    return int(counts["failed"] > 0 or counts["passed"] == 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
