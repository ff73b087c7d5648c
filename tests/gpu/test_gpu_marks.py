"""A kernel can use the rank's clock, and stop the job."""

import time

import pytest

from harness import wait_until
from harness.gpu import BROKEN, INVALID, OK, SPINNING_MODES, UNITS, Wait, finish_all, many, meet

pytestmark = pytest.mark.gpu


def test_another_rank_finds_a_kernels_marks(siblings, spawn):
    (own,), watcher = siblings(1, ranks=2), spawn()
    watcher.ok("open", rank=1, ranks=2)
    watcher.call("mark_wait", label="tile", limit_ms=0).expect("PENDING")
    before = watcher.ok("mark").stamp
    own.ok("kernel_marks", label="tile", threads=100)
    stamps = sorted(own.ok("finish", values=100)["values"])
    assert len(set(stamps)) == 100 and abs(stamps[0] - before) < 60 * 10**9
    for last, stamp in zip([0, *stamps], stamps, strict=False):
        found = watcher.ok("mark_wait", label="tile", after=last, limit_ms=0)
        assert (found.rank, found.stamp) == (0, stamp)


def test_a_stamp_that_a_kernel_merges_moves_every_ranks_clock(siblings):
    own, peer = siblings(2)
    ahead = time.time_ns() + 30 * 10**9
    own.ok("kernel_merge", stamp=ahead)
    release = Wait(peer, "block").expect("OK").release
    reply = own.ok("finish", values=1)
    assert ahead < reply["values"][0] < reply.arrival == release
    assert own.ok("merge").stamp > release


def test_a_kernel_is_refused_a_stamp_from_too_far_ahead(siblings):
    (own,) = siblings(1)
    ahead = time.time_ns() + 3600 * 10**9
    own.ok("kernel_merge", stamp=ahead)
    assert own.ok("finish").codes == [INVALID]
    assert meet([own], "block")[0].release < ahead


@pytest.mark.parametrize("mode", SPINNING_MODES)
@pytest.mark.parametrize("held", [0, 1])
def test_a_mark_is_later_than_the_release_before_it(siblings, mode, held):
    """The peer's clock is ahead, and its stamps rise faster than the marks alone would."""
    own, peer = siblings(2, mode=mode)
    for unit in UNITS:
        own.ok("marks_between_waits", unit=unit, held=held, count=20)
        for _ in range(20):
            peer.ok("merge", stamp=time.time_ns() + 30 * 10**9)
            Wait(peer, "block").expect("OK")
        assert finish_all([own])[0].codes == [OK]


@pytest.mark.parametrize(("label", "ending"), [("loss is NaN", ': "loss is NaN"'), (None, "")])
def test_a_kernels_abort_stops_every_rank(daemon, siblings, label, ending):
    *others, own = siblings(3)
    waits = [Wait(rank, place) for rank, place in zip(others, ["block", "stream"], strict=True)]
    daemon.wait_for_barrier(generation=1, missing=[2])
    own.ok("kernel_abort", label=label)
    reply = own.call("finish", values=4).expect("ABORTED", f"generation 1 by rank 2{ending}")
    assert reply["values"] == [OK, OK, BROKEN, BROKEN]
    assert {wait.expect("ABORTED").error for wait in waits} == {reply.error}


def test_a_kernels_abort_stops_its_own_ranks_other_channels(daemon, siblings):
    own, peer = siblings(2, channels=2)
    own.ok("enqueue", form="mark", stream=1)
    waits = [Wait(rank, "warp", held=1, count=10**12) for rank in (own, peer)]
    wait_until(lambda: daemon.barriers()[0]["generation"] > many(1000))
    own.ok("kernel_abort", label="enough", stream=1, on_channel=1, clears=0)
    assert len({wait.expect("ABORTED", "enough").error for wait in waits}) == 1


def test_a_wait_that_had_to_queue_for_its_channel_is_later_than_a_merge(daemon, siblings):
    own, peer = siblings(2)
    own.ok("enqueue", form="mark", stream=1)
    own.ok("enqueue", stream=1)
    daemon.wait_for_barrier(generation=1, missing=[1])
    ahead = time.time_ns() + 30 * 10**9
    own.ok("kernel_merge", stamp=ahead)  # Its wait finds the channel locked by the stream's.
    wait_until(lambda: own.ok("merge").stamp > ahead)
    Wait(peer, "block", count=2).expect("OK")
    reply = own.ok("finish")
    assert reply.generation == 2 and reply.arrival > ahead
