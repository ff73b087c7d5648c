"""Splitting a barrier that spans hosts."""

import random

import pytest

from harness import results, wait_all, wait_until
from harness.cluster import wait_until_heard
from harness.splits import NO_GROUP, places, split


def test_rows_and_columns_each_meet_alone(start_hosts, job_on):
    hosts = start_hosts(2)
    ranks = job_on(hosts, 6)
    columns = split(ranks, [0, 1] * 3, to=1)
    rows = split(ranks, [7, 7, 7, 2, 2, NO_GROUP], [3, 2, -1, 0, 0, 0], to=2)
    (column,) = hosts[0].barriers(name=columns[0].name)
    assert ["host" in seat for seat in column["seats"]] == [False] * 3  # It needs no store.
    assert places(rows) == [
        (2, 3, 1, 2),
        (1, 3, 1, 2),
        (0, 3, 1, 2),
        (0, 2, 0, 2),
        (1, 2, 0, 2),
        None,
    ]
    for rank in ranks:
        rank.ok("close")
    waits = [rank.send("wait", h=2) for rank in (ranks[0], ranks[2])]
    wait_all(ranks[3:5], h=2)
    wait_all(ranks[1::2], h=1)
    assert not any(wait.poll(0.1) for wait in waits)
    assert {ranks[1].ok("wait", h=2).release} == {wait.expect("OK").release for wait in waits}
    sums = results(ranks[i].send("sum", h=2, value=10**i) for i in range(3))
    assert [reply.expect("OK").out for reply in sums] == [111] * 3


def test_splits_in_a_row_keep_their_own_words_through_faults(start_hosts, job_on, store):
    hosts = start_hosts(3)
    ranks = job_on(hosts, 5)
    wait_all(ranks)
    dice = random.Random(1)
    for fault in [hosts[0].restart, lambda: store.call("FLUSHALL"), hosts[1].relay.reset] * 2:
        keys = [dice.sample(range(5), 5) for _ in range(3)]
        # Only rank 4 gets a group, so the others go straight on to the next split.
        sent = [
            [r.send("split", colour=0 if r is ranks[4] else NO_GROUP, key=9, to=9) for r in ranks]
            for _ in range(3)
        ]
        fault()
        for replies in sent:
            assert [each.expect("OK").has_handle for each in replies] == [0, 0, 0, 0, 1]
        for to, order in enumerate(keys, 1):
            assert [info.rank for info in split(ranks, [0] * 5, order, to=to)] == order
            wait_all(ranks, h=to)
            for rank in ranks:
                rank.ok("close", h=to)


def test_a_group_of_a_group_and_a_dropped_host(start_hosts, job_on):
    dropper, *others = job_on(start_hosts(3), 3)
    dropper.ok("drop")
    assert places(split(others, [0, 0], [1, 0])) == [(1, 2, 0, 1), (0, 2, 0, 1)]
    assert places(split(others, [4, 4], h=1, to=2)) == [(1, 2, 0, 1), (0, 2, 0, 1)]
    wait_all(others, h=2)


@pytest.mark.parametrize("colours", [[0, 1, 1], [0, 0, 1]], ids=["far", "far and near"])
def test_a_rank_that_is_killed_inside_a_split_is_dead_in_its_group(start_hosts, job_on, colours):
    hosts = start_hosts(2)
    victim, *others = ranks = job_on(hosts, 4)
    wait_all(ranks)
    victim.send("split", colour=0)
    hosts[0].wait_for_barrier(generation=2, missing=[1, 2, 3])
    victim.kill()
    split(others, colours)
    for rank, colour in zip(others, colours, strict=True):
        if not colour:
            rank.call("wait", h=1).expect("DIED", "rank 0", "host0")
    wait_all([rank for rank, colour in zip(others, colours, strict=True) if colour], h=1)


def test_a_split_takes_no_words_from_a_state_that_lacks_ranks(start_hosts, rank_on, store):
    hosts = start_hosts(2)
    r0, r1, r2 = (rank_on(hosts, rank, 4) for rank in range(3))
    first = r1.send("split", colour=1)
    wait_until(lambda: hosts[0].barriers()[0]["missing"] == [0, 2, 3])
    assert not first.poll(0.6)  # Time for a heartbeat to store rank 1's word.
    store.call("SAVE")
    r3 = rank_on(hosts, 3, 4)
    for host in hosts:
        wait_until_heard(host, 3)
    hosts[1].relay.cut()
    store.restart()
    hosts[0].restart()
    near = [rank.send("split", colour=0) for rank in (r0, r2)]
    r3.send("split", colour=0)
    assert not near[0].poll(1)
    hosts[1].relay.heal()
    for each in [first, *near]:
        each.expect("OK")
    assert places([rank.ok("info", h=1) for rank in (r0, r2)]) == [(0, 3, 0, 2), (1, 3, 0, 2)]


def test_a_split_ends_after_an_old_copy_of_the_store_and_a_restart(start_hosts, job_on, store):
    hosts = start_hosts(3, lost_after="2s")
    *ranks, dropper = job_on(hosts, 3)
    wait_all([*ranks, dropper])
    store.call("SAVE")
    dropper.ok("drop")
    dropper.ok("close")
    wait_all(ranks)
    wait_until(lambda: all(h.barriers()[0]["seats"][2]["state"] == "left" for h in hosts[:2]))
    store.restart()
    hosts[0].restart()
    wait_all(ranks)
    assert places(split(ranks, [0, 0])) == [(0, 2, 0, 1), (1, 2, 0, 1)]


def test_a_host_that_is_lost_inside_a_split_is_named(start_hosts, job_on):
    hosts = start_hosts(2, lost_after="2s")
    stayer, victim = ranks = job_on(hosts, 2)
    wait_all(ranks)
    sent = victim.send("split", colour=0)
    hosts[0].wait_for_barrier(generation=2, missing=[0])
    assert not sent.poll(0.3)  # Time for a heartbeat to store its word.
    hosts[1].kill()
    victim.kill()
    stayer.ok("split", colour=0)
    stayer.call("wait", h=1).expect("DIED", "host host1 was lost, with rank 1")
