"""Which incarnation an open joins, how long one lasts, and the inboxes that it keeps."""

import os
import struct
from pathlib import Path

import pytest

from harness import wait_all, wait_until
from harness.inspection import barriers, wait_for_no_notes
from harness.wire import Wire


@pytest.fixture
def connect(daemon, cleanup):
    return lambda: cleanup.enter_context(Wire(daemon.socket))


def incarnation(reply):
    return reply.expect("OK").opened.incarnation


@pytest.mark.parametrize(
    ("fields", "code", "phrase"),
    [
        ({"rank": 2, "ranks": 2}, "INVALID", "rank 2 is out of range for 2 ranks"),
        ({"ranks": 0}, "INVALID", "out of range"),
        ({"name": ""}, "INVALID", "name is empty"),
        ({"job": "j" * 256}, "LIMIT", "256 bytes"),
        ({"ranks": 257}, "LIMIT", "at most 256 ranks"),
        ({"ranks": 256, "channels": 1024}, "LIMIT", "256 MiB"),
        ({"timeout_ms": 2**63}, "INVALID", "too large"),
        ({"after_incarnation": 2**64 - 1}, "INVALID", "too large"),
        ({"segment_version": 9}, "UNSUPPORTED", "version 9, and musterd of version 1"),
        ({"incarnation": 5}, "INVALID", "not the shared memory"),
    ],
)
def test_a_bad_open_is_refused_and_starts_nothing(daemon, connect, fields, code, phrase):
    wire = connect()
    wire.open(**fields).expect(code, phrase)
    assert wire.status() == []
    wire.open().expect("OK")


def test_requests_out_of_order_or_from_the_future_are_refused(connect):
    wire = connect()
    wire.call(version=2, status={}).expect("UNSUPPORTED", "version 2", "version 1")
    wire.call().expect("UNSUPPORTED", "does not know")
    wire.call(share={}).expect("INVALID", "no barrier open")
    wire.call(fetch={"rank": 0}).expect("INVALID", "no barrier open")
    wire.open().expect("OK")
    wire.open(name="second").expect("INVALID", "open already")
    wire.call(share={}).expect("INVALID", "descriptor")
    wire.call(fetch={"rank": 1}).expect("INVALID", "out of range")


@pytest.mark.daemon_config("default_timeout: 1.5h")
def test_the_default_timeout_comes_from_the_config(connect):
    assert connect().open(ranks=2).opened.timeout_ms == 90 * 60 * 1000
    assert connect().open(rank=1, ranks=2, timeout_ms=7).opened.timeout_ms == 7


def test_an_open_joins_the_oldest_incarnation_where_its_seat_is_unused(connect):
    first = incarnation(connect().open(ranks=3))
    connect().call(abort={"job": "default"}).expect("OK")
    second = incarnation(connect().open(ranks=3))
    assert second > first
    assert [incarnation(connect().open(rank=1, ranks=3)) for _ in "12"] == [first, second]
    connect().open(rank=1, ranks=3).expect("TAKEN", f"pid {os.getpid()}")
    assert incarnation(connect().open(rank=2, ranks=3, after_incarnation=first)) == second


def test_a_dead_member_frees_the_name_before_its_connection_closes(daemon, open_ranks, connect):
    ranks = open_ranks(2)
    with Wire(daemon.socket) as wire:
        wire.open(ranks=2).expect("TAKEN", f"pid {ranks[0].pid}")
        daemon.stop()
        ranks[1].kill()
        daemon.resume()
        wire.open(ranks=2).expect("OK")
        assert len(wire.status()) == 2


def test_a_seat_that_was_closed_starts_the_next_incarnation_at_any_size(daemon, open_ranks, spawn):
    ranks = [*open_ranks(2), spawn()]
    ranks[0].ok("close")
    ranks[2].ok("open", rank=2, ranks=3)
    ranks[0].ok("open", rank=0, ranks=3)
    ranks[1].ok("close")
    ranks[1].ok("open", rank=1, ranks=3)
    wait_all(ranks)


def test_an_opener_that_goes_before_it_holds_its_seat_has_died(daemon, open_ranks):
    (waiter,) = open_ranks(1, ranks=2)
    with Wire(daemon.socket) as wire:
        wire.open(rank=1, ranks=2).expect("OK")
    waiter.call("wait").expect("DIED", "rank 1")


def test_only_processes_that_were_running_join_what_a_death_left(daemon, spawn):
    for attempt in range(20):  # All this happens within one tick of process start times, or two.
        job = {"job": f"job{attempt}", "ranks": 3}
        slow, first = spawn(), spawn()
        first.ok("open", rank=0, **job)
        first.kill()
        restarted = spawn()
        slow.ok("open", rank=1, **job)
        slow.call("wait").expect("DIED", "rank 0")
        restarted.ok("open", rank=2, **job)
        restarted.ok("check")


def test_what_a_death_left_ends_at_its_timeout(daemon, open_ranks):
    open_ranks(1, ranks=2, name="long")[0].kill()
    open_ranks(1, ranks=2, name="short", timeout_ms=50)[0].kill()
    maps = Path(f"/proc/{daemon.pid}/maps")  # A status request would make the daemon look.
    wait_until(lambda: maps.read_text().count("memfd:muster") == 1, "the short one to end")
    assert [barrier.name for barrier in barriers(daemon)] == ["long"]
    assert [seat.state for seat in barriers(daemon)[0].seats] == ["DEAD", "NEVER_JOINED"]
    wait_for_no_notes(daemon)


def share_a_pipe(wire):
    """Returns its reading end, which is at its end of file once nobody keeps the other."""
    reader, writer = os.pipe2(os.O_NONBLOCK)
    wire.call([writer], share={}).expect("OK")
    os.close(writer)
    return os.fdopen(reader, "rb", buffering=0)


def test_an_inbox_outlives_its_exporter_until_all_are_gone(daemon, connect):
    exporter, importer = connect(), connect()
    exporter.open(rank=0, ranks=2).expect("OK")
    importer.open(rank=1, ranks=2).expect("OK")
    importer.call(fetch={"rank": 0}).expect("PENDING")
    with share_a_pipe(exporter) as pipe:
        exporter.close()
        assert importer.status()[0].seats[0].state == "DEAD"
        importer.call(fetch={"rank": 0}).expect("OK")
        os.write(importer.fds[-1], b"through")
        assert pipe.read() == b"through"
        importer.close()
        wait_until(lambda: pipe.read() == b"", "the inbox to be closed")


def test_inboxes_are_closed_once_every_rank_has_connected(daemon, spawn, connect):
    timeout_ms, connected_offset = 0x12345678, 28  # From the timeout in a segment_profile.
    ranks = [spawn(), spawn()]
    for rank, puppet in enumerate(ranks, 1):
        puppet.ok("open", rank=rank, ranks=3, timeout_ms=timeout_ms)
    wire = connect()
    wire.open(rank=0, ranks=3).expect("OK")
    with wire.segment() as segment, share_a_pipe(wire) as pipe:
        one, two = (segment.find(struct.pack("<QQI", timeout_ms, 0, rank.pid)) for rank in ranks)
        for profile in (two, one, 2 * one - two):
            wire.status()
            wire.call(fetch={"rank": 0}).expect("OK")
            os.close(wire.fds.pop())
            segment[profile + connected_offset] = 1
        wait_until(lambda: pipe.read() == b"", "the inbox to be closed")
