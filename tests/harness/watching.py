"""Watched jobs whose ranks are puppets, with the test in the part of an adapter."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .daemon import Daemon
from .puppet import Puppet, Reply
from .waiting import wait_until
from .wire import Wire, decode

INCIDENT_HEAD_BYTES = 24


def watch(puppet: Puppet, rank: int, ranks: int) -> Puppet:
    """Makes the puppet a watched rank, whose group 0 is the whole job."""
    puppet.ok("collectives_watch", rank=rank, ranks=ranks)
    assert puppet.ok("group_open", size=ranks).is_watched
    return puppet


def watched_jobs(daemon: Daemon, uid: int | None = None, **status: Any) -> list[Reply]:
    """The daemon's WatchedJob messages, with their ranks in order."""
    with Wire(daemon.socket, uid=uid) as wire:
        replies = [wire.call(status={"with_watched": True, **status}).expect("OK")]
        while replies[-1].more:
            replies.append(wire.receive().expect("OK"))
    jobs = [reply.watched_job for reply in replies if reply.watched_job]
    for job in jobs:
        job.ranks.sort(key=lambda rank: rank.rank)
    return jobs


def wait_for_job(daemon: Daemon, holds: Callable[[Reply], object], **status: Any) -> Reply:
    return wait_until(lambda: next(filter(holds, watched_jobs(daemon, **status)), None))


def job_in_file(path: Path) -> Reply:
    job = decode("Incident", path.read_bytes()[INCIDENT_HEAD_BYTES:]).watched_job
    job.ranks.sort(key=lambda rank: rank.rank)
    return job
