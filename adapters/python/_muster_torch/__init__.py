"""Muster's adapter for PyTorch: it logs the collectives of every process group.

torch calls load() at the end of its own import, and fails if that raises. So this file must load in
any Python, and the others load only inside the guard.
"""

import contextlib
import os


def load() -> None:
    """A second call does nothing."""
    if os.environ.get("MUSTER_EXEC"):
        # On a failure no rank is watched, which `muster exec` reports.
        with contextlib.suppress(Exception):
            from . import groups

            groups.follow()
