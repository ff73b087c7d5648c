"""A rank's place in a torch.distributed job, as agreed in the job's store. Imports no torch."""

import os
import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from . import _diagnostics, _native
from ._errors import TimedOutError, UnsupportedError

_STORE_TIMEOUT = timedelta(minutes=10)
_RANKS_MAX = 256

_inherited_store: Any = None


@dataclass(frozen=True)
class Place:
    job: str
    rank: int
    ranks: int
    host_rank: int
    host_ranks: int


def running_torch() -> Any:
    """torch.distributed if this process has set it up, else None."""
    dist = sys.modules.get("torch.distributed")
    is_set_up = dist and dist.is_available() and dist.is_initialized()
    return dist if is_set_up and world_store() is not _inherited_store else None


def world_store() -> Any:
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


def _forget_torch() -> None:
    """A forked child shares its parent's connection to the store, and must not use it."""
    global _inherited_store
    with suppress(Exception):  # world_store() raises if torch is not set up.
        _inherited_store = world_store()


os.register_at_fork(after_in_child=_forget_torch)


def launcher_covers(size: int) -> bool:
    """Whether the launcher knows this rank's place. A worker has only its parent's variables."""
    return _native.launcher_covers(size) and not _diagnostics.is_worker()


def agree(store: Any, key: str, proposal: str) -> str:
    """The first rank's proposal. Waits for no other rank."""
    return str(store.compare_set(f"muster/{key}", "", proposal).decode())


def random_name(stem: str) -> str:
    return f"{stem}-{secrets.token_hex(6)}"


def job_name() -> str:
    """What this rank would call the job: the user's name, the launcher's, or one of its own."""
    if given := os.environ.get("MUSTER_JOB"):
        return given
    dist = running_torch()
    if dist and not launcher_covers(dist.get_world_size()):
        return agree(world_store(), "job", random_name("torch"))
    return _native.launcher_job() or random_name("torch")


def this_host() -> str:
    """An id of this host and its daemon: ranks of different daemons cannot share memory either."""
    host = Path("/proc/sys/kernel/random/boot_id").read_text()
    with suppress(KeyError, OSError):
        folder = Path(os.environ["MUSTER_SOCKET"]).resolve()
        about = folder.parent.stat()
        host += f"{about.st_dev}:{about.st_ino}:{folder.name}"
    return host


def publish_host(store: Any, rank: int) -> None:
    store.set(f"muster/host/{rank}", this_host())


def place_among(
    store: Any, job: str, members: Sequence[int], rank: int, store_timeout: timedelta | None = None
) -> Place:
    """Waits until all members, which are ranks of the whole job, have published their hosts."""
    publish_host(store, members[rank])
    keys = [f"muster/host/{member}" for member in members]
    try:
        store.wait(keys, store_timeout or _STORE_TIMEOUT)
    except RuntimeError:
        if not (missing := tuple(r for r, key in enumerate(keys) if not store.check([key]))):
            raise
        error = TimedOutError(f"ranks {list(missing)} of {len(members)} never came to the barrier")
        error.missing = missing
        raise error from None
    hosts = [store.get(key) for key in keys]
    own = hosts[rank]
    return Place(job, rank, len(members), hosts[:rank].count(own), hosts.count(own))


def _is_store_here() -> bool:
    store = world_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    host = getattr(store, "host", "localhost")
    return host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")


def is_on_one_host() -> bool:
    """Whether the job is on one host, as far as that shows without waiting for any rank."""
    size = running_torch().get_world_size()
    _, ranks, host_ranks = _native.launcher_place()
    if launcher_covers(size):
        return host_ranks >= ranks > 0
    if ranks == size and 0 < host_ranks < ranks:
        return False
    return _is_store_here() and os.environ.get("NODE_RANK", "") in ("", "0")


def place_in_world(
    job: str, members: Sequence[int], rank: int, store_timeout: timedelta | None = None
) -> Place:
    """As place_among(), but on one host it waits for nobody."""
    store = world_store()
    guess = f"one host: {this_host()}" if is_on_one_host() else "several hosts"
    first_guess = agree(store, "hosts", guess)
    if first_guess == "several hosts":
        return place_among(store, job, members, rank, store_timeout)
    if first_guess != f"one host: {this_host()}":
        raise UnsupportedError(
            "this job spans hosts, but on one of them nothing showed that; give all hosts a "
            "MASTER_ADDR that is not loopback, or start the job with torchrun, srun or mpirun"
        )
    return Place(job, rank, len(members), rank, len(members))


def decides_place(job: str | None, ranks: int | None) -> bool:
    """Whether a barrier with these arguments is of torch's world, which no launcher describes."""
    dist = running_torch()
    if not dist:
        return False
    size = dist.get_world_size()
    return ranks in (None, size) and not (job and ranks) and not launcher_covers(size)


def launch_id() -> int:
    """A random id, which keeps two worlds apart that have been given one job name."""
    return int(agree(world_store(), "launch", str(secrets.randbits(63) + 1)))


def from_torch(job: str | None, store_timeout: timedelta | None) -> Place:
    dist = running_torch()
    members = range(dist.get_world_size())
    return place_in_world(job or job_name(), members, dist.get_rank(), store_timeout)


def for_marks(job: str | None) -> Place:
    """Waits for nobody. Ranks of other hosts have seats too, which stay empty."""
    dist = running_torch()
    rank, ranks = dist.get_rank() % _RANKS_MAX, min(dist.get_world_size(), _RANKS_MAX)
    return Place(job or job_name(), rank, ranks, rank, ranks)
