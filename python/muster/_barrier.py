"""The Barrier class, what it tells about itself, and mark().

Its fastest methods are those of the C base class. Stamps are Unix nanoseconds with a counter in the
low bits.
"""

import math
import numbers
import operator
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, NoReturn, TypeVar, get_args, overload

from . import _bundled, _diagnostics, _gpu, _native, _torch_job
from ._errors import DiedError, InvalidError, LeftError, MusterError
from ._native import Result

Seconds = float | timedelta
Mode = Literal["auto", "host", "peer", "pinned", "parked"]  # In the order of muster_mode.
Kind = Literal["explicit", "block", "grid", "wait_point"]  # In the order of muster_kind.

_T = TypeVar("_T")
_B = TypeVar("_B", bound="Barrier")
_LONGEST_STORE_TIMEOUT_MS = 2**31 - 1  # The longest that torch's store can wait.
_FOREVER_MS = 2**64 - 1
_HIGHEST_NUMBER = 2**31 - 1
_FIRST_SLEEP_S = 0.0002
_LONGEST_SLEEP_S = 0.005


@dataclass(frozen=True)
class Info:
    job: str
    name: str
    rank: int
    ranks: int
    mode: str
    note: str
    """Why auto did not choose peer, or ""."""
    channel: int
    channels: int
    group: int
    """After a split, this group's place among its siblings, of which there are `groups`."""
    groups: int
    timeout: float
    host_ranks: int
    """Those on this host: fewer than `ranks` if the barrier spans hosts."""


@dataclass(frozen=True)
class Status:
    """The generation that ranks wait at, or else the last complete one."""

    generation: int
    arrived_count: int
    total_count: int
    is_complete: bool
    mode: str
    missing: tuple[int, ...]
    text: str = field(repr=False)
    arrivals: tuple[int | None, ...]
    """By rank. None for one that is missing or has dropped."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Metrics:
    """The count is exact. Costs are those of the sample, one sync in 8 (on a GPU, in 64)."""

    count: int
    sampled: int
    mean_ns: int
    p50_ns: int
    p99_ns: int
    max_ns: int


@dataclass(frozen=True)
class Point:
    """A mark that was waited for."""

    rank: int
    stamp: int
    time_ns: int
    is_from_gpu: bool
    is_overrun: bool
    """Marks that may have come before it were overwritten unread."""


def to_milliseconds(timeout: Seconds | None) -> int:
    if timeout is None:
        return _FOREVER_MS
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"timeout must be seconds or a timedelta, not {type(timeout).__name__}")
    if not seconds >= 0:
        raise ValueError(f"timeout is {seconds}; use 0 or more seconds")
    return math.ceil(min(seconds * 1000, _FOREVER_MS))


def timeout_ms(timeout: Seconds | None) -> int:
    """As the library takes it, where 0 is the default."""
    milliseconds = 0 if timeout is None else to_milliseconds(timeout)
    if timeout is not None and not milliseconds:
        raise ValueError("timeout is 0; use more, or None for the default")
    return milliseconds


def _number(name: str, value: int | None, lowest: int) -> int:
    """The library takes the number below the lowest to mean that none was given."""
    if value is None:
        return lowest - 1
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < lowest:
        raise ValueError(f"{name} is {value}; use {lowest} or more")
    if value > _HIGHEST_NUMBER:
        raise ValueError(f"{name} is {value}, which is out of range; use a smaller number")
    return operator.index(value)


def _text(name: str, value: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise ValueError(f"{name} has a null character")
    return value


def _choice(name: str, value: str, choices: tuple[str, ...]) -> int:
    if _text(name, value) not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(choices)}")
    return choices.index(value)


async def _poll(attempt: Callable[[], _T | None], timeout: Seconds | None) -> _T | None:
    """Needs no thread, so a cancelled task leaves nothing running."""
    import asyncio  # It takes longer to import than all of this package.

    deadline = time.monotonic() + to_milliseconds(timeout) / 1000
    sleep_s = _FIRST_SLEEP_S
    while (answer := attempt()) is None and (left := deadline - time.monotonic()) > 0:
        await asyncio.sleep(min(sleep_s, left))
        sleep_s = min(1.25 * sleep_s, _LONGEST_SLEEP_S)
    return answer


class Barrier(_native.Handle):
    """A barrier, as one of its ranks has it open. Opening does not wait for the other ranks.

    rank, ranks and job come from the launcher or torch.distributed unless given. timeout is for
    each wait, and is the daemon's (10 minutes) unless given. With a device, streams and kernels of
    that GPU can wait too. this_host meets only this host's ranks of a job that spans hosts.

    A wait that fails on a stream stops it, and the process loses its GPU context. With recover, the
    work behind it runs instead. With fatal, a wait that fails in a kernel ends the context too.

    One thread at a time may arrive or wait. Any thread may do the rest.
    """

    _only_marks = False

    def __init__(
        self,
        name: str = "default",
        *,
        rank: int | None = None,
        ranks: int | None = None,
        job: str | None = None,
        timeout: Seconds | None = None,
        device: object = None,
        mode: Mode = "auto",
        channels: int = 1,
        this_host: bool = False,
        fatal: bool = False,
        recover: bool = False,
        host_rank: int = 0,
        host_ranks: int | None = None,
        socket: str | os.PathLike[str] | None = None,
    ) -> None:
        is_size_inferred = ranks is None
        launch_id = 0
        if not host_ranks and not (this_host and ranks) and _torch_job.decides_place(job, ranks):
            store_timeout = timedelta(
                milliseconds=min(timeout_ms(timeout), _LONGEST_STORE_TIMEOUT_MS)
            )
            place = (
                _torch_job.for_marks(job)
                if self._only_marks
                else _torch_job.from_torch(job, store_timeout)
            )
            job, launch_id, is_size_inferred = place.job, _torch_job.launch_id(), False
            if this_host:
                rank, ranks = place.host_rank if rank is None else rank, place.host_ranks
                host_rank, host_ranks = rank, ranks
            else:
                rank, ranks = place.rank if rank is None else rank, place.ranks
                host_rank, host_ranks = place.host_rank, place.host_ranks
        path = None if socket is None else _text("socket", os.fsdecode(socket))
        arguments = (
            _text("name", name),
            None if job is None else _text("job", job),
            None if path is None else os.fsencode(path),
            _number("rank", rank, 0),
            _number("ranks", ranks, 1),
            _number("host_rank", host_rank, 0),
            _number("host_ranks", host_ranks, 1),
            _choice("mode", mode, get_args(Mode)),
            timeout_ms(timeout),
            _number("channels", channels, 1),
            bool(this_host),
            bool(fatal),
            bool(recover),
            launch_id,
            -1 if device is None else _gpu.device_index(device),
        )
        if device is not None:
            _gpu.load_library()
        _bundled.connect_or_start(lambda: self._open(*arguments), path)
        if device is not None:
            base: type = type(self)
            self.__class__ = _gpu.with_stream_calls(base)
        _diagnostics.watch(self)
        if (
            is_size_inferred
            and _diagnostics.is_worker()
            and self.ranks == 1
            and not self._only_marks
        ):
            self.close()
            raise InvalidError(
                "the launcher started only this worker's parent, as rank 0 of 1, so each worker "
                "would pass alone; give rank= and ranks=, or set up torch.distributed first"
            )

    def __enter__(self: _B) -> _B:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        _diagnostics.give_reason(self, error)
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Barrier cannot be copied or pickled; open one in each rank's process")

    def __repr__(self) -> str:
        try:
            info = self.info()
        except ValueError:
            return "<muster.Barrier, closed>"
        return f"<muster.Barrier {info.job!r}/{info.name!r}, rank {info.rank} of {info.ranks}>"

    @property
    def closed(self) -> bool:
        return not self._is_open()

    @property
    def rank(self) -> int:
        return self.info().rank

    @property
    def ranks(self) -> int:
        return self.info().ranks

    def info(self) -> Info:
        return Info(*self._info())

    def status(self) -> Status:
        """Who has arrived and who is missing, at this moment."""
        fields = self._snapshot()
        return Status(*fields[:-1], tuple(stamp or None for stamp in fields[-1]))

    def metrics(self, kind: Kind = "explicit") -> Metrics:
        """This rank's syncs of one kind, on all channels."""
        return Metrics(*self._metrics(_choice("kind", kind, get_args(Kind))))

    @overload
    def wait_for(self, token: int | None = None) -> Result: ...
    @overload
    def wait_for(self, token: int | None = None, *, timeout: Seconds | None) -> Result | None: ...
    @overload
    def wait_for(self, *, stream: object) -> None: ...
    def wait_for(
        self, token: int | None = None, *, timeout: Seconds | None = None, stream: object = None
    ) -> Result | None:
        """Completes an arrive(), or a wait() that was interrupted; without a token, the last.

        After timeout it gives None, breaks nothing, and may be called again.
        """
        if stream is None:
            return self._await(token, to_milliseconds(timeout))
        if token is not None or timeout is not None:
            raise ValueError("a stream takes neither token nor timeout; give only stream=")
        self._stream_await(stream=stream)
        return None

    async def wait_async(
        self, label: str | None = None, *, timeout: Seconds | None = None
    ) -> Result:
        """wait() for asyncio. If the task is cancelled, the arrival stands."""
        return await self.wait_for_async(self.arrive(label, timeout=timeout))

    async def wait_for_async(self, token: int | None = None) -> Result:
        """wait_for() for asyncio."""
        result = await _poll(lambda: self._await(token, 0), None)
        assert result is not None
        return result

    def wait_for_mark(
        self,
        label: str | None = None,
        *,
        rank: int | None = None,
        after: int = 0,
        timeout: Seconds | None = None,
    ) -> Point | None:
        """The earliest mark with this label (or any) of this rank (or any) after a stamp.

        Gives None after timeout. Raises if the barrier breaks or that rank is gone.
        """
        try:
            found = self._mark_wait(
                label, _number("rank", rank, 0), after, to_milliseconds(timeout)
            )
        except (DiedError, LeftError) as error:
            if error.generation is None:
                others = (other for other in range(self.ranks) if other != self.rank)
                error.missing = tuple(others) if rank is None else (rank,)
            raise
        return None if found is None else Point(*found)

    async def wait_for_mark_async(
        self,
        label: str | None = None,
        *,
        rank: int | None = None,
        after: int = 0,
        timeout: Seconds | None = None,
    ) -> Point | None:
        """wait_for_mark() for asyncio."""
        return await _poll(
            lambda: self.wait_for_mark(label, rank=rank, after=after, timeout=0), timeout
        )

    def split(
        self: _B, colour: int | None, key: int = 0, *, timeout: Seconds | None = None
    ) -> _B | None:
        """One wait, which gives the ranks of each colour a barrier of their own, ranked by key.

        A rank whose colour is None takes part, and gets None.
        """
        group = self._split(_number("colour", colour, 0), key, timeout)
        if group is not None:
            _diagnostics.watch(group)
        return group

    def reset(self, *, rank: int | None = None, ranks: int | None = None) -> None:
        """Opens the barrier anew, broken or not. Its size and this rank's number may change."""
        self._reset(_number("rank", rank, 0), _number("ranks", ranks, 1))

    def device_handle(self) -> Any:
        """device_bytes() as the NumPy value that a CuPy raw kernel takes as its muster_device."""
        import numpy

        raw = self.device_bytes()
        return numpy.frombuffer(bytearray(raw), dtype=[("words", "u8", (len(raw) // 8,))])


class _Marks(Barrier):
    """The barrier behind mark(), for a job that has none of its own."""

    _only_marks = True


_marks_lock = threading.Lock()
_marks: Barrier | None = None
# Whether torch.distributed was set up, for each time that the open has failed. It is tried once
# before and once after, since a try may be slow, and only torch can change its outcome.
_failed_opens: set[bool] = set()
_has_warned = False


def _after_fork() -> None:
    """The child of a rank that marks is no rank, and its marks do nothing."""
    global _marks_lock, _marks, _has_warned
    _marks_lock = threading.Lock()
    if _marks:
        _marks, _has_warned = None, True
        _failed_opens.update((False, True))


os.register_at_fork(after_in_child=_after_fork)


def _warn_once(error: Exception) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        _diagnostics.warn(f"muster.mark() recorded nothing: {error}")


def _is_loader() -> bool:
    """A data loader's worker has its rank's variables, and would take that rank's seat."""
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())


def _open_marks() -> Barrier | None:
    global _marks
    with _marks_lock:
        has_torch = False
        try:
            has_torch = bool(_torch_job.running_torch())
            if not _marks and has_torch not in _failed_opens and not _is_loader():
                # Marks do not cross hosts, so each host compares its own ranks.
                _marks = _Marks("marks", this_host=True)
        except Exception as error:
            _failed_opens.add(has_torch)
            _warn_once(error)
        return _marks


def job_of_marks() -> str | None:
    return _marks.info().job if _marks else None


def mark(label: str | None = "step") -> int:
    """Records that this rank is here, so that `muster top` can name the straggler. Gives the stamp.

    It waits for no other rank. The first call opens the job's barrier "marks". It never raises:
    where it records nothing, it gives 0.
    """
    # A compiled graph has no place for a mark, and breaking it would slow the job, or fail it.
    if _gpu.is_compiling():
        return 0
    marks = _marks or _open_marks()
    try:
        return marks.mark(label) if marks else 0
    except (MusterError, TypeError, ValueError) as error:
        _warn_once(error)
        return 0
