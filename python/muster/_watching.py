"""Watching a job's own collectives from inside it, and asking who slows it down."""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import dataclass, fields
from typing import Any

from . import _barrier, _diagnostics, _native, _torch_job
from ._bundled import PACKAGE, PROGRAMS

_ADAPTER = "_muster_torch"
_NCCL_VARIABLES = (b"NCCL_PROFILER_PLUGIN", b"MUSTER_WATCHES_NCCL")
_TIMEOUT_S = 30


@dataclass(frozen=True)
class Straggler:
    """One rank, or all ranks of a host."""

    ranks: tuple[int, ...]
    host: str | None
    """None in a job on one host."""
    is_whole_host: bool
    late_ns: int
    """How late it typically is, when it is late."""
    step_ns: int
    cost_ns: int
    share: float
    """The cost as a share of the elapsed time, from 0 to 1."""


@dataclass(frozen=True)
class Stragglers:
    is_judged: bool
    """False if there is too little to go by, or nobody to ask."""
    found: tuple[Straggler, ...]
    """The costliest comes first."""
    text: str

    def __str__(self) -> str:
        return self.text


def _muster(*arguments: str, stderr: int | None = None, env: dict[str, str] | None = None) -> bytes:
    done = subprocess.run(
        [PROGRAMS / "muster", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=env,
        timeout=_TIMEOUT_S,
        check=False,
    )
    if done.returncode:
        said = (done.stderr or b"").decode(errors="replace").strip().removeprefix("muster: ")
        raise OSError(said or f"muster {arguments[0]} ended with status {done.returncode}")
    return done.stdout


def _enable_nccl_plugin() -> None:
    """`muster exec` knows whether the user has a plugin of their own, so its choice is copied."""
    # With a socket named, that command starts no daemon of its own for a job that spans hosts.
    env = os.environ | {"MUSTER_SOCKET": _native.on_demand_socket()}
    for entry in _muster("exec", "--", "env", "-0", env=env).split(b"\0"):
        name, _, value = entry.partition(b"=")
        if name in _NCCL_VARIABLES:
            os.environb[name] = value


def watch() -> bool:
    """Watches this process's PyTorch collectives, and its workers', as `muster exec` would.

    All ranks must call it at the same point, before or after init_process_group. It never raises.
    If it cannot start, it logs why and gives False.
    """
    try:
        # The monitor keeps stderr, where it tells of a late collective.
        monitor = _muster("exec", "--attach", str(os.getpid())).decode().strip()
        if monitor != os.environ.get("MUSTER_EXEC"):
            os.environ["MUSTER_EXEC"] = monitor
            if not _torch_job.running_torch():  # NCCL looks for a plugin only once.
                _enable_nccl_plugin()
        # A later import of torch finds the adapter there, also in a spawned worker.
        if not importlib.util.find_spec(_ADAPTER):
            sys.path.append(str(PACKAGE / "adapters/python"))
        if "torch" in sys.modules:
            importlib.import_module(_ADAPTER).load()
    except Exception as error:
        _diagnostics.warn(f"muster.watch() watches nothing: {error}")
        return False
    return True


def _straggler_of(told: dict[str, Any]) -> Straggler:
    told = told | {"ranks": tuple(told["ranks"])}
    return Straggler(*(told[field.name] for field in fields(Straggler)))


def stragglers(job: str | None = None) -> Stragglers:
    """The verdict of `muster history` on this job, or on the one that is named.

    It runs that command, so call it now and then, on one rank. A failure is told in .text.
    """
    job = job or _native.watched_job() or _barrier.job_of_marks() or os.environ.get("MUSTER_JOB")
    job = job or _native.launcher_job()
    if not job:
        return Stragglers(False, (), "This process is in no job; name one, or call muster.watch().")
    try:
        told = _muster("history", "--json", "--last=0", "--", job, stderr=subprocess.PIPE)
        verdicts = [each for each in json.loads(told)["jobs"] if each["job"] == job]
    except (OSError, subprocess.TimeoutExpired) as error:
        return Stragglers(False, (), str(error))
    if not verdicts:
        return Stragglers(False, (), f"Nothing has been recorded of the job {job!r}.")
    # An administrator also sees other users' jobs of that name.
    verdict = max(reversed(verdicts), key=lambda each: each["uid"] == os.geteuid())
    found = tuple(map(_straggler_of, verdict["stragglers"]))
    return Stragglers(verdict["is_judged"], found, verdict["text"])
