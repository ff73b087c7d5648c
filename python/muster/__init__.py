"""A barrier for multi-GPU jobs that never hangs in silence and says who is late.

with muster.Barrier("step") as barrier:  # Rank, size and job come from the launcher.
    barrier.wait("loaded")
"""

from . import _barrier, _diagnostics, _errors, _gpu, _native
from ._barrier import Barrier, Info, Metrics, Point, Status, mark
from ._bundled import include_dir
from ._errors import (
    AbortedError,
    BrokenError,
    CancelledError,
    DeniedError,
    DiedError,
    GpuError,
    InvalidError,
    LeftError,
    LimitError,
    MismatchError,
    MusterError,
    NoDaemonError,
    OverrunError,
    TakenError,
    TimedOutError,
    UnsupportedError,
)
from ._native import Result, stamp_text
from ._watching import Straggler, Stragglers, stragglers, watch

__version__: str = _native.version

_native.set_helpers(
    _errors.make_error, _diagnostics.site_file, _gpu.stream_address, _barrier.timeout_ms
)

__all__ = [
    "AbortedError",
    "Barrier",
    "BrokenError",
    "CancelledError",
    "DeniedError",
    "DiedError",
    "GpuError",
    "Info",
    "InvalidError",
    "LeftError",
    "LimitError",
    "Metrics",
    "MismatchError",
    "MusterError",
    "NoDaemonError",
    "OverrunError",
    "Point",
    "Result",
    "Status",
    "Straggler",
    "Stragglers",
    "TakenError",
    "TimedOutError",
    "UnsupportedError",
    "include_dir",
    "mark",
    "stamp_text",
    "stragglers",
    "watch",
]
