#!/usr/bin/env python3
"""Draws Muster's wins and losses from reports of `muster bench --json`. Needs matplotlib."""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import matplotlib
from figures import COMPARISONS, Figures
from matplotlib.figure import Figure

# The background is clear, so each of these must read on white and on near black.
INK = "#767c85"
WIN = "#2f81d6"
LOSS = "#d1650f"
ROW_INCHES = 0.25
STYLE = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "muster",  # The same reports give the same file.
    "text.color": INK,
    "text.parse_math": False,
    "ytick.color": INK,
}


def draw_column(axes: Any, ranks: int, speeds: list[float | None]) -> None:
    """A bar's length is the speed's logarithm, so half as fast is as long as twice as fast."""
    for row, speed in enumerate(speeds):
        if speed is None:
            continue
        length = math.log2(speed)
        axes.barh(row, length, height=0.62, color=WIN if speed >= 1 else LOSS)
        axes.annotate(
            f"{speed:.2f}",
            (length, row),
            xytext=(3 if speed >= 1 else -3, 0),
            textcoords="offset points",
            ha="left" if speed >= 1 else "right",
            va="center",
        )
    axes.axvline(0, color=INK, linewidth=0.8)
    axes.text(0, -1, f"{ranks} ranks", ha="center", va="center", fontweight="bold")
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.set_frame_on(False)


def draw(figures: Figures, rank_counts: list[int]) -> Any:
    rows = [(c.label, [figures.speed(c, ranks) for ranks in rank_counts]) for c in COMPARISONS]
    rows = [(label, speeds) for label, speeds in rows if any(speeds)]
    if not rows:
        sys.exit("the reports have no peer to compare with at those ranks; see --ranks")
    lengths = [math.log2(speed) for _, speeds in rows for speed in speeds if speed]
    least, most = min(0, *lengths), max(1, *lengths)
    room = 0.36 * (most - least)  # For the figure at a bar's end.

    height = ROW_INCHES * len(rows) + 1.2
    picture = Figure(figsize=(3.2 + 1.9 * max(3, len(rank_counts)), height))
    columns = picture.subplots(1, len(rank_counts), sharex=True, sharey=True, squeeze=False)[0]
    picture.subplots_adjust(0.37, 0.5 / height, 0.99, 1 - 0.7 / height, wspace=0.05)
    for column, (axes, ranks) in enumerate(zip(columns, rank_counts, strict=True)):
        draw_column(axes, ranks, [speeds[column] for _, speeds in rows])
        for row in range(0, len(rows), 2):
            axes.axhspan(row - 0.5, row + 0.5, color=INK, alpha=0.08, linewidth=0, zorder=0)
    columns[0].set_yticks(range(len(rows)), [label for label, _ in rows])
    columns[0].set(xlim=(least - room, most + room), ylim=(len(rows) - 0.5, -0.5))
    title = "How many times as fast Muster is, on a log scale. Below 1, to the left, it loses."
    picture.text(0.01, 1 - 0.12 / height, title, va="top", fontsize=11, fontweight="bold")
    picture.text(0.01, 0.08 / height, "\n".join(figures.setting()), va="bottom", fontsize=8)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT")
    parser.add_argument("-o", "--output", required=True, type=Path, help="the SVG to write")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8], help="the columns")
    arguments = parser.parse_args()
    figures = Figures(arguments.reports)
    measured = {ranks for _, ranks in figures.runs}
    with matplotlib.rc_context(STYLE):
        picture = draw(figures, [ranks for ranks in arguments.ranks if ranks in measured])
        metadata = {"Date": None, "Creator": None}
        picture.savefig(arguments.output, format="svg", transparent=True, metadata=metadata)
    # Readers who lack the font get their own sans-serif, not a serif.
    text = arguments.output.read_text()
    arguments.output.write_text(text.replace("'DejaVu Sans'", "'DejaVu Sans', Verdana, sans-serif"))


if __name__ == "__main__":
    main()
