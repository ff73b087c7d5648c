"""Marks, and the two ways to wait for one."""

import pytest

from harness import results, wait_all

RING, SITES = 512, 64


@pytest.fixture(params=["blocking", "descriptor"])
def await_mark(request):
    """await_mark(puppet, **what) starts a wait that must be pending, and gives its Pending."""

    def start(puppet, **what):
        if request.param == "blocking":
            puppet.call("mark_wait", limit_ms=2, **what).expect("PENDING")
            return puppet.send("mark_wait", thread=1, **what)
        puppet.ok("watch_open", **what)
        assert not puppet.call("watch_read", limit_ms=2).expect("PENDING").is_readable
        return puppet.send("watch_read", thread=1)

    return start


def test_only_the_wanted_mark_ends_a_wait(open_ranks, await_mark):
    waiter, marker, other = open_ranks(3)
    old = marker.ok("mark", label="saved").stamp
    marker.ok("mark", label="saved2")
    marker.ok("mark")
    other.ok("mark", label="saved")
    waiting = await_mark(waiter, rank=1, label="saved", after=old)
    made = marker.ok("mark", label="saved", file="a.c", line=3)
    point = waiting.expect("OK")
    assert (point.stamp, point.rank, point.is_from_gpu, point.is_overrun) == (made.stamp, 1, 0, 0)
    assert waiter.ok("metrics", kind=3).count == 1


def test_marks_of_any_rank_come_earliest_first(open_ranks):
    ranks = open_ranks(3)
    made = [(i, ranks[i].ok("mark", label=f"m{i}").stamp) for i in (2, 0, 1, 2)]
    after = 0
    for expected in made:
        point = ranks[0].ok("mark_wait", after=after, limit_ms=0)
        assert (point.rank, point.stamp) == expected
        after = point.stamp
    ranks[0].call("mark_wait", after=after, limit_ms=0).expect("PENDING")


def test_marks_are_no_arrivals_and_keep_the_clock_in_order(open_ranks):
    slow, fast = open_ranks(2)
    fast.ok("clock", offset_ns=5 * 10**9)
    ahead = fast.ok("mark").stamp
    assert slow.ok("mark").stamp < ahead
    slow.ok("mark_wait", rank=1)
    own = slow.ok("mark").stamp
    passed = wait_all([slow, fast])[0]
    assert ahead < own < passed.arrival
    assert passed.generation == 1
    assert slow.ok("mark").stamp > passed.release


@pytest.mark.parametrize("code", ["DIED", "LEFT"])
def test_a_wait_ends_when_its_rank_goes_and_breaks_nothing(open_ranks, await_mark, code):
    waiter, marker, _ = open_ranks(3)
    marker.ok("mark", label="early")
    waiting = await_mark(waiter, rank=1, label="late")
    marker.kill() if code == "DIED" else marker.ok("close")
    waiting.expect(code, "rank 1", '"late"')
    waiter.ok("mark_wait", rank=1, label="early")
    waiter.ok("check")


def test_a_wait_for_any_rank_ends_with_the_last_other(open_ranks, await_mark):
    waiter, second, third = open_ranks(3)
    second.kill()
    waiting = await_mark(waiter)
    third.ok("close")
    waiting.expect("DIED", "all other ranks")


def test_a_verdict_ends_a_wait(open_ranks, await_mark):
    waiter, other = open_ranks(2)
    waiting = await_mark(waiter)
    other.ok("abort", reason="enough")
    waiting.expect("ABORTED", "enough")


def test_a_wait_can_be_cancelled_by_a_call_or_a_hook(open_ranks):
    waiter, _ = open_ranks(2)
    waiting = waiter.send("mark_wait", thread=1)
    waiter.ok("cancel")
    waiting.expect("CANCELLED")
    waiter.ok("cancel_when", calls=3)
    waiter.call("mark_wait").expect("CANCELLED")
    token = waiter.call("wait").expect("CANCELLED").generation
    waiter.ok("cancel_when", calls=0)
    waiter.call("try_await", token=token, limit_ms=2).expect("PENDING")


def test_an_overrun_is_reported(open_ranks):
    waiter, marker = open_ranks(2)
    first = marker.ok("mark", label="first").stamp
    marker.ok("mark", label="step", count=RING - 1)
    assert waiter.ok("mark_wait", label="first").stamp == first
    marker.ok("mark", label="step")
    lost = waiter.call("mark_wait", label="first").expect("LIMIT", "rank 1", "overwritten")
    assert lost.stamp >= first
    waiter.call("mark_wait", label="first", after=lost.stamp, limit_ms=0).expect("PENDING")
    assert waiter.ok("mark_wait", label="step").is_overrun
    assert not waiter.ok("mark_wait", label="step", after=lost.stamp).is_overrun


def test_a_label_that_was_pushed_out_is_an_overrun(open_ranks):
    waiter, marker = open_ranks(2)
    results(marker.send("mark", label=f"step {i}") for i in range(SITES + 1))
    waiter.call("mark_wait", label="step 0").expect("LIMIT")
    waiter.ok("mark_wait", label=f"step {SITES}")


def test_threads_that_mark_at_once_lose_nothing(open_ranks):
    (rank,) = open_ranks(1)
    results(rank.send("mark", label="step", count=100, thread=1) for _ in range(4))
    after = 0
    for _ in range(400):
        after = rank.ok("mark_wait", label="step", after=after, limit_ms=0).stamp
    rank.call("mark_wait", after=after, limit_ms=0).expect("PENDING")


def test_a_watch_outlives_its_barrier_and_a_fork_leaves_it_alone(open_ranks):
    waiter, marker = open_ranks(2)
    for w, label in enumerate(["now", "never", "closed"]):
        waiter.ok("watch_open", w=w, label=label)
    waiter.ok("watch_close", w=2)
    with waiter.forked():
        waiter.call("watch_read", limit_ms=0).expect("INVALID", "fork")
        waiter.call("mark").expect("INVALID", "fork")
        waiter.ok("watch_close")
    marker.ok("mark", label="now")
    assert waiter.ok("watch_read").is_readable
    waiter.ok("close")
    assert waiter.call("watch_read", w=1).expect("INVALID", "closed").is_readable
    for w in range(2):
        waiter.ok("watch_close", w=w)


@pytest.mark.parametrize("command", ["mark_wait", "watch_open"])
def test_bad_arguments_are_refused(open_ranks, command):
    (rank,) = open_ranks(1)
    rank.call(command, rank=1).expect("INVALID", "0 to 0")
    rank.call(command, rank=-2).expect("INVALID", "MUSTER_ANY_RANK")
    rank.call(command, h=3).expect("INVALID", "NULL")
    rank.call(command, label="x" * 128).expect("LIMIT", "127")
    rank.call("mark", label="x" * 128).expect("LIMIT", "127")
    rank.call("watch_read", limit_ms=0).expect("INVALID", "NULL")
