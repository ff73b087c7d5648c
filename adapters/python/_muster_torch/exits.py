"""Tells Muster of the exception that ends a rank."""

import atexit
import functools
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from .library import REASON_BYTES, library, to_bytes


def _fail(reason: str) -> None:
    library().fail(to_bytes(" ".join(reason.split()), REASON_BYTES))


def _report(error: BaseException | None) -> None:
    # At a prompt, an exception does not end the process.
    if error is None or hasattr(sys, "ps1"):
        return
    text = ""
    with suppress(Exception):  # The user's __str__ may fail.
        text = str(error)
    _fail(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def _follow_main() -> None:
    previous = sys.excepthook

    def report_and_print(kind: Any, error: BaseException, trace: Any) -> None:
        _report(error)
        previous(kind, error, trace)

    sys.excepthook = report_and_print
    # For a program that replaces the hook. This comes later, so others may seem to fail first.
    atexit.register(lambda: _report(getattr(sys, "last_value", None)))


def _saved_error(process: Any) -> str:
    """The end of the traceback that torch.multiprocessing saves for the parent, or ""."""
    if getattr(process._target, "__module__", "") == "torch.multiprocessing.spawn":
        with suppress(Exception):  # There is no file if the worker called sys.exit().
            lines = pickle.loads(Path(process._args[-1]).read_bytes()).splitlines()
            last_frame = max(at for at, line in enumerate(lines) if line.startswith("  File "))
            return " ".join(line for line in lines[last_frame:] if not line.startswith("  "))
    return ""


def _on_worker_exit(process: Any, bootstrap: FrameType) -> None:
    """multiprocessing catches a worker's exception, and ends a forked one by os._exit(), which
    would look like a kill. Older Pythons call this while the exception is under way. Newer ones
    call it afterwards, when `bootstrap` has the exit status."""
    with suppress(Exception):
        error = sys.exc_info()[1]
        status = bootstrap.f_locals.get("exitcode", 0)
        if isinstance(error, SystemExit):
            status = error.code if isinstance(error.code, int) else int(error.code is not None)
        elif error:
            status = 1
            _report(error)
        if status and (saved := _saved_error(process)):
            _fail(saved)
        library().note_exit(status)


def _follow_worker() -> None:
    import multiprocessing.util

    process = multiprocessing.current_process()
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not type(process)._bootstrap.__code__:  # type: ignore[attr-defined]
        frame = frame.f_back
    if frame:
        # The highest priority runs first, before anything that may block.
        multiprocessing.util.Finalize(None, _on_worker_exit, (process, frame), exitpriority=1000)


@functools.cache
def follow(_pid: int) -> None:
    """Once for each process."""
    _follow_main()
    _follow_worker()
