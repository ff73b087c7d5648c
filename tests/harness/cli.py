"""Runs `muster` in the test's own environment."""

import os
import select
import subprocess
from pathlib import Path
from typing import IO, Any

from . import sanitizers
from .build import MUSTER
from .waiting import DEADLINE_S


def muster(
    *arguments: object, status: int | None = None, program: Path = MUSTER, **run: Any
) -> "subprocess.CompletedProcess[str]":
    """Captures the output, and asserts the exit status if one is given."""
    run = {"stdout": subprocess.PIPE, "timeout": DEADLINE_S, **run}
    done = subprocess.run(
        [program, *map(str, arguments)], stderr=subprocess.PIPE, text=True, check=False, **run
    )
    sanitizers.assert_clean(done.stderr)
    assert status in (None, done.returncode), f"expected status {status}, got {done}"
    return done


def read_line(stream: IO[Any]) -> str:
    """The next line, or "" at the end. Unlike readline(), it has a deadline."""
    line = b""
    while not line.endswith(b"\n"):
        assert select.select([stream], [], [], DEADLINE_S)[0], f"no more output after {line!r}"
        if not (byte := os.read(stream.fileno(), 1)):
            break
        line += byte
    return line.decode()


def read_rest(stream: IO[Any]) -> str:
    return "".join(iter(lambda: read_line(stream), ""))


def is_gone(pid: int) -> bool:
    """A zombie counts as gone, since reaping an orphan is up to the machine."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return True
