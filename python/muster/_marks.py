"""Marks for a job that has no barrier of its own."""

import threading

from ._barrier import Barrier
from ._errors import UnsupportedError

_lock = threading.Lock()
_barrier: Barrier | None = None


def _open() -> Barrier:
    global _barrier
    with _lock:
        try:
            _barrier = _barrier or Barrier("marks")
        except UnsupportedError:  # The job spans hosts. Each host then compares its own ranks.
            _barrier = Barrier("marks", this_host=True)
        return _barrier


def mark(label: str | None = "step") -> int:
    """Records that this rank is here, so that `muster top` can name the straggler. Gives the stamp.

    It waits for no other rank. The first call opens the job's barrier "marks".
    """
    return (_barrier or _open()).mark(label)
