"""Drives a puppet: a real rank that takes commands. See tests/programs/puppet.h."""

import json
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from . import sanitizers
from .build import PUPPET
from .process import Child
from .waiting import DEADLINE_S


class Reply(dict[str, Any]):
    """A puppet's answer. Fields read as attributes too: code, error, generation and so on."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"no {key} in {self}") from None

    def expect(self, code: str, *phrases: str) -> "Reply":
        """Asserts the code, such as "OK" or "TIMEOUT", and phrases of the one-line error."""
        names = (code, f"MUSTER_{code}", f"MUSTER_E_{code}")
        assert self.code in names, f"expected {code}, got {self}"
        assert "\n" not in self.error, f"the error is not one line: {self.error!r}"
        for phrase in phrases:
            assert phrase in self.error, f"expected {phrase!r} in {self.error!r}"
        return self


class Pending:
    """A command that was sent."""

    def __init__(self, puppet: "Puppet", number: int, line: str):
        self._puppet = puppet
        self._number = number
        self._line = line

    def poll(self, timeout: float = 0) -> Reply | None:
        return self._puppet.reply_to(self._number, timeout)

    def result(self, timeout: float = DEADLINE_S) -> Reply:
        reply = self.poll(timeout)
        assert reply, f"puppet {self._puppet.pid} did not answer '{self._line}' in {timeout:g} s"
        return reply

    def expect(self, code: str, *phrases: str) -> Reply:
        return self.result().expect(code, *phrases)


def _encode(value: object) -> str:
    if isinstance(value, bytes):
        return quote(value)
    return quote(str(int(value) if isinstance(value, bool) else value), errors="surrogateescape")


def _decode(value: object) -> object:
    return unquote(value, errors="surrogateescape") if isinstance(value, str) else value


class Puppet(Child):
    """env is added to the test's own, and `prefix` is a command that starts the program."""

    def __init__(
        self,
        program: Path = PUPPET,
        env: Mapping[str, object] | None = None,
        prefix: Sequence[str] = (),
        **popen: Any,
    ):
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (close() closes it)
        self.process = subprocess.Popen(
            [*prefix, str(program)],
            env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            bufsize=0,
            **popen,
        )
        assert self.process.stdin and self.process.stdout
        self._commands, self._answers = self.process.stdin, self.process.stdout
        self._poller = select.poll()
        self._poller.register(self._answers, select.POLLIN)
        self._sent = 0
        self._unread = b""
        self._replies: dict[int, Reply] = {}

    def send(self, command: str, /, **arguments: object) -> Pending:
        """Does not wait for the answer. Arguments that are None are left out."""
        self._sent += 1
        words = [f"{key}={_encode(value)}" for key, value in arguments.items() if value is not None]
        line = " ".join([command, *words])
        self._commands.write(f"{line} id={self._sent}\n".encode())
        return Pending(self, self._sent, line)

    def call(self, command: str, /, **arguments: object) -> Reply:
        return self.send(command, **arguments).result()

    def ok(self, command: str, /, **arguments: object) -> Reply:
        return self.call(command, **arguments).expect("OK")

    @contextmanager
    def forked(self) -> Iterator["Puppet"]:
        """Within the block, commands go to a forked child."""
        self.ok("fork")
        number = self._sent
        del self._replies[number]  # The parent gives a second answer when the child has ended.
        yield self
        self._commands.write(b"exit quick=1\n")
        assert Pending(self, number, "fork").result().status == 0

    def reply_to(self, number: int, timeout: float) -> Reply | None:
        deadline = time.monotonic() + timeout
        while number not in self._replies:
            if not self._poller.poll(1000 * max(0, deadline - time.monotonic())):
                return None
            data = os.read(self._answers.fileno(), 1 << 16)
            assert data, f"puppet {self.pid} ended with {self.wait_exit()}:\n{self.stderr()}"
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                reply = Reply({key: _decode(value) for key, value in json.loads(line).items()})
                self._replies[reply.pop("id")] = reply
        return self._replies[number]

    def stderr(self) -> str:
        return os.pread(self._stderr.fileno(), 1 << 20, 0).decode(errors="replace")

    def close(self) -> None:
        """An idle puppet exits by itself, so that a leak check runs. A busy one is killed."""
        if self._stderr.closed:
            return
        # A later SIGCONT, as one that a wrapper passes on, would undo the leak check's own stop.
        if "T" in self._thread_states():
            self.resume()
        self._commands.close()
        try:
            if len(self._replies) == self._sent:
                self.wait_exit()
        finally:
            self.kill()
            output = self.stderr()
            self._answers.close()
            self._stderr.close()
        sanitizers.assert_clean(output)


def results(pending: Iterable[Pending]) -> list[Reply]:
    """Sends all, if they come from a generator, and only then reads the answers."""
    return [each.result() for each in list(pending)]


def wait_all(ranks: Iterable[Puppet], **arguments: object) -> list[Reply]:
    """Takes the ranks through one generation, and asserts that they agree about it."""
    replies = [r.expect("OK") for r in results(rank.send("wait", **arguments) for rank in ranks)]
    assert len({(reply.generation, reply.release) for reply in replies}) == 1, replies
    return replies


def one_verdict(
    ranks: Iterable[Puppet], waits: Iterable[Pending], code: str, *phrases: str
) -> Reply:
    """Asserts that the waits all fail alike, and gives the verdict that the ranks then hold."""
    errors = {reply.expect(code, *phrases).error for reply in results(waits)}
    verdicts = [rank.call("verdict").expect(code) for rank in ranks]
    assert errors == {verdicts[0].error}, f"the errors differ: {errors}, {verdicts[0]}"
    assert all(verdict == verdicts[0] for verdict in verdicts), verdicts
    return verdicts[0]
