"""Finds the line of the user's program that led to a collective."""

import gc
import sys
import threading
from types import FrameType

# Packages that only pass the user's call along.
_PASSERS = sys.stdlib_module_names | {
    __package__,
    "accelerate",
    "deepspeed",
    "lightning",
    "lightning_fabric",
    "lightning_utilities",
    "pytorch_lightning",
    "torch",
    "torchmetrics",
}

# b"" for a file to pass over. Nothing is ever removed: libmuster knows a name by its address.
_files: dict[str, bytes] = {}


def _file_of(frame: FrameType) -> bytes:
    name = frame.f_code.co_filename
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_generated = name.startswith("<eval_with_key>")  # By torch.fx.
    file = b"" if package in _PASSERS or is_generated else name.encode(errors="backslashreplace")
    return _files.setdefault(name, file)


def thread_frames() -> dict[int, FrameType]:
    """In Python 3.11, a garbage collection within sys._current_frames() can deadlock."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def _search(frame: FrameType | None) -> tuple[bytes, int] | None:
    while frame:
        file = _files.get(frame.f_code.co_filename)
        if file is None:
            file = _file_of(frame)
        if file:
            return file, frame.f_lineno or 0
        frame = frame.f_back
    return None


def find(frame: FrameType | None) -> tuple[bytes | None, int]:
    """On a GPU, backward() runs on autograd's own thread, while the main one waits at its line."""
    return (
        _search(frame)
        or _search(thread_frames().get(threading.main_thread().ident or 0))
        or (None, 0)
    )
