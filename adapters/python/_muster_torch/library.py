"""The calls of <muster/collectives.h>. The library loads with the first process group, since most
processes that import torch are no ranks."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_int32, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

HAS_NO_END = 2
LABEL_BYTES = 127
REASON_BYTES = 255

_SONAME = "libmuster.so.0"
_FOLDERS = (".", "../../../client", "../../../lib")  # Installed, in a build, and in the package.


def to_bytes(text: str, limit: int) -> bytes:
    whole = text.replace("\0", " ").encode(errors="backslashreplace")
    return whole[:limit].decode(errors="ignore").encode()


def _folders() -> Iterator[Path]:
    # The job may import its own `muster` package later, which works only with its own library.
    package = importlib.util.find_spec("muster")
    if package and package.origin:
        yield Path(package.origin).parent / "lib"
    yield from (Path(__file__).parent / folder for folder in _FOLDERS)


def _open() -> ctypes.CDLL:
    """A process must have one copy, since each would log as a rank of its own. Whatever loads later
    gets this copy by its soname."""
    try:
        return ctypes.CDLL(_SONAME, os.RTLD_NOLOAD)
    except OSError:
        paths = (folder / _SONAME for folder in _folders())
        return ctypes.CDLL(str(next((path for path in paths if path.exists()), _SONAME)))


class Library:
    def __init__(self) -> None:
        loaded = _open()

        def bind(name: str, result: Any, *arguments: Any) -> Any:
            """These calls keep the GIL. That is faster, and a group's calls cannot overlap."""
            return ctypes.PYFUNCTYPE(result, *arguments)((name, loaded))

        self.watch = loaded.muster_collectives_watch  # It may wait, so it releases the GIL.
        self.name_job = bind("muster_private_binding_name_watched_job", None, c_char_p)
        self.note_exit = bind("muster_private_binding_note_exit", None, c_int)
        self.code_name = bind("muster_code_name", c_char_p, c_int)
        self._notice = bind("muster_collectives_notice", None, c_char_p)
        self.fail = bind("muster_collectives_fail", None, c_char_p)
        self.group_open = bind(
            "muster_group_open", c_void_p, c_uint64, c_char_p, c_int32, POINTER(c_int32)
        )
        self.group_close = bind("muster_group_close", None, c_void_p)
        self.enter = bind(
            "muster_collective_enter", None, c_void_p, c_char_p, c_uint64, c_uint, c_char_p, c_int
        )
        self.transfer_begin = bind(
            "muster_transfer_begin", None, c_char_p, c_int32, c_char_p, c_int
        )
        self.transfer_end = bind("muster_transfer_end", None)

    def notice(self, text: str) -> None:
        self._notice(to_bytes(text, REASON_BYTES))


@functools.cache
def library() -> Library:
    return Library()
