"""Runs the jobs of tests/programs/torch_jobs.py under `muster exec`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from .build import MUSTER, ROOT
from .python import TORCH_PYTHON, needs, started

PROGRAM = ROOT / "tests/programs/torch_jobs.py"
MARKS = [
    needs("torch"),
    pytest.mark.no_asan("Python cannot load a sanitized adapter"),
    pytest.mark.no_tsan("Python cannot load a sanitized adapter"),
]


def line_of(comment: str) -> int:
    lines = PROGRAM.read_text().splitlines()
    (number,) = [at for at, line in enumerate(lines, 1) if line.endswith(f"  # {comment}")]
    return number


class Jobs:
    """One job at a time. Starting the next kills the last."""

    def __init__(self, process: Any, folder: Path):
        self.process, self._folder = process, folder

    def start(self, job: str, size: int = 3, ranks: Iterable[int] | None = None) -> None:
        print(job, size, *(ranks or range(size)), file=self.process.stdin, flush=True)

    def let_go(self, job: str) -> None:
        (self._folder / f"{job}.go").touch()


@contextmanager
def torch_jobs(folder: Path, **env: object) -> Iterator[Jobs]:
    with started(MUSTER, "exec", "--", TORCH_PYTHON, PROGRAM, folder, **env) as process:
        yield Jobs(process, folder)
