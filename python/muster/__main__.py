"""The commands `muster` and `musterd`, which hand over to the programs in the package."""

import os
import signal
import sys
from typing import NoReturn

from ._bundled import PROGRAMS


def _become(name: str) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    os.execv(PROGRAMS / name, [name, *sys.argv[1:]])


def cli() -> NoReturn:
    _become("muster")


def daemon() -> NoReturn:
    _become("musterd")


if __name__ == "__main__":
    cli()
