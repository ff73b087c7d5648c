"""What a running daemon holds, as Linux and its own socket tell it."""

import mmap
import os
import re
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from google.protobuf.message import DecodeError

from .daemon import Daemon
from .puppet import Reply
from .waiting import wait_until
from .wire import Wire, decode

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users takes root")
ALICE, BOB = 61001, 61002  # They need no entry in the user database.


def barriers(daemon: Daemon) -> list[Reply]:
    with Wire(daemon.socket) as wire:
        return wire.status()


def notes_folder(daemon: Daemon) -> Path:
    return Path(f"{daemon.socket}.notes")


def saved_states(daemon: Daemon) -> list[Reply]:
    """The daemon's state files: each is a SavedState between its length and a checksum."""
    states = []
    for path in notes_folder(daemon).iterdir():
        with suppress(FileNotFoundError, DecodeError):  # The daemon is changing it.
            data = path.read_bytes()
            states.append(decode("SavedState", data[4 : 4 + int.from_bytes(data[:4], "little")]))
    return states


def descriptors(daemon: Daemon) -> int:
    return len(os.listdir(f"/proc/{daemon.pid}/fd"))


def settled_descriptors(daemon: Daemon) -> int:
    """The count once the daemon has dealt with every connection that was closed before."""
    with Wire(daemon.socket) as wire:
        wire.status()
        wire.status()
        return descriptors(daemon) - 1


def wait_for_descriptors(daemon: Daemon, count: int) -> None:
    wait_until(lambda: descriptors(daemon) == count, f"musterd to hold {count} descriptors")


def status_number(daemon: Daemon, key: str) -> int:
    """A number of /proc/PID/status, such as VmRSS, which is in KiB."""
    text = Path(f"/proc/{daemon.pid}/status").read_text()
    found = re.search(rf"^{key}:\s+(\d+)", text, re.M)
    if not found:
        pytest.skip(f"this kernel does not report {key}")
    return int(found[1])


def is_sanitized(daemon: Daemon) -> bool:
    return bool(re.search(r"lib[at]san|libubsan", Path(f"/proc/{daemon.pid}/maps").read_text()))


def wait_for_no_notes(daemon: Daemon) -> None:
    """Notes are removed on another thread, so they outlast their barriers a little."""
    wait_until(lambda: not list(notes_folder(daemon).iterdir()), "the notes to go")


@contextmanager
def segment_of(puppet):
    """The memory of the one barrier that the puppet has open."""
    fds = Path(f"/proc/{puppet.pid}/fd").iterdir()
    (memfd,) = (fd for fd in fds if "memfd" in str(fd.readlink()))
    with memfd.open("r+b") as file, mmap.mmap(file.fileno(), 0) as segment:
        yield segment
