"""What other ranks' errors and `muster why` learn of this rank: its call sites, and why it ends."""

import atexit
import functools
import os
import sys
import weakref

from . import _native
from ._bundled import PACKAGE

_WRAPPERS = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/c10d_logger.py")

_handles: "weakref.WeakSet[_native.Handle]" = weakref.WeakSet()


def site_file(name: str) -> bytes | None:
    """The name to report, or None for code that only passes a call along. Called once per file."""
    if name.endswith(_WRAPPERS) or os.path.dirname(name) == str(PACKAGE):
        return None
    return name.replace("\0", "").encode(errors="backslashreplace")


def warn(text: str) -> None:
    """Not by the warnings module, which a program may have set to raise."""
    import logging

    logging.getLogger("muster").warning("%s", text)


def is_worker() -> bool:
    """Whether multiprocessing started this process."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def give_reason(handle: _native.Handle, error: BaseException | None) -> None:
    is_fine = isinstance(error, SystemExit) and not error.code
    if error is None or is_fine or isinstance(error, GeneratorExit):
        return
    try:
        text = str(error)
    except Exception:  # A failure of str() must not replace the user's own exception.
        text = ""
    reason = f"{type(error).__name__}: {text}" if text else type(error).__name__
    handle._give_reason(reason.replace("\0", " ").encode(errors="backslashreplace"))


def _give_reason_to_all(error: BaseException | None) -> None:
    for handle in list(_handles):
        give_reason(handle, error)


@atexit.register
def _on_exit() -> None:
    if not hasattr(sys, "ps1"):  # At a prompt, the last exception did not end the process.
        _give_reason_to_all(getattr(sys, "last_value", None))


def _on_worker_exit() -> None:
    """A forked worker ends by os._exit(), which would look like a kill."""
    _give_reason_to_all(sys.exc_info()[1])
    _native.note_exit()


@functools.cache
def _watch_worker(_pid: int) -> None:
    """Once for each process."""
    import multiprocessing.util

    multiprocessing.util.Finalize(None, _on_worker_exit, exitpriority=0)


def watch(handle: _native.Handle) -> None:
    """Gives the handle a reason if an exception ends this process."""
    _handles.add(handle)
    if is_worker():
        _watch_worker(os.getpid())
