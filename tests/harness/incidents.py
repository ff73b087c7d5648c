"""Incident files, for jobs with exact times. docs/reference/incidents.md has the format."""

import os
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from .daemon import Daemon
from .waiting import wait_until
from .wire import encode

START_NS = 1_798_000_000 * 10**9
TIMEOUT = 2


def made_up(
    times_ns: Sequence[Sequence[int]], errors: Mapping[int, int] | None = None, **fields: Any
) -> dict[str, Any]:
    """A Barrier whose last rank timed out after generations with these arrivals."""
    ranks, generation, end_ns = len(times_ns[0]), len(times_ns) + 1, max(times_ns[-1])
    arrival = {"stamp": end_ns + 10**6, "time_ns": end_ns + 10**6}
    failure = {"generation": generation, "missing": [ranks - 1]}
    tracks = [
        {"stamps": column, "times_ns": column, "sites": [0] * len(column)}
        for column in map(list, zip(*times_ns, strict=True))
    ]
    return {
        "job": "made",
        "name": "up",
        "state": 3,
        "seats": [
            {"state": 1, "pid": 100 + rank, "clock_error_ns": (errors or {}).get(rank, 0)}
            for rank in range(ranks)
        ],
        "current": {**failure, "total_count": ranks, "arrivals": [arrival] * (ranks - 1) + [{}]},
        "verdict": {**failure, "code": TIMEOUT, "text": "made/up timed out"},
        "broken_ns": end_ns + 10**9,
        "history": {
            "complete_count": len(times_ns),
            "generations": list(range(1, generation)),
            "channels": [0] * len(times_ns),
            "tracks": tracks,
        },
        **fields,
    }


def write_incident(folder: Path, barrier: dict[str, Any], *related: dict[str, Any]) -> Path:
    return write_message(
        folder / "made-up.incident", {"barrier": barrier, "related": list(related)}
    )


def write_message(path: Path, incident: dict[str, Any]) -> Path:
    body = encode("Incident", incident)
    checksum = 0xCBF29CE484222325
    for byte in body:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    path.write_bytes(b"MUSTERIN" + struct.pack("<IIQ", 1, len(body), checksum) + body)
    return path


def incident_files(daemon: Daemon, uid: object = "*") -> list[Path]:
    """Those of barriers that have a verdict."""
    return sorted(daemon.state_dir.glob(f"incidents/{uid}/*[0-9].incident"))


def ending_files(daemon: Daemon) -> list[Path]:
    """Those of barriers that ended badly, or were stuck, without one."""
    return sorted(daemon.state_dir.glob("incidents/*/*.ending.incident"))


def wait_for_incidents(daemon: Daemon, count: int = 1) -> list[Path]:
    wait_until(lambda: len(incident_files(daemon)) == count, f"{count} incident files")
    return incident_files(daemon)


needs_exit_statuses = pytest.mark.skipif(
    tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 15),
    reason="Linux tells another process's exit status from 6.15 on",
)
