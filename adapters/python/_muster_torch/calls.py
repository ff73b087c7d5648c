"""Logs the calls of one process group, from the hook that torch runs before each.

Their ends go unseen. torch tells of an end only by a callback on a backend's thread, and Python
code there could deadlock on the GIL, or crash as the interpreter exits.
"""

import functools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from . import sites
from .library import HAS_NO_END, library


class _Operation(NamedTuple):
    name: str
    sized_by_outputs: bool = False
    """Which tensors have the same type and total size in all members."""
    has_agreed_size: bool = True
    root_word: str = ""
    is_transfer: bool = False


_ALL_REDUCE = _Operation("all_reduce")
_ALL_GATHER = _Operation("all_gather", sized_by_outputs=True)
_REDUCE_SCATTER = _Operation("reduce_scatter")
_ALL_TO_ALL = _Operation("all_to_all", has_agreed_size=False)

# By torch's HookOpName. The forms of one collective share a name, since members may mix them. None
# stands for what is no collective.
_OPERATIONS = {
    "ALLREDUCE": _ALL_REDUCE,
    "ALLREDUCE_COALESCED": _ALL_REDUCE,
    "ALLGATHER": _ALL_GATHER,
    "ALLGATHER_BASE": _ALL_GATHER,
    "ALLGATHER_COALESCED": _ALL_GATHER,
    "ALLGATHER_INTO_TENSOR_COALESCED": _ALL_GATHER,
    "REDUCE_SCATTER": _REDUCE_SCATTER,
    "REDUCE_SCATTER_BASE": _REDUCE_SCATTER,
    "REDUCE_SCATTER_TENSOR_COALESCED": _REDUCE_SCATTER,
    "ALLTOALL": _ALL_TO_ALL,
    "ALLTOALL_BASE": _ALL_TO_ALL,
    "BARRIER": _Operation("barrier", has_agreed_size=False),
    "BROADCAST": _Operation("broadcast", root_word="from"),
    "REDUCE": _Operation("reduce", root_word="to"),
    "GATHER": _Operation("gather", root_word="to"),
    "SCATTER": _Operation("scatter", sized_by_outputs=True, root_word="from"),
    "SEND": _Operation("send", is_transfer=True),
    "RECV": _Operation("recv", sized_by_outputs=True, is_transfer=True),
    "SPLIT": None,
    "NEW_WINDOW": None,
    "RECONFIGURE": None,
}
_by_number: dict[int, _Operation | None] = {}


def _operation_of(name: Any) -> _Operation | None:
    if name.name not in _OPERATIONS:
        library().notice(f"PyTorch's operation {name.name} is unknown, and is not watched")
    return _by_number.setdefault(name.value, _OPERATIONS.get(name.name))


@functools.cache
def _label(name: str, dtype: Any, root_word: str, root: int) -> bytes:
    words = [name, str(dtype).removeprefix("torch.")] if dtype else [name]
    if root_word and root >= 0:
        words += [root_word, f"rank {root}"]
    return " ".join(words).encode()


class Log:
    """`members` are the job's ranks in the group's order. Another adapter logs the calls for the
    device types in `elsewhere`."""

    def __init__(self, handle: int, members: Sequence[int], elsewhere: set[str]) -> None:
        self._library = library()
        self._handle: int | None = handle
        self._members = members
        self._elsewhere = elsewhere

    def close(self) -> None:
        handle, self._handle = self._handle, None
        self._library.group_close(handle)

    def _is_elsewhere(self, call: Any) -> bool:
        tensors = call.input_tensors or call.output_tensors
        device = tensors[0].device if tensors else call.device
        return device is not None and device.type in self._elsewhere

    def _log(self, operation: _Operation, call: Any, frame: FrameType | None) -> None:
        word, sized_by_outputs, has_agreed_size, root_word, is_transfer = operation
        count, dtype = 0, None
        if has_agreed_size:
            for tensor in call.output_tensors if sized_by_outputs else call.input_tensors:
                count += tensor.numel()
                dtype = dtype or tensor.dtype
        root = call.root
        root = self._members[root] if 0 <= root < len(self._members) else -1
        file, line = sites.find(frame)
        if is_transfer:
            self._library.transfer_begin(_label(word, dtype, "", -1), root, file, line)
            self._library.transfer_end()
        else:
            label = _label(word, dtype, root_word, root)
            self._library.enter(self._handle, label, count, HAS_NO_END, file, line)

    def on_call(self, call: Any) -> None:
        operation = None
        try:
            name = call.name
            operation = _by_number.get(name.value) or _operation_of(name)
            if operation and self._handle and not (self._elsewhere and self._is_elsewhere(call)):
                self._log(operation, call, sys._getframe().f_back)
        except Exception as error:
            # With one call uncounted, this rank would seem to be behind for ever. A call with no
            # label matches any other.
            if operation and not operation.is_transfer:
                self._library.enter(self._handle, None, 0, HAS_NO_END, None, 0)
            self._library.notice(f"a call of PyTorch could not be described: {error!r}")
