"""Starts the user's own daemon when there is no other."""

import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from . import _native
from ._errors import NoDaemonError
from ._files import PROGRAMS

IDLE_TIME = "10m"
PATIENCE_S = 30.0
RETRY_S = 0.005
LONGEST_LOG = 1 << 20


def _open_log(folder: Path) -> IO[bytes]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    log = folder / "musterd.log"
    with suppress(FileNotFoundError):
        if log.stat().st_size > LONGEST_LOG:
            log.replace(folder / "musterd.log.old")
    return log.open("a+b")


def _start(socket: str, lifeline: int) -> IO[bytes]:
    """Gives its log. The daemon holds the descriptor `lifeline` for as long as it runs."""
    command = [str(PROGRAMS / "musterd"), "--socket", socket, "--exit-when-idle", IDLE_TIME]
    log = None
    if state := _native.user_state():
        with suppress(OSError):  # A read-only home costs the incidents, and must not cost the job.
            log = _open_log(Path(state))
            command += ["--state-dir", state]
    log = log or tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    # The shell orphans it, and the new session keeps the signals of the job's launcher from it.
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *command],
        stdin=subprocess.DEVNULL,
        stdout=lifeline,
        stderr=log,
        cwd="/",
        env={"XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR", "")},
        start_new_session=True,
        check=False,
    )
    return log


def _succeeds(connect: Callable[[], None]) -> bool:
    try:
        connect()
    except NoDaemonError:
        return False
    return True


def connect_or_start(connect: Callable[[], None], socket: str | None) -> None:
    """Ranks need not agree on who starts it: of several daemons on one socket, all but one exit."""
    own = _native.user_socket()
    if (socket or os.environ.get("MUSTER_SOCKET") or own) != own:
        return connect()  # The user chose a daemon, and its absence is theirs to hear of.
    if _succeeds(connect):
        return None

    readable, writable = os.pipe()
    with open(readable, "rb") as lifeline:
        with open(writable, "wb"):
            log = _start(own, writable)
        with log:
            poller = select.poll()
            poller.register(lifeline, select.POLLIN)
            deadline = time.monotonic() + PATIENCE_S
            has_ended = False
            while not has_ended and time.monotonic() < deadline:
                has_ended = bool(poller.poll(1000 * RETRY_S))
                if _succeeds(connect):
                    return None
            size = os.fstat(log.fileno()).st_size
            lines = os.pread(log.fileno(), 4096, max(0, size - 4096)).splitlines() or [b"no answer"]
    raise NoDaemonError(f"cannot start musterd on {own}: {lines[-1].decode(errors='replace')}")
