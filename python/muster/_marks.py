"""Marks for a job that has no barrier of its own."""

import threading

from ._barrier import Barrier
from ._errors import InvalidError

_lock = threading.Lock()
_barrier: Barrier | None = None


def _open() -> Barrier:
    global _barrier
    with _lock:
        try:
            # Marks do not cross hosts, so each host compares its own ranks.
            _barrier = _barrier or Barrier("marks", this_host=True)
        except InvalidError:  # The launcher does not say which ranks are here.
            _barrier = Barrier("marks")
        return _barrier


def mark(label: str | None = "step") -> int:
    """Records that this rank is here, so that `muster top` can name the straggler. Gives the stamp.

    It waits for no other rank. The first call opens the job's barrier "marks".
    """
    return (_barrier or _open()).mark(label)
