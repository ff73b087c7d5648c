"""Follows torch's process groups as they are made and destroyed.

torch has no hook for either. So this wraps the functions of distributed_c10d through which all
groups pass. They are looked up at each call, so what the program has imported does not matter.
"""

import atexit
import functools
import hashlib
import inspect
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_int32
from typing import Any

import torch
import torch.distributed.distributed_c10d as c10d

from . import exits, sites
from .calls import Log
from .library import LABEL_BYTES, library, to_bytes

_HOOK_ID = int.from_bytes(b"muster", "big")
_FIRST_NCCL_WITH_PLUGIN = (2, 27)
# The first two are for tests in one process, and Muster sees the third as a barrier.
_UNWATCHED_BACKENDS = {"fake", "threaded", "muster"}

_hooked: dict[str, tuple[Any, Log]] = {}  # By torch's name for the group.
_made: Counter[tuple[int, ...]] = Counter()  # How many groups these members have had.


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(Exception):
            library().notice(f"a group of PyTorch {torch.__version__} is not watched: {error!r}")


def _job_of(store: Any) -> str:
    """For ranks that no launcher names: what they share is where they meet."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    place = [getattr(store, name) for name in ("host", "port", "path") if hasattr(store, name)]
    if place and (str(place[0]).startswith("127.") or place[0] in ("localhost", "::1")):
        place[0] = os.uname().nodename
    return f"torch-{hashlib.sha256(repr(place).encode()).hexdigest()[:8]}" if place else ""


def _watch_rank(rank: int, size: int, store: Any) -> bool:
    # A rank of a larger job may make a world of its own for a while. That is not its place.
    if size == 1 and os.environ.get("WORLD_SIZE", "1") != "1":
        return False
    library().name_job(_job_of(store).encode())
    code = library().watch(rank, size)
    if library().code_name(code) == b"MUSTER_E_MISMATCH":
        library().notice(
            "PyTorch's groups are not watched where its world differs, in rank or size, from the "
            "first that the process had"
        )
    if not code:
        exits.follow(os.getpid())
    return not code


def _has_own_adapter(backend: str) -> bool:
    if backend == "mpi":
        return "libmuster-mpi" in os.environ.get("LD_PRELOAD", "")
    return (
        backend.startswith("nccl")
        and os.environ.get("MUSTER_WATCHES_NCCL") == "1"
        and "libmuster-nccl" in os.environ.get("NCCL_PROFILER_PLUGIN", "")
        and torch.cuda.nccl.version()[:2] >= _FIRST_NCCL_WITH_PLUGIN
    )


def _name_of(group: Any) -> str:
    description, name = str(group.group_desc), str(group.group_name)
    if description == "default_pg":
        return "world"
    if description in ("", "undefined") or ":split:" in description:
        return f"pg {name[:8]}"
    return description.removeprefix("mesh_")


def _new_id(members: Sequence[int]) -> int:
    """All members make their common groups in one order, so each can work out the same id."""
    key = tuple(sorted(members))
    _made[key] += 1
    return int.from_bytes(hashlib.sha256(repr((key, _made[key])).encode()).digest()[:8], "big")


def _adopt(group: Any, members: Sequence[int]) -> None:
    name, world = c10d._world.pg_names[group], c10d._world.default_pg or group
    backends = dict(pair.split(":") for pair in c10d._world.pg_backend_config[group].split(","))
    if name in _hooked or _UNWATCHED_BACKENDS & {*backends.values()}:
        return
    if not _watch_rank(world.rank(), world.size(), c10d._world.pg_map[world][1]):
        return
    elsewhere = {device for device, backend in backends.items() if _has_own_adapter(backend)}
    own = " and ".join(sorted({backends[device] for device in backends.keys() - elsewhere}))
    if not own or (len(members) == 1 and group is not world):
        return
    if not hasattr(group, "register_pre_hook"):
        library().notice(
            f"PyTorch {torch.__version__} has no hooks for collectives, so its {own} groups are "
            "not watched; use PyTorch 2.16 or later"
        )
    elif type(group) is not c10d.ProcessGroup:
        library().notice(f"{type(group).__name__} bypasses PyTorch's hooks, so it is not watched")
    elif handle := library().group_open(
        _new_id(members),
        to_bytes(_name_of(group), LABEL_BYTES),
        len(members),
        (c_int32 * len(members))(*members),
    ):
        log = Log(handle, members, elsewhere)
        _hooked[name] = group, log
        group.register_pre_hook(_HOOK_ID, log.on_call)


def _may_be_in_hook() -> bool:
    """Whether another thread may be within a call of a group."""
    folders = tuple(map(os.path.dirname, (c10d.__file__, torch.autograd.__file__, __file__)))
    return any(
        thread != threading.get_ident() and frame.f_code.co_filename.startswith(folders)
        for thread, frame in sites.thread_frames().items()
    )


def _unhook(group: Any) -> None:
    """C++ may free a group after Python has gone, and must not find a Python hook there. But torch
    does not lock its hooks, so one that may be running has to stay."""
    if not _may_be_in_hook():
        group.unregister_pre_hook(_HOOK_ID)


def _release(*names: str) -> None:
    for name in _hooked.keys() & names:
        group, log = _hooked.pop(name)
        log.close()
        _unhook(group)


def _on_exit() -> None:
    with suppress(Exception):
        for group, _ in _hooked.values():
            _unhook(group)


Arguments = dict[str, Any]


def _before_new(given: Arguments) -> None:
    """The rank is named before a backend connects, which may hang, or start another adapter."""
    is_world = not given["global_ranks_in_group"] and not c10d.is_initialized()
    if is_world and given["group_size"] > 0 and given["backend"] not in _UNWATCHED_BACKENDS:
        _watch_rank(given["group_rank"], given["group_size"], given["store"])


def _after_new(given: Arguments, result: Any) -> None:
    group = result[0]
    if isinstance(group, c10d.ProcessGroup):  # A rank outside the group gets a number.
        _adopt(group, list(given["global_ranks_in_group"] or range(group.size())))


def _after_register(given: Arguments, _: Any) -> None:
    """Only the groups that do not pass _after_new() come with ranks, such as those of a split."""
    if ranks := given.get("rank_mapping"):
        _adopt(given["pg"], sorted(ranks, key=ranks.get))


def _never_compile(function: Callable[..., Any]) -> None:
    """torch.compile would take over any frame that starts under it. Importing it takes seconds, so
    this goes to its C half."""
    with suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, skip)


def _wrap(
    name: str,
    after: Callable[[Arguments, Any], None],
    before: Callable[[Arguments], None] = lambda _: None,
) -> None:
    original = getattr(c10d, name, None)
    if not original:
        return
    # A function in C has no signature. Those that are wrapped here take at most a group's name.
    is_python = inspect.isfunction(original)
    names = list(inspect.signature(original).parameters) if is_python else ["group_name"]

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | keywords
        with _harmless():
            before(given)
        result = original(*arguments, **keywords)
        with _harmless():
            after(given, result)
        return result

    _never_compile(wrapper)
    setattr(c10d, name, wrapper)


@functools.cache
def follow() -> None:
    """Also adopts the groups that exist."""
    _never_compile(Log.on_call)
    _wrap("_new_process_group_helper", _after_new, _before_new)
    _wrap("_register_pg_in_world", _after_register)
    _wrap("_unregister_process_group", lambda given, _: _release(given["group_name"]))
    _wrap("_unregister_all_process_groups", lambda *_: _release(*_hooked))
    atexit.register(_on_exit)
    for group in list(c10d._world.pg_map):
        with _harmless():
            _adopt(group, c10d.get_process_group_ranks(group))
