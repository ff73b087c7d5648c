"""Splitting a barrier's ranks into groups."""

import pytest

from harness import results, wait_all, wait_until
from harness.splits import NO_GROUP, places, split


def test_groups_are_ordered_by_colour_and_ranks_by_key_then_rank(open_ranks):
    ranks = open_ranks(6, timeout_ms=54321, first_generation=9)
    top = 2**31 - 1
    infos = split(ranks, [top, 0, top, NO_GROUP, top, 0], [top, 3, -top - 1, 0, top, 3])
    assert places(infos) == [
        (1, 3, 1, 2),
        (0, 2, 0, 2),
        (0, 3, 1, 2),
        None,
        (2, 3, 1, 2),
        (1, 2, 0, 2),
    ]
    assert infos[0].timeout_ms == 54321
    sums = results(ranks[i].send("sum", h=1, value=10**i) for i in (0, 2, 4))
    assert [reply.out for reply in sums] == [10101] * 3
    assert wait_all([ranks[1], ranks[5]], h=1)[0].generation == 1
    assert wait_all(ranks)[0].generation == 10


def test_a_group_breaks_alone_and_outlives_its_parent(open_ranks):
    ranks = open_ranks(4)
    split(ranks, [0, 0, 1, 1])
    ranks[0].ok("abort", h=1)
    ranks[1].call("wait", h=1).expect("ABORTED")
    wait_all(ranks)
    for rank in ranks:
        rank.ok("close")
    wait_all(ranks[2:], h=1)


def test_a_dropped_rank_is_in_no_group(open_ranks):
    dropper, *others = open_ranks(3)
    dropper.ok("drop")
    assert places(split(others, [0, 0])) == [(0, 2, 0, 1), (1, 2, 0, 1)]


def test_names_neither_collide_nor_overflow(open_ranks):
    names = set()
    for last in "ab":  # Parents whose names differ only in what is cut off.
        ranks = open_ranks(2, name="é" * 127 + last, channels=2)
        for rank in ranks:
            rank.ok("channel", index=1, to=20)
        for to, parent in enumerate([0, 0, 20, 3, 4, 5], start=1):
            name = split(ranks, [0, 0], h=parent, to=to)[0].name
            assert len(name.encode()) <= 255
            assert name not in names
            names.add(name)
            wait_all(ranks, h=to)


def test_a_split_fails_like_any_wait(open_ranks):
    first, second = open_ranks(2)
    second.ok("arrive", label="step")
    assert not first.call("split").expect("MISMATCH", "muster_split").has_handle


def test_a_rank_that_is_killed_inside_a_split_is_dead_in_its_group(daemon, open_ranks):
    victim, *others = open_ranks(3)
    victim.send("split", colour=0)
    daemon.wait_for_barrier(missing=[1, 2])
    victim.kill()
    partner, bystander = others
    split(others, [0, 1])
    partner.call("wait", h=1).expect("DIED", "rank 0")
    bystander.ok("wait", h=1)


@pytest.mark.parametrize("ending", ["cancel", "abort"])
def test_a_split_whose_partner_does_not_open_can_be_ended(daemon, open_ranks, ending):
    own, partner = open_ranks(2)
    partner.send("split", colour=0)
    daemon.wait_for_barrier(missing=[0])
    partner.stop()
    splitting = own.send("split", colour=0, thread=1)
    wait_until(lambda: len(daemon.barriers()) == 2)
    own.ok(ending)
    reply = splitting.expect("CANCELLED" if ending == "cancel" else "OK")
    assert reply.has_handle == (ending == "abort")
