"""The figures in reports of `muster bench --json`, and the comparisons that the docs make."""

import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

REPORT_VERSION = 1


@dataclass(frozen=True)
class Result:
    median: float
    unit: str
    hardware: str
    cards: int
    mps: bool


@dataclass(frozen=True)
class Comparison:
    """A form of Muster against the fastest of a peer's forms."""

    label: str
    suite: str
    form: str
    peers: tuple[str, ...]


NCCL_BARRIERS = ("NCCL thread", "NCCL warp", "NCCL block")
NCCL_RELAXED = ("NCCL relaxed warp", "NCCL relaxed block")
MPI_BARRIERS = ("MPI_Barrier", "MPI_Barrier, coll sm")
NVSHMEM_BARRIERS = ("NVSHMEM thread", "NVSHMEM warp", "NVSHMEM block")
NVSHMEM_SYNCS = ("NVSHMEM sync thread", "NVSHMEM sync warp", "NVSHMEM sync block")
NVSHMEM_SUMS = ("NVSHMEM sum", "NVSHMEM sum warp")
RELAXED = "muster relaxed warp"
HELD_RELAXED = "muster held relaxed warp"
UNFUSED = "grid.sync, thread, grid.sync"
PLATES = (256, 8192)

COMPARISONS = [
    Comparison("All-reduce, against NCCL", "allreduce", "muster", ("NCCL",)),
    Comparison("All-reduce, against flags", "allreduce", "muster", ("flags",)),
    *(
        Comparison(f"{unit.title()}, against NCCL", "kernel", f"muster {unit}", (f"NCCL {unit}",))
        for unit in ("block", "warp", "thread")
    ),
    Comparison("Held by a warp, against NCCL", "kernel", "muster held warp", NCCL_BARRIERS),
    Comparison("Relaxed warp, against NCCL", "kernel", RELAXED, NCCL_RELAXED),
    Comparison("Block, against NVSHMEM", "kernel", "muster block", NVSHMEM_BARRIERS),
    Comparison("Block, against a bare flag", "kernel", "muster block", ("bare flag",)),
    Comparison("Held by a warp, against NVSHMEM", "kernel", "muster held warp", NVSHMEM_BARRIERS),
    Comparison("Held by a warp, against a bare flag", "kernel", "muster held warp", ("bare flag",)),
    Comparison("Warp, against a bare flag", "kernel", "muster warp", ("bare flag",)),
    Comparison("Relaxed warp, against NVSHMEM's sync", "kernel", RELAXED, NVSHMEM_SYNCS),
    Comparison("Relaxed and held, against the same", "kernel", HELD_RELAXED, NVSHMEM_SYNCS),
    Comparison("Sum in a kernel, against NVSHMEM", "kernel", "muster sum", NVSHMEM_SUMS),
    Comparison("Grid, against two grid.sync()", "grid", "muster grid", (UNFUSED,)),
    *(
        Comparison(f"{suite.title()}{more}, against NVSHMEM", suite, f"muster{more}", (peer,))
        for suite in ("stream", "graph")
        for more, peer in (("", "NVSHMEM"), (" + kernel", "NVSHMEM + kernel"))
    ),
    *(
        Comparison(f"{suite.title()}, against a bare flag", suite, "muster", ("bare flag",))
        for suite in ("stream", "graph")
    ),
    *(
        Comparison(
            f"Jacobi {size}², {form}, against {name}",
            "jacobi",
            f"{size}: {form}",
            (f"{size}: {peer}",),
        )
        for size in PLATES
        for form in ("persistent", "stream")
        for name, peer in (("NVSHMEM", "NVSHMEM"), ("MPI", "sync + MPI_Barrier"))
    ),
    Comparison("Host, against MPI_Barrier", "host", "muster", MPI_BARRIERS),
    Comparison("Sum on the host, against MPI_Allreduce", "host", "muster_sum", ("MPI_Allreduce",)),
    Comparison("Host, against a pthread barrier", "scale", "muster", ("pthread barrier",)),
    Comparison("Block, against a bare flag", "gpu-scale", "muster block", ("bare flag",)),
]


class Figures:
    """A later report replaces a suite's results at a rank count whole, so no ratio mixes runs."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.runs: dict[tuple[str, int], dict[str, Result]] = {}
        self.versions: dict[str, str] = {}
        for path in paths:
            try:
                self._add(path)
            except (OSError, ValueError, KeyError, TypeError) as error:
                sys.exit(f"cannot read {path}: {error!r}; make it with 'muster bench --json'")

    def _add(self, path: Path) -> None:
        report = json.loads(path.read_text())
        if report["version"] != REPORT_VERSION:
            raise ValueError(f"version {report['version']}")
        runs: dict[tuple[str, int], dict[str, Result]] = {}
        for r in report["results"]:
            result = Result(r["median"], r["unit"], r["hardware"], r["cards"], r["mps"])
            runs.setdefault((r["suite"], r["ranks"]), {})[r["form"]] = result
        self.runs |= runs
        for name, version in report.get("versions", {}).items():
            known = self.versions.setdefault(name, version)
            if version not in known.split(" and "):
                self.versions[name] = f"{known} and {version}"

    def rank_counts(self, *suites: str) -> list[int]:
        return sorted({ranks for suite, ranks in self.runs if suite in suites})

    def best(self, suite: str, ranks: int, forms: Iterable[str]) -> Result | None:
        run = self.runs.get((suite, ranks), {})
        return min((run[f] for f in forms if f in run), key=lambda r: r.median, default=None)

    def speed(self, comparison: Comparison, ranks: int) -> float | None:
        """How many times as fast as the peer Muster is. Below 1 it loses."""
        ours = self.best(comparison.suite, ranks, [comparison.form])
        peer = self.best(comparison.suite, ranks, comparison.peers)
        return peer.median / ours.median if ours and peer else None

    def setting(self) -> list[str]:
        """The hardware, and then the versions."""
        results = [result for run in self.runs.values() for result in run.values()]
        places = []
        for hardware in dict.fromkeys(result.hardware for result in results if result.hardware):
            here = [result for result in results if result.hardware == hardware]
            cards = max(result.cards for result in here)
            count = "" if not cards else "one " if cards == 1 else f"up to {cards} of "
            mps = ", shared under MPS" if any(result.mps for result in here) else ""
            places.append(f"{count}{hardware}{mps}")
        return ["; ".join(places), ", ".join(" ".join(pair) for pair in self.versions.items())]
