"""Which frames count as the user's, for call sites."""

import os

from ._files import PACKAGE

_WRAPPERS = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/c10d_logger.py")


def site_file(name: str) -> bytes | None:
    """None for code that only passes a call along. Asked once for each file."""
    if name.endswith(_WRAPPERS) or os.path.dirname(name) == str(PACKAGE):
        return None
    return name.replace("\0", "").encode(errors="backslashreplace")
