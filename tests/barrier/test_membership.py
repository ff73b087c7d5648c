"""Dropping out, resetting, channels, and what a fork does to a handle."""

import os
import signal

import pytest

from harness import one_verdict, wait_all, wait_until


@pytest.mark.parametrize("afterwards", ["stays", "closes", "dies"])
def test_the_others_go_on_without_a_rank_that_dropped(daemon, open_ranks, afterwards):
    first, dropper, last = open_ranks(3)
    dropper.ok("drop")
    if afterwards == "closes":
        dropper.ok("close")
    if afterwards == "dies":
        dropper.kill()
    wait_all([first, last])
    assert all(first.ok("arrivals").stamps)
    for generation in (2, 3, 4):
        first.ok("arrive")
        first.call("try_await", token=generation, limit_ms=5).expect("PENDING")
        assert last.ok("wait").release == first.ok("await", token=generation).release
        assert [bool(stamp) for stamp in first.ok("arrivals").stamps] == [True, False, True]
    daemon.wait_for_barrier(generation=4, total_count=2, is_complete=True)


def test_a_drop_wakes_those_who_wait_for_it(daemon, open_ranks):
    waiter, dropper = open_ranks(2)
    wait = waiter.send("wait")
    daemon.wait_for_barrier(missing=[1])
    dropper.ok("drop")
    wait.expect("OK")
    assert waiter.ok("wait").generation == 2


def test_a_drop_one_generation_ahead_still_counts_there(open_ranks):
    slow, dropper = open_ranks(2)
    slow.ok("arrive")
    dropper.ok("wait")
    dropper.ok("clock", offset_ns=10**12)
    dropper.ok("drop")
    first = slow.ok("await", token=1)
    assert slow.ok("wait").release > first.release + 10**11


@pytest.mark.parametrize("command", ["wait", "arrive", "drop"])
def test_a_rank_that_dropped_cannot_come_back(open_ranks, command):
    stayer, dropper = open_ranks(2)
    dropper.ok("drop")
    stayer.ok("wait")
    dropper.call(command).expect("INVALID", "dropped")
    stayer.ok("wait")


def test_a_rank_that_dropped_is_never_blamed(open_ranks):
    waiter, dropper, victim = open_ranks(3)
    dropper.ok("drop")
    wait_all([waiter, victim])
    dropper.kill()
    victim.kill()
    assert one_verdict([waiter], [waiter.send("wait")], "DIED").missing == [2]


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_reset_starts_again_with_the_same_options(open_ranks, is_broken):
    first, second = ranks = open_ranks(2, job="j", name="n", timeout_ms=99_000, first_generation=7)
    wait_all(ranks)
    before = first.ok("info")
    if is_broken:
        first.ok("abort")
    for _ in range(3):
        first.ok("reset")
        first.ok("arrive")
        first.call("try_await", token=7, limit_ms=5).expect("PENDING")
        second.ok("reset")
        assert second.ok("wait").release == first.ok("await", token=7).release
    assert first.ok("info") == before


def test_survivors_reset_to_a_smaller_barrier(open_ranks):
    victim, *survivors = open_ranks(3)
    victim.kill()
    one_verdict(survivors, [rank.send("wait") for rank in survivors], "DIED")
    for rank, puppet in enumerate(survivors):
        puppet.ok("reset", rank=rank, ranks=2)
    assert wait_all(survivors)[0].generation == 1


def test_a_replacement_meets_the_survivors_after_their_reset(open_ranks, spawn):
    survivor, victim = open_ranks(2)
    victim.kill()
    survivor.call("wait").expect("DIED")
    replacement = spawn()
    replacement.ok("open", rank=1, ranks=2)
    survivor.ok("reset")
    wait_all([survivor, replacement])


def test_a_peer_that_does_not_reset_is_told_that_the_rank_left(open_ranks):
    resetter, stayer = open_ranks(2)
    resetter.ok("reset")
    stayer.call("wait").expect("LEFT", "rank 0")


def test_a_reset_that_fails_leaves_the_handle_as_it_was(daemon, open_ranks):
    ranks = open_ranks(2)
    ranks[0].call("reset", rank=2).expect("INVALID")
    daemon.kill()
    ranks[0].call("reset").expect("NO_DAEMON")
    wait_all(ranks)


def open_channels(open_ranks, **options):
    ranks = open_ranks(2, channels=3, **options)
    for rank in ranks:
        for index in (1, 2):
            rank.ok("channel", index=index, to=index)
    return ranks


def test_channels_count_their_own_generations(open_ranks):
    first, second = ranks = open_channels(open_ranks)
    first.ok("arrive", h=1, label="one")
    second.ok("arrive", h=2, label="two")
    for generation in (1, 2):
        assert wait_all(ranks)[0].generation == generation
    first.call("try_await", h=1, token=1).expect("PENDING")
    assert second.ok("wait", h=1).release == first.ok("await", h=1, token=1).release
    info = first.ok("info", h=2)
    assert (info.channel, info.channels) == (2, 3)


def test_channels_run_side_by_side_in_threads(open_ranks, new_ledger):
    ranks = open_channels(open_ranks)
    ledgers = [new_ledger(2) for _ in range(3)]
    runs = [
        rank.send("run", h=h, thread=1, ledger=ledger, generations=500, mix_forms=1)
        for rank in ranks
        for h, ledger in enumerate(ledgers)
    ]
    assert {run.expect("OK").generation for run in runs} == {500}
    assert [ledger.breaches() for ledger in ledgers] == [[]] * 3


def test_one_broken_channel_breaks_all(open_ranks):
    first, second = open_channels(open_ranks, timeout_ms=20)
    text = first.call("wait", h=2).expect("TIMEOUT", "channel 2").error
    assert second.call("wait", h=1).expect("TIMEOUT").error == text


def test_closing_a_channel_does_nothing(open_ranks):
    ranks = open_channels(open_ranks)
    ranks[0].ok("close", h=1, keep=1)
    wait_all(ranks, h=1)


def test_a_channel_beyond_the_last_is_refused(open_ranks):
    (rank,) = open_ranks(1, channels=3)
    rank.call("channel", index=3).expect("INVALID", "3")


@pytest.mark.parametrize("command", ["wait", "arrive", "drop", "abort", "check", "reset"])
def test_a_forked_child_cannot_use_the_handle_or_harm_the_parent(open_ranks, command):
    parent, other = ranks = open_ranks(2)
    with parent.forked() as child:
        child.call(command).expect("INVALID", "fork")
        child.ok("cancel")
        child.ok("close")
    other.ok("arrive")
    other.call("try_await", token=1, limit_ms=20).expect("PENDING")
    parent.ok("wait")
    other.ok("await", token=1)
    wait_all(ranks)


@pytest.mark.no_tsan("it cannot follow a thread that starts after a fork")
def test_a_forked_child_can_open_a_seat_of_its_own(open_ranks):
    (parent,) = open_ranks(1, ranks=2)
    with parent.forked() as child:
        child.ok("open", h=1, rank=1, ranks=2)
        child.ok("arrive", h=1)
    parent.ok("wait")
    parent.call("wait").expect("DIED", "rank 1")


def test_a_living_child_does_not_hide_its_parents_death(daemon, open_ranks, cleanup):
    parent, other = open_ranks(2)
    cleanup.callback(os.kill, parent.ok("fork", linger=1).child, signal.SIGKILL)
    parent.kill()
    other.call("wait").expect("DIED", "rank 0")
    other.ok("close")
    wait_until(lambda: not daemon.barriers(), "the barrier to end")
