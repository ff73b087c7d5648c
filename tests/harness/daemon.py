"""A real musterd on a socket of its own."""

import json
import os
import re
import signal
import socket
import struct
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import sanitizers
from .build import MUSTER, MUSTERD
from .cli import is_gone
from .process import Child
from .waiting import DEADLINE_S, wait_until


def listener_pid(path: Path) -> int | None:
    """The process that listens on a Unix socket, if any does."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)):
            return None
        credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])


def end_daemons_under(folder: Path) -> None:
    """Those that jobs started on demand, which would stay for minutes."""
    for path in [*folder.rglob("muster.sock"), *folder.rglob("*-????????????????.sock")]:
        if (pid := listener_pid(path)) and pid != os.getpid():
            os.kill(pid, signal.SIGTERM)
            wait_until(lambda pid=pid: is_gone(pid), "the daemon on demand to end")


class Daemon(Child):
    """Keeps its socket, state and log in `folder`. config is YAML text, or a dict."""

    def __init__(
        self,
        folder: Path,
        config: str | dict[str, Any] | None = None,
        prefix: Sequence[str] = (),
        **popen: Any,
    ):
        self.folder = folder
        self.socket = folder / "muster.sock"
        self.state_dir = folder / "state"
        self.log_path = folder / "musterd.log"
        self.command = [*prefix, str(MUSTERD), "--socket", str(self.socket)]
        self.command += ["--state-dir", str(self.state_dir)]
        if config is not None:
            self.command += ["--config", str(self._write_config(config))]
        self._popen = popen
        self.start()

    @property
    def env(self) -> dict[str, str]:
        """The environment for a client of this daemon."""
        return {**os.environ, "MUSTER_SOCKET": str(self.socket)}

    def start(self) -> None:
        """Returns once the socket takes connections."""
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._popen
            )
        wait_until(self._is_listening, "musterd to listen")

    def kill(self, number: int = signal.SIGKILL) -> int:
        # Under ThreadSanitizer, a signal that comes just as the daemon starts can get lost.
        if number == signal.SIGTERM and sanitizers.is_on("tsan"):
            self.signal(number)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(2)
        return super().kill(number)

    def restart(self, number: int = signal.SIGKILL) -> None:
        self.kill(number)
        self.start()

    def reload(self, config: str | dict[str, Any]) -> bool:
        """For a daemon that was started with a config. Returns whether it took the new one."""
        self._write_config(config)
        start = len(self.log())
        self.signal(signal.SIGHUP)
        ending = wait_until(lambda: re.search("reloaded|reload failed", self.log()[start:]))
        return ending[0] == "reloaded"

    def log(self) -> str:
        """All that it has printed, over every restart."""
        return self.log_path.read_text(errors="replace")

    def cli(self, *arguments: str, **run: Any) -> "subprocess.CompletedProcess[str]":
        """Runs `muster` against this daemon, and captures its output."""
        run = {"env": self.env, "timeout": DEADLINE_S, **run}
        done = subprocess.run(
            [str(MUSTER), *arguments], capture_output=True, text=True, check=False, **run
        )
        sanitizers.assert_clean(done.stderr)
        return done

    def status(self) -> dict[str, Any]:
        """`muster status --json` of this host, parsed."""
        done = self.cli("status", "--json", "--this-host")
        assert done.returncode in (0, 1), done.stderr
        status: dict[str, Any] = json.loads(done.stdout)
        return status

    def barriers(self, **fields: Any) -> list[dict[str, Any]]:
        """The barriers in status that have these field values."""
        return [b for b in self.status()["barriers"] if fields.items() <= b.items()]

    def wait_for_barrier(self, **fields: Any) -> dict[str, Any]:
        """Waits until status shows a barrier with these field values, and returns it."""
        try:
            return wait_until(lambda: self.barriers(**fields), f"a barrier with {fields}")[0]
        except AssertionError as error:
            raise AssertionError(f"{error}; status is {self.status()}") from None

    def close(self) -> None:
        """Ends it gently, so that a leak check runs."""
        self.resume()
        try:
            self.kill(signal.SIGTERM)
        finally:
            self.kill()
        sanitizers.assert_clean(self.log())

    def _write_config(self, config: str | dict[str, Any]) -> Path:
        path = self.folder / "muster.yaml"
        path.write_text(config if isinstance(config, str) else json.dumps(config))
        return path

    def _is_listening(self) -> bool:
        assert self.is_alive(), f"musterd exited with {self.process.returncode}:\n{self.log()}"
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0
