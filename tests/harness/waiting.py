"""Tests wait for conditions, never for time to pass."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

# Only a failing test waits this long, so it can be generous to a loaded machine.
DEADLINE_S = float(os.environ.get("MUSTER_TEST_DEADLINE", 60))

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T | None], what: str = "the condition", timeout: float = DEADLINE_S
) -> T:
    """Polls until condition() gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    pause = 0.001
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return value
