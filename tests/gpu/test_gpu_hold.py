"""A hold keeps a channel's state in registers, and every promise with it."""

import pytest

from harness import wait_until
from harness.gpu import INVALID, OK, SPINNING_MODES, UNITS, Wait, finish_all, many, meet

pytestmark = pytest.mark.gpu

# A larger block that fences makes plain waits.
HOLDS = {
    "thread": {"place": "thread"},
    "warp": {"place": "warp"},
    "small block": {"place": "block", "threads": 32},
    "relaxed block": {"place": "block", "relaxed": 1},
}


@pytest.mark.parametrize("way", HOLDS.values(), ids=HOLDS)
def test_a_hold_passes_no_generation_before_the_last_has_arrived(daemon, siblings, way):
    *early, last = siblings(3)
    waits = [Wait(rank, held=1, count=1001, **way) for rank in early]
    Wait(last, "block", count=1000).expect("OK")
    daemon.wait_for_barrier(generation=1001, missing=[2])
    assert not any(wait.is_over() for wait in waits)

    replies = [wait.expect("OK") for wait in [Wait(last, held=1, **way), *waits]]
    status = daemon.wait_for_barrier(generation=1001, is_complete=True)
    assert {reply.release for reply in replies} == {max(map(int, status["arrivals"]))}


@pytest.mark.parametrize("mode", SPINNING_MODES)
@pytest.mark.parametrize("pause_ns", [0, 150_000])
def test_holds_and_other_waits_agree_on_every_release(siblings, mode, pause_ns):
    ranks = siblings(6, mode=mode)
    ways = [*((unit, 1) for unit in UNITS), ("block", 0), ("warp", 0)]
    for index, more in enumerate([{}, {"relaxed": 1}, {"label": "x"}], 1):
        waits = [
            Wait(rank, unit, held=held, count=many(2000), pause_ns=pause_ns, **more)
            for rank, (unit, held) in zip(ranks, ways, strict=True)
        ]
        replies = [wait.expect("OK") for wait in waits]
        assert {(r.generation, r.digest) for r in replies} == {
            (many(2000) * index, replies[0].digest)
        }
    assert meet(ranks, "host")[0].generation == 3 * many(2000) + 1


def test_a_hold_works_in_small_blocks_and_after_a_drop(siblings):
    *ranks, leaver = siblings(3)
    for threads in (1, 2, 33):
        meet([*ranks, leaver], "block", held=1, threads=threads, count=100)
    waits = [Wait(rank, "block", held=1, count=200) for rank in ranks]
    leaver.ok("sync", count=100)
    leaver.ok("phase", op="drop")
    assert [wait.expect("OK").generation for wait in waits] == [500, 500]


@pytest.mark.parametrize("way", HOLDS.values(), ids=HOLDS)
def test_another_call_is_refused_until_the_hold_lets_go(siblings, way):
    ranks = siblings(1)
    ranks[0].ok("sync")
    shape = dict(way)
    ranks[0].ok("calls_in_a_hold", unit=shape.pop("place"), **shape)
    assert finish_all(ranks, values=5)[0]["values"] == [OK, INVALID, OK, OK, OK]
    assert meet(ranks, "host")[0].generation == 14


@pytest.mark.parametrize("way", HOLDS.values(), ids=HOLDS)
def test_an_abort_stops_holds_in_lockstep(daemon, siblings, way):
    ranks = siblings(3)
    waits = [Wait(rank, held=1, count=10**12, **way) for rank in ranks]
    wait_until(lambda: daemon.barriers()[0]["generation"] > 1000)
    ranks[0].ok("abort", reason="enough")
    assert len({wait.expect("ABORTED", "enough").error for wait in waits}) == 1


@pytest.mark.parametrize("way", HOLDS.values(), ids=HOLDS)
def test_a_hold_times_out_and_names_the_missing_rank(siblings, way):
    own, late = siblings(2, timeout_ms=1500)
    waits = [Wait(own, held=1, count=301, **way), Wait(late, held=1, count=300, **way)]
    waits[0].expect("TIMEOUT", "generation 301", "rank 1 missing")


def test_a_host_wait_behind_an_idle_hold_has_a_deadline(daemon, siblings):
    (own,) = siblings(1, timeout_ms=200)
    own.ok("sync")
    own.ok("idle_hold", unit="warp", pause_ns=6 * 10**9)
    daemon.wait_for_barrier(generation=2)
    own.call("wait").expect("ABORTED", "held its channel")
    assert own.ok("is_busy").busy


def test_a_drain_does_not_wait_for_a_later_hold(daemon, siblings):
    (own,) = siblings(1, timeout_ms=200)
    own.ok("enqueue")
    own.ok("idle_hold", unit="warp", pause_ns=4 * 10**9)
    daemon.wait_for_barrier(generation=2)
    own.ok("drain")
    assert own.ok("is_busy").busy


def test_a_wait_on_another_stream_outlasts_a_hold_that_goes_on(siblings):
    (own,) = siblings(1, timeout_ms=200)
    own.ok("enqueue", form="mark", stream=1)
    own.ok("sync", unit="warp", held=1, count=many(600_000), pause_ns=80_000)  # Some 3 s.
    own.ok("enqueue")
    own.ok("enqueue", stream=1)
    own.ok("drain")
    assert own.ok("wait").generation == many(600_000) + 3
