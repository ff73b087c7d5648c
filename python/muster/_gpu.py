"""Devices and streams, as PyTorch, CuPy and others give them. Imports none of those."""

import operator
import os
import re
import sys
from typing import Any

from . import _native
from ._bundled import LIBRARIES
from ._errors import GpuError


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


def stream_address(stream: Any) -> Any:
    if hasattr(stream, "cuda_stream"):  # PyTorch
        return stream.cuda_stream
    if hasattr(stream, "__cuda_stream__"):  # The protocol of cuda-python
        described = stream.__cuda_stream__
        return (described() if callable(described) else described)[1]
    # CuPy. Its memory objects have ptr too, but no synchronize.
    if hasattr(stream, "ptr") and hasattr(stream, "synchronize"):
        return stream.ptr
    raise TypeError(
        f"stream must be a PyTorch or CuPy stream, or an address, not {type(stream).__name__}"
    )
