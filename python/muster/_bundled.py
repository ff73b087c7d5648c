"""The programs, libraries and headers that the package brings, and starting its daemon."""

import os
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import _native
from ._errors import NoDaemonError

PACKAGE = Path(__file__).parent
PROGRAMS = PACKAGE / "bin"
LIBRARIES = PACKAGE / "lib"

_TRIES = 2  # An idle daemon may exit just as this process finds it.
_DAEMON_VARIABLES = ["HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_STATE_HOME"]
_DAEMON_VARIABLES += ["MUSTER_STORE", "MUSTER_STORE_USER", "MUSTER_STORE_PASSWORD_FILE"]


def include_dir() -> str:
    """The folder to give a compiler with -I, for <muster/device.h> and the other headers."""
    return str(PACKAGE / "include")


def _start_daemon(socket: str) -> None:
    """The daemon outlives the job, so it gets none of the job's secrets."""
    done = subprocess.run(
        [PROGRAMS / "musterd", "--on-demand", "--socket", socket],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env={name: os.environ[name] for name in _DAEMON_VARIABLES if name in os.environ},
        check=False,
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise NoDaemonError(f"cannot start musterd on {socket}: {said}") from None


def connect_or_start(connect: Callable[[], None], socket: str | None) -> None:
    """Calls connect(), and starts the user's own daemon if there is no other.

    Ranks need not agree on who starts it: of several daemons on one socket, all but one exit.
    """
    own = _native.on_demand_socket()
    # Only the user's own socket gets a daemon started. On any other, a missing daemon is an error.
    if (socket or os.environ.get("MUSTER_SOCKET") or own) == own:
        for _ in range(_TRIES):
            with suppress(NoDaemonError):
                return connect()
            _start_daemon(own)
    return connect()
