"""What the daemon sees in segments: lateness, verdicts and clocks, in status and in its log."""

import struct

import pytest

from harness import wait_all, wait_until
from harness.inspection import barriers
from harness.wire import Wire

SECOND_NS = 10**9
LIVENESS_OFFSET, LIVENESS_BYTES, DEVICE_ERROR_OFFSET, JOINING_OFFSET = 256, 64, 52, 56


def wait_for_log(daemon, phrase):
    wait_until(lambda: phrase in daemon.log(), f"the log to say {phrase!r}")


def test_status_follows_a_generation(daemon, open_ranks):
    ranks = open_ranks(2, job="train", name="step")
    assert [(b.state, b.current.generation) for b in barriers(daemon)] == [("IDLE", 0)]
    ranks[1].ok("arrive", label="save", file="main.c", line=7)
    (barrier,) = barriers(daemon)
    now = barrier.current
    assert (barrier.job, barrier.name, barrier.state) == ("train", "step", "WAITING")
    assert (now.generation, now.total_count, now.arrived_count, now.missing) == (1, 2, 1, [0])
    assert [(a.label, a.file, a.line) for a in now.arrivals] == [("", "", 0), ("save", "main.c", 7)]
    assert [seat.pid for seat in barrier.seats] == [rank.pid for rank in ranks]

    release = ranks[0].ok("wait").release
    (barrier,) = barriers(daemon)
    assert (barrier.state, barrier.current.is_complete) == ("IDLE", True)
    assert max(arrival.stamp for arrival in barrier.current.arrivals) == release


def test_status_and_abort_pick_by_job_and_name(daemon, open_ranks):
    for job, name in ["ax", "ay", "bx", "by"]:
        open_ranks(1, job=job, name=name)
    with Wire(daemon.socket) as wire:
        assert [barrier.name for barrier in wire.status("b")] == ["x", "y"]
        wire.call(abort={"job": "c"}).expect("INVALID", "no open barrier c/*")
        wire.call(abort={"job": "b", "reason": "r" * 256}).expect("LIMIT", "at most 255")
        wire.call(abort={"job": "a"}).expect("OK")
        wire.call(abort={"job": "b", "name": "y", "reason": "why"}).expect("OK")
        found = wire.status()
    assert [barrier.state for barrier in found] == ["BROKEN", "BROKEN", "IDLE", "BROKEN"]
    assert found[3].verdict.reason == "why"


@pytest.mark.daemon_config("warn_after: 50ms")
def test_a_late_rank_is_logged_once_and_breaks_nothing(daemon, open_ranks, spawn):
    ranks = open_ranks(3, ranks=4)
    ranks[2].stop()
    waiting = ranks[0].send("wait")
    wait_for_log(daemon, "ranks 1-3 missing; rank 3 never joined; rank 2 stopped")
    (barrier,) = barriers(daemon)
    assert barrier.state == "LATE" and barrier.current.waited_ms >= 50
    assert [s.state for s in barrier.seats] == ["RUNNING", "RUNNING", "STOPPED", "NEVER_JOINED"]

    ranks[2].resume()
    ranks.append(spawn())
    ranks[3].ok("open", rank=3, ranks=4)
    wait_all(ranks[1:])
    waiting.expect("OK")
    assert barriers(daemon)[0].state == "IDLE"
    assert daemon.log().count("default/default is late at generation 1 after") == 1


@pytest.mark.daemon_config("warn_after: 1ms")
def test_a_drop_keeps_nobody_waiting(daemon, open_ranks):
    open_ranks(2)[0].ok("drop")
    wait_until(lambda: barriers(daemon)[0].current.waited_ms > 5, "time to pass")
    assert "late" not in daemon.log()


@pytest.mark.daemon_config("warn_after: 1ms")
def test_a_rank_that_waits_for_the_others_to_open_is_not_the_late_one(daemon, open_ranks):
    open_ranks(1, ranks=3)
    with Wire(daemon.socket) as wire:
        wire.open(rank=1, ranks=3).expect("OK")
        with wire.segment() as segment:
            segment[LIVENESS_OFFSET + JOINING_OFFSET] = 1
        wait_for_log(daemon, "ranks 1,2 missing; rank 2 never joined")


@pytest.mark.daemon_config("warn_after: 1h")
def test_a_clock_that_is_behind_makes_nobody_late(daemon, open_ranks):
    ranks = open_ranks(2)
    ranks[0].ok("clock", offset_ns=-7200 * SECOND_NS)
    ranks[0].ok("arrive")
    (barrier,) = barriers(daemon)
    assert barrier.state == "WAITING" and barrier.current.waited_ms < 60_000


def test_status_shows_the_channel_that_has_waited_longest(daemon, open_ranks):
    ranks = open_ranks(2, channels=132)
    for handle, index in [(1, 131), (2, 5)]:
        ranks[0].ok("channel", index=index, to=handle)
        ranks[0].ok("arrive", h=handle)
    (barrier,) = barriers(daemon)
    assert (barrier.current.channel, barrier.current.missing) == (131, [1])
    assert [c.channel for c in barrier.channels if c.arrived_count] == [5, 131]


@pytest.mark.parametrize("hours", [1, -1])
def test_a_skewed_clock_is_measured_and_forgotten_once_it_is_right(daemon, open_ranks, hours):
    ranks = open_ranks(2)
    offset_ns = hours * 3600 * SECOND_NS
    ranks[1].ok("clock", offset_ns=offset_ns)
    for _ in range(2):  # In the second, the fast clock has flattened the other's stamp.
        wait_all(ranks)
        skews = [seat.clock_skew_ns for seat in barriers(daemon)[0].seats]
        assert skews == pytest.approx([0, offset_ns], abs=60 * SECOND_NS)
    ranks[1].ok("clock", offset_ns=0)
    wait_until(
        lambda: wait_all(ranks) and not any(s.clock_skew_ns for s in barriers(daemon)[0].seats),
        "the skew to clear",
    )


def test_each_verdict_is_logged_once_as_text(daemon, spawn):
    rank = spawn()
    rank.ok("open", job="a\x1b[2Jb", name=b"c\nd\xff\xe2\x80\xae\xc3\xa9", rank=0, ranks=2)
    daemon.stop()
    rank.ok("abort", reason="100%s\r")
    rank.ok("close")
    daemon.resume()
    barriers(daemon)
    barriers(daemon)
    (line,) = daemon.log().splitlines()[1:]
    assert r"a\x1b[2Jb/c\x0ad\xff\xe2\x80\xae" + "é was aborted" in line
    assert r'"100%s\x0d"' in line


def test_an_agents_error_becomes_the_verdict_with_no_rank_looking(daemon):
    """The first seat has an error in another release's format, which the daemon must not read."""
    mismatch_of_another_release, timeout = 6, 1 << 30 | 2
    with Wire(daemon.socket) as wire:
        wire.open(rank=1, ranks=2).expect("OK")
        with wire.segment() as segment:
            for seat, error in enumerate([mismatch_of_another_release, timeout]):
                at = LIVENESS_OFFSET + seat * LIVENESS_BYTES + DEVICE_ERROR_OFFSET
                struct.pack_into("<I", segment, at, error)
        wait_for_log(daemon, "default/default timed out")
