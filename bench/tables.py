#!/usr/bin/env python3
"""Prints the tables of docs/reference/performance.md from reports of `muster bench --json`."""

import argparse
from pathlib import Path

import figures
from figures import COMPARISONS, Figures

# For each suite its rows: a label, and the forms of which the row shows the fastest. A form that no
# row names gets a row under its own name.
LABELS: dict[str, dict[str, tuple[str, ...]]] = {
    "kernel": {
        "Bare flag": ("bare flag",),
        "**Muster, block of 128 threads**": ("muster block",),
        "**Muster, held by a warp**": ("muster held warp",),
        "Muster, held by a block": ("muster held block",),
        **{f"NCCL, {unit}": (f"NCCL {unit}",) for unit in ("block", "warp", "thread")},
        "NVSHMEM's best barrier": figures.NVSHMEM_BARRIERS,
        "Muster, block, with a label": ("muster label",),
        "Muster, block, `muster_device_sum`": ("muster sum",),
        "NVSHMEM's best sum of one word": figures.NVSHMEM_SUMS,
        "Muster, warp, relaxed": (figures.RELAXED,),
        "Muster, block, relaxed": ("muster relaxed",),
        "Muster, held by a warp, relaxed": ("muster held relaxed warp",),
        "Muster, held by a block, relaxed": ("muster held relaxed block",),
        "NCCL's best, relaxed": figures.NCCL_RELAXED,
        "NVSHMEM's best `sync_all`": figures.NVSHMEM_SYNCS,
        "Muster, warp": ("muster warp",),
        "Muster, thread": ("muster thread",),
        "Muster, held by a thread": ("muster held thread",),
        "Muster, block, mode `pinned`": ("muster pinned",),
    },
    "allreduce": {
        "Hand-written flags": ("flags",),
        "**`muster_sync_block`**": ("muster",),
        "`muster::hold`": ("muster held",),
        "NCCL's barrier": ("NCCL",),
    },
    "grid": {
        "**`muster_sync_grid`**": ("muster grid",),
        "`grid.sync()`, `muster_sync_thread`, `grid.sync()`": (figures.UNFUSED,),
    },
    **{
        suite: {
            f"Bare flag, {suite}": ("bare flag",),
            f"**Muster, {suite}**": ("muster",),
            f"NVSHMEM, {suite}": ("NVSHMEM",),
            f"Muster, {suite}, a small kernel between barriers": ("muster + kernel",),
            "NVSHMEM, the same": ("NVSHMEM + kernel",),
        }
        for suite in ("stream", "graph")
    },
    "shared": {"**Parked**": ("muster auto + kernel",), "Spinning": ("spinning + kernel",)},
    "jacobi": {
        f"{size} × {size}: {label}": (f"{size}: {form}",)
        for size in figures.PLATES
        for label, form in (
            ("Muster, one persistent kernel", "persistent"),
            ("Muster, on the stream", "stream"),
            ("NVSHMEM, on the stream", "NVSHMEM"),
            ("stream synchronize, then `muster_wait`", "sync + host barrier"),
            ("stream synchronize, then `MPI_Barrier`", "sync + MPI_Barrier"),
        )
    },
    "host": {
        "**`muster_wait`**": ("muster",),
        "`MPI_Barrier`": ("MPI_Barrier",),
        "`MPI_Barrier`, by the component `sm`": ("MPI_Barrier, coll sm",),
        "Process-shared pthread barrier": ("pthread barrier",),
        "`muster_wait` with a label": ("muster with a label",),
        **{f"`{f}`": (f,) for f in ("muster_any", "muster_sum", "MPI_Allreduce", "muster_mark")},
    },
    "scale": {
        "**`muster_wait`**": ("muster",),
        "Process-shared pthread barrier": ("pthread barrier",),
    },
    "gpu-scale": {
        "Bare flag": ("bare flag",),
        "**Muster, block**": ("muster block",),
        "Muster, block, mode `pinned`": ("muster pinned",),
    },
}
IN_MILLISECONDS = ("open", "gpu-open", "death", "gpu-death")


def number(value: float) -> str:
    return f"{value:,.{3 if value < 1 else 2 if value < 10 else 1 if value < 100 else 0}f}"


def cell(result: figures.Result | None, unit: str) -> str:
    if not result:
        return ""
    if result.unit != "ns":
        return f"{number(result.median)} {result.unit}"
    if unit == "µs" and result.median < 1e7:
        return number(result.median / 1e3)
    return number(result.median / 1e6) + ("" if unit == "ms" else " ms")


def print_table(corner: str, rank_counts: list[int], rows: list[list[str]]) -> None:
    rows = [row for row in rows if any(row[1:])]
    if not rows:
        return
    first, *others = rank_counts
    print(f"| {corner} | {first} rank{'s' * (first > 1)} |", *(f"{n} |" for n in others))
    print("|---" * len(rows[0]) + "|")
    for row in rows:
        print("|", " | ".join(text.replace("|", "\\|") for text in row), "|")
    print()


def print_suite(found: Figures, suite: str) -> None:
    counts = found.rank_counts(suite)
    unit = "ms" if suite in IN_MILLISECONDS else "µs"
    labels = LABELS.get(suite, {})
    named = {form for forms in labels.values() for form in forms}
    labels = labels | {f: (f,) for n in counts for f in found.runs[suite, n] if f not in named}
    print(f"## {suite}\n")
    times = [
        [label, *(cell(found.best(suite, n, forms), unit) for n in counts)]
        for label, forms in labels.items()
    ]
    print_table(f"Form, in {unit}", counts, times)
    speeds = [
        [c.label, *(f"{speed:.2f}" if (speed := found.speed(c, n)) else "" for n in counts)]
        for c in COMPARISONS
        if c.suite == suite
    ]
    print_table("Times as fast", counts, speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT")
    found = Figures(parser.parse_args().reports)
    print(*found.setting(), "", sep="\n")
    for suite in dict.fromkeys(suite for suite, _ in found.runs):
        print_suite(found, suite)


if __name__ == "__main__":
    main()
