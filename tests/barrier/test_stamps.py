"""The hybrid logical clock: stamps only grow, whatever the wall clocks do."""

import time

import pytest

from harness import wait_all, wait_until

SECOND = 10**9

# The state, the physical clock, a stamp that is seen, and the new stamp, as (tick, counter).
CLOCK_STEPS = [
    ((0, 0), 5, None, (5, 0)),
    ((5, 0), 6, None, (6, 0)),
    ((6, 0), 10, (10, 5), (10, 6)),
    ((10, 6), 7, None, (10, 7)),
    ((10, 7), 8, (10, 4), (10, 8)),
    ((10, 8), 11, (10, 31), (11, 0)),
    ((11, 0), 11, None, (11, 1)),
]


def stamp(pair):
    return 32 * pair[0] + pair[1] if pair else 0


@pytest.mark.parametrize("within_tick", [0, 31])
def test_the_clock_rule_step_by_step(spawn, within_tick):
    puppet = spawn()
    for state, now, seen, expected in CLOCK_STEPS:
        last = max(stamp(state), stamp(seen))
        reply = puppet.ok("wire_stamp", now_ns=32 * now + within_tick, last=last)
        assert reply.stamp == stamp(expected)


def test_a_ranks_clock_step_by_step(open_ranks):
    (rank,) = open_ranks(1)
    for _, now, seen, expected in CLOCK_STEPS:
        rank.ok("clock", frozen_ns=32 * now)
        assert rank.ok("merge", stamp=stamp(seen)).stamp == stamp(expected)


def test_a_full_counter_carries_into_the_time(spawn):
    assert spawn().ok("wire_stamp", now_ns=32, last=stamp((10, 31))).stamp == stamp((11, 0))


def test_stamps_are_unix_nanoseconds(open_ranks):
    (rank,) = open_ranks(1)
    before = time.time_ns()
    assert before - 32 <= rank.ok("wait").release <= time.time_ns()


def test_a_merged_stamp_moves_the_next_arrival_and_lets_nobody_pass(open_ranks):
    merger, other = ranks = open_ranks(2)
    outside = wait_all(ranks)[0].release + 30 * SECOND
    assert merger.ok("merge", stamp=outside).stamp == outside + 1
    other.ok("arrive")
    other.call("try_await", token=2).expect("PENDING")
    assert merger.ok("wait").release == outside + 2  # The other's earlier stamp still counts.
    assert other.ok("await", token=2).release == outside + 2


def test_a_stamp_merged_during_a_wait_orders_later_arrivals(open_ranks):
    merger, other = ranks = open_ranks(2)
    merger.ok("arrive")
    merged = merger.ok("merge", stamp=time.time_ns() + 30 * SECOND, thread=1).stamp
    assert other.ok("wait").release == merger.ok("await", token=1).release < merged
    assert wait_all(ranks)[0].arrival > merged


@pytest.mark.parametrize("ahead", [10 * 60 * SECOND, 2**61, 2**63])
def test_a_stamp_from_far_ahead_is_refused_and_moves_nothing(open_ranks, ahead):
    (rank,) = open_ranks(1)
    rank.call("merge", stamp=time.time_ns() + ahead).expect("INVALID", "ahead")
    assert rank.ok("wait").release <= time.time_ns()


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1798190400000000033, "2026-12-25T09:20:00.000000032Z+1"),
        (31, "1970-01-01T00:00:00.000000000Z+31"),
    ],
)
def test_stamps_print_as_utc_and_counter(spawn, value, text):
    assert spawn(env={"TZ": "Asia/Tokyo"}).ok("stamp", stamp=value).text == text


@pytest.mark.parametrize(("low", "high"), [(0, 1), (5, 5 + 2**31), (5, 5 + 2**32), (1, 2**62 - 1)])
def test_stamps_compare_at_any_distance(spawn, low, high):
    puppet = spawn()
    assert puppet.ok("stamp", stamp=low, other=high).order < 0
    assert puppet.ok("stamp", stamp=high, other=low).order > 0
    assert puppet.ok("stamp", stamp=high, other=high).order == 0


@pytest.mark.parametrize("offsets", [[1, 1, 1], [0, -1, -2], [1, 0, 1], [3600, -3600, 0]])
def test_stamps_only_grow_when_one_clock_is_off_or_steps(open_ranks, offsets):
    ranks = open_ranks(3)
    release = wait_all(ranks)[0].release
    for offset in offsets:
        ranks[1].ok("clock", offset_ns=offset * SECOND)
        replies = wait_all(ranks)
        assert min(reply.arrival for reply in replies) > release
        release = replies[0].release


def test_a_clock_that_steps_forward_brings_no_deadline_nearer(open_ranks):
    early, late = open_ranks(2, timeout_ms=600_000)
    early.ok("arrive")
    early.ok("clock", offset_ns=86_400 * SECOND)
    early.call("try_await", token=1, limit_ms=30).expect("PENDING")
    assert late.ok("wait").release == early.ok("await", token=1).release


@pytest.mark.parametrize("clock", [{"offset_ns": -86_400 * SECOND}, {"frozen_ns": SECOND}])
def test_a_clock_that_steps_back_puts_no_deadline_off(daemon, open_ranks, clock):
    early, _ = open_ranks(2, timeout_ms=100)
    daemon.kill()
    early.ok("arrive")
    early.ok("clock", **clock)
    early.call("await", token=1).expect("TIMEOUT")


@pytest.mark.parametrize("offset", [1, -1])
def test_status_flags_the_rank_whose_clock_is_off(daemon, open_ranks, offset):
    ranks = open_ranks(3)
    ranks[1].ok("clock", offset_ns=offset * SECOND)

    def flagged():
        wait_all(ranks)
        skews = [int(seat["clock_skew_ns"]) for seat in daemon.barriers()[0]["seats"]]
        return skews if skews[1] else None

    skews = wait_until(flagged, "a skew in status")
    assert (skews[0], skews[2]) == (0, 0)
    assert skews[1] * offset > 0
