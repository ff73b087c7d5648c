"""Muster for torch.distributed. Importing this registers the backend "muster".

group = dist.new_group(backend="muster")
dist.barrier(group=group)
"""

import hashlib
import inspect
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from . import _torch_job
from ._barrier import Barrier, Seconds, to_milliseconds
from ._errors import AbortedError, BrokenError, DiedError, LeftError

__all__ = ["BACKEND", "ProcessGroup", "monitored_barrier"]

BACKEND = "muster"

_c10d = dist.distributed_c10d
_SLICE_S = 0.05
_SLEEP_S = 0.0001
_MARGIN_S = 5.0  # Added to a caller's timeout, so that the barrier's own timeout ends later.


def _seconds(timeout: Seconds | None) -> float | None:
    return None if timeout is None else to_milliseconds(timeout) / 1000


def _repeat(attempt: Callable[[float], bool], limit: float | None) -> bool:
    """Calls attempt(seconds) until that is true or the limit has passed. A pause does not count."""
    spent = 0.0
    while True:
        began = time.monotonic()
        if attempt(_SLICE_S if limit is None else min(_SLICE_S, limit - spent)):
            return True
        spent += min(time.monotonic() - began, 4 * _SLICE_S)
        if limit is not None and spent >= limit:
            return False


def _queued_work() -> list[Any]:
    """An event behind the current stream's work, on each card that this rank uses."""
    if not torch.cuda.is_initialized():
        return []
    cards = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    streams = map(torch.cuda.current_stream, cards)
    return [stream.record_event() for stream in streams if not stream.query()]


class _Arrival(dist.Work):  # type: ignore[misc]
    """What dist.barrier(async_op=True) gives. The rank arrives once `work` is done."""

    def __init__(self, barrier: Barrier, timeout: float | None, work: list[Any]) -> None:
        super().__init__()
        self._barrier = barrier
        self._timeout = timeout
        self._work = work
        self._began = time.monotonic()
        self._token = None if work else barrier.arrive(timeout=timeout)
        self._has_passed = False
        self._lock = threading.Lock()
        self._future: Any = None

    def _arrives(self) -> bool:
        if self._token is None and all(event.query() for event in self._work):
            self._token = self._barrier.arrive(timeout=self._timeout)
        elif self._token is None:
            if time.monotonic() - self._began > (self._timeout or self._barrier.info().timeout):
                self._barrier.abort("its stream did not get to the barrier within the timeout")
            self._barrier.check()
            time.sleep(_SLEEP_S)
        return self._token is not None

    def _passes(self, seconds: float) -> bool:
        if not self._has_passed and self._lock.acquire(timeout=seconds):
            try:
                if not self._has_passed and self._arrives():
                    self._barrier._set_wait_timeout(self._timeout)
                    result = self._barrier.wait_for(self._token, timeout=seconds)
                    self._has_passed = result is not None
            finally:
                self._lock.release()
        return self._has_passed

    def _complete(self) -> None:
        try:
            _repeat(self._passes, None)
        except Exception as error:  # Whoever waits for the future gets the exception.
            self._future.set_exception(error)
        else:
            self._future.set_result([])

    def get_future(self) -> Any:
        if self._future is None:
            self._future = torch.futures.Future()
            threading.Thread(target=self._complete, name="muster", daemon=True).start()
        return self._future

    def is_completed(self) -> bool:
        return self._passes(0)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As in torch, a timeout of zero is none."""
        if limit := _seconds(timeout):
            self._timeout = time.monotonic() - self._began + limit + _MARGIN_S
        if not _repeat(self._passes, limit or None):
            self._barrier.abort(f"timed out after {limit:g} s")
            _repeat(self._passes, None)
            self._barrier.check()
        return True


def _group_store(store: Any, members: Sequence[int]) -> Any:
    """torch names groups by a count, so ranks that make different ones may get the same store."""
    return dist.PrefixStore(hashlib.sha256(repr(list(members)).encode()).hexdigest()[:16], store)


def _join_split(options: Any) -> None:
    """With a device_id, older versions of torch have the ranks outside a new group split the
    world's NCCL communicator, whatever the group's backend. That ends only once all ranks have."""
    if not dist.is_initialized() or options.group_size == dist.get_world_size():
        return
    world = dist.group.WORLD
    is_older = len(inspect.signature(_c10d._get_split_source).parameters) == 1
    # torch names a group by a count if all ranks make it, and by a hash if only its members do.
    is_made_by_all = options.group_id.isdigit() and len(options.group_id) < 10
    is_split = is_older and is_made_by_all and world.bound_device_id
    if is_split and (source := _c10d._get_split_source(world)):
        source.perform_nocolor_split(world.bound_device_id)


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """A group whose only collective is the barrier: on the host, after the current stream."""

    def __init__(self, options: Any, _backend_options: Any = None) -> None:
        super().__init__(options.group_rank, options.group_size)
        _join_split(options)
        members = options.global_ranks_in_group or range(options.group_size)
        store = _group_store(options.store, members)
        job = _torch_job.agree(store, "job", _torch_job.job_name())
        name = _torch_job.agree(store, "name", _torch_job.random_name("torch"))
        place = _torch_job.place_among(store, job, members, options.group_rank, options.timeout)
        self.muster_barrier = Barrier(name, timeout=options.timeout or None, **asdict(place))
        self._arrival: _Arrival | None = None
        self._group_name = self._group_desc = ""

    def _finish_arrival(self) -> Barrier:
        """A rank has one arrival at a time, so a new one waits for the last."""
        if self._arrival is not None:
            self._arrival.wait()
            self._arrival = None
        return self.muster_barrier

    def barrier(self, opts: Any = None) -> Any:
        barrier = self._finish_arrival()
        given = getattr(opts, "timeout", None)
        # torch gives a negative timeout if none was set.
        timeout = given.total_seconds() if given and given.days >= 0 else None
        work = _queued_work()
        if getattr(opts, "asyncOp", True):
            self._arrival = _Arrival(barrier, timeout, work)
            # The future's thread arrives once the work is done. The caller might not wait or poll
            # until long after the other ranks need that arrival.
            if work:
                self._arrival.get_future()
            return self._arrival
        if work:
            _Arrival(barrier, timeout, work).wait()
        elif timeout:
            barrier.wait(timeout=timeout)
        else:
            barrier.wait()
        return None

    def set_timeout(self, timeout: timedelta) -> None:
        self.muster_barrier.set_timeout(timeout or None)

    def getBackendName(self) -> str:
        return BACKEND

    def abort(self) -> None:
        if not self.muster_barrier.closed:
            self.muster_barrier.abort("the process group was aborted")

    def shutdown(self) -> None:
        self.muster_barrier.close()

    # torch implements the methods below in a group's C++ backends, and this group has none.

    def _get_backend(self, _device: Any) -> Any:
        return SimpleNamespace(supports_splitting=False)

    def _set_group_name(self, name: str) -> None:
        self._group_name = name

    def _set_group_desc(self, desc: str) -> None:
        self._group_desc = desc

    @property
    def group_name(self) -> Any:
        return self._group_name

    @property
    def group_desc(self) -> str:
        return self._group_desc


_monitors: "weakref.WeakKeyDictionary[Any, Barrier]" = weakref.WeakKeyDictionary()


def _monitor_of(group: Any, limit: float | None) -> Barrier:
    """The barrier that monitored_barrier uses for a group of another backend."""
    if group not in _monitors:
        is_world = group is dist.group.WORLD  # torch cannot list its ranks during the init.
        members = range(group.size()) if is_world else dist.get_process_group_ranks(group)
        store = _group_store(_c10d._get_process_group_store(group), members)
        name = _torch_job.agree(store, "monitor", _torch_job.random_name("monitor"))
        place: dict[str, Any] = {}
        if not _launcher_knows_places(members):
            job = _torch_job.agree(store, "monitor-job", _torch_job.job_name())
            store_timeout = None if limit is None else timedelta(seconds=max(limit, _SLICE_S))
            place = asdict(_torch_job.place_in_world(job, members, group.rank(), store_timeout))
        _monitors[group] = Barrier(name, timeout=dist.default_pg_timeout, **place)
    return _monitors[group]


def _launcher_knows_places(members: Sequence[int]) -> bool:
    """Whether these are a whole job across hosts, in which the launcher knows each place."""
    size = dist.get_world_size()
    return (
        len(members) == size
        and _torch_job.launcher_covers(size)
        and not _torch_job.launcher_covers(size + 1)
        and not _torch_job.is_on_one_host()
    )


def _join_world() -> None:
    """Opens the barrier at once, so that this rank's death shows before any monitored_barrier."""
    if dist.get_backend() == "fake":  # torch's fake backend has no other ranks, and no store.
        return
    # A failure here must not fail init_process_group. The first monitored_barrier reports it.
    with suppress(Exception):
        _torch_job.publish_host(_torch_job.world_store(), dist.get_rank())
        if _torch_job.is_on_one_host() or _launcher_knows_places(range(dist.get_world_size())):
            _monitor_of(dist.group.WORLD, None)


def _raise_if_gone(group: Any, barrier: Barrier) -> None:
    """Raises if a missing rank has died or left.

    One that went before it had opened a smaller group's barrier shows only in the world's. A wait
    for its mark there fails at once, and breaks nothing.
    """
    world = _monitors.get(dist.group.WORLD)
    if world is None or world is barrier:
        return
    members = dist.get_process_group_ranks(group)
    missing = barrier.status().missing
    for rank in missing[:32]:  # Only a few lookups on other hosts can be under way at once.
        try:
            world.wait_for_mark("never made", rank=members[rank], timeout=0)
        except (DiedError, LeftError) as error:
            if error.generation is None or members[rank] in error.missing:
                barrier.abort(str(error))
                error.missing = missing
                raise
        except BrokenError:
            return


def monitored_barrier(
    group: Any = None, timeout: Seconds | None = None, wait_all_ranks: bool = False
) -> None:
    """Replaces dist.monitored_barrier, for a group of any backend.

    Every waiting rank raises a muster.BrokenError whose .missing has all ranks of the group that
    did not come, so wait_all_ranks changes nothing. A death is reported at once. Without a timeout,
    a Muster group has its own, and any other 30 minutes.
    """
    group = dist.group.WORLD if group is None else group
    if group is None:
        raise ValueError("there is no process group yet; call init_process_group first")
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        return
    limit = _seconds(timeout)
    barrier = (
        group._finish_arrival() if isinstance(group, ProcessGroup) else _monitor_of(group, limit)
    )
    token = barrier.arrive(timeout=None if limit is None else limit + _MARGIN_S)

    def passes(seconds: float) -> bool:
        try:
            if barrier.wait_for(token, timeout=seconds):
                return True
        except AbortedError:  # A rank that saw a death first may have aborted. Report that death.
            _raise_if_gone(group, barrier)
            raise
        _raise_if_gone(group, barrier)
        return False

    if not _repeat(passes, limit):
        barrier.abort(f"timed out after {limit:g} s")
        barrier.wait_for()
        barrier.check()


def _follow_init() -> None:
    """torch has no hook for init_process_group, whose last steps include this call."""
    update = _c10d._update_default_pg

    def update_and_join(group: Any) -> None:
        update(group)
        if group is None:
            _monitors.clear()
        else:
            _join_world()

    _c10d._update_default_pg = update_and_join
    if dist.is_initialized():
        _join_world()


dist.Backend.register_backend(BACKEND, ProcessGroup, extended_api=True, devices=["cpu", "cuda"])
_follow_init()
