"""What the package brings along."""

from pathlib import Path

PACKAGE = Path(__file__).parent
PROGRAMS = PACKAGE / "bin"
LIBRARIES = PACKAGE / "lib"


def include_dir() -> str:
    """The folder to give a compiler with -I, for <muster/device.h> and the other headers."""
    return str(PACKAGE / "include")
