"""Devices and streams, as PyTorch, CuPy and others give them. Imports none of those."""

import functools
import operator
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from . import _native
from ._bundled import LIBRARIES
from ._errors import GpuError, InvalidError

CURRENT_STREAM = "current"


def load_library() -> None:
    """Loads the library of the first vendor that has a device here, once for the process."""
    torch_version = getattr(sys.modules.get("torch"), "version", None)
    reasons = []
    for vendor in ("hip", "cuda") if getattr(torch_version, "hip", None) else ("cuda", "hip"):
        library = next(LIBRARIES.glob(f"libmuster-{vendor}.so*"), None)
        reason = _native.load_gpu(os.fsencode(library)) if library else "not in this build"
        if reason is None:
            return
        reasons.append(f"{vendor}: {reason}")
    raise GpuError(f"no GPU can be used ({'; '.join(reasons)}); or leave device= out")


def device_index(device: Any) -> int:
    """Of a number, "cuda:1", a torch.device or a cupy.cuda.Device."""
    if isinstance(device, str) or hasattr(device, "type"):
        named = re.fullmatch(r"(?:cuda|hip)(?::(\d+))?", str(device))
        if not named:
            raise ValueError(f"device {str(device)!r} is no GPU; use one such as 'cuda:0', or None")
        if named[1]:
            return int(named[1])
        if "torch" not in sys.modules:
            raise ValueError("device has no index; use one such as 'cuda:0'")
        return int(sys.modules["torch"].cuda.current_device())
    index = getattr(device, "id", device)
    if isinstance(index, bool) or not hasattr(index, "__index__"):
        raise TypeError(f"device must be an index or a device, not {type(device).__name__}")
    if index < 0:
        raise ValueError(f"device {index} is negative; use 0 or more, or None")
    return operator.index(index)


def stream_address(stream: Any, device: int) -> Any:
    if isinstance(stream, str) and stream == CURRENT_STREAM:
        torch = sys.modules.get("torch")
        if not torch:
            raise InvalidError('stream="current" is PyTorch\'s; import torch, or give a stream')
        # torch.cuda.current_stream() makes an object, which takes longer than the wait.
        return torch._C._cuda_getCurrentRawStream(device) if device >= 0 else 0
    if hasattr(stream, "cuda_stream"):  # PyTorch
        return stream.cuda_stream
    if hasattr(stream, "__cuda_stream__"):  # The protocol of cuda-python
        described = stream.__cuda_stream__
        return (described() if callable(described) else described)[1]
    # CuPy. Its memory objects have ptr too, but no synchronize.
    if hasattr(stream, "ptr") and hasattr(stream, "synchronize"):
        return stream.ptr
    raise TypeError(
        'stream must be "current", a PyTorch or CuPy stream, or an address, '
        f"not {type(stream).__name__}"
    )


def _traceable(method: str) -> Any:
    native: Callable[..., Any] = getattr(_native.Handle, method)

    def call(barrier: Any, *arguments: object, stream: object = None, **keywords: object) -> Any:
        if stream is not None and is_compiling():
            from . import _compiled

            if _compiled.add_to_graph(barrier, method, arguments, stream, keywords):
                return None
        if arguments or keywords:
            return native(barrier, *arguments, stream=stream, **keywords)
        return native(barrier, stream=stream)  # Unpacking nothing takes as long as the C code.

    return functools.wraps(native)(call)


def is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return bool(compiler and getattr(compiler, "is_dynamo_compiling", bool)())


class _StreamCalls(_native.Handle):
    """torch.compile cannot look into methods that are written in C."""

    __slots__ = ()
    wait = _traceable("wait")
    arrive = _traceable("arrive")
    drop = _traceable("drop")
    mark = _traceable("mark")
    _stream_await = _traceable("_stream_await")


@functools.cache
def with_stream_calls(base: type) -> type:
    """The class of a barrier with a device. Others do without, since their waits are so short."""
    return type(
        base.__name__, (base, _StreamCalls), {"__slots__": (), "__module__": base.__module__}
    )
