"""GPU ranks at a barrier that spans hosts. The hosts are two daemons on this machine."""

import pytest

from harness import results, wait_until
from harness.cluster import launcher_variables
from harness.gpu import (
    GPU_PUPPET,
    OK,
    UNITS,
    UNSUPPORTED,
    Wait,
    finish_all,
    meet,
    only_cuda,
    only_emulated,
)

pytestmark = pytest.mark.gpu

WORD = 2**64


@pytest.fixture
def hosts(start_hosts):
    return start_hosts(2)


@pytest.fixture
def ranks(hosts, spawn):
    ranks = [
        spawn(GPU_PUPPET, env=launcher_variables(rank, 2, 0, 1) | {"MUSTER_SOCKET": host.socket})
        for rank, host in enumerate(hosts)
    ]
    for reply in results(rank.send("gpu_open", job="j", timeout_ms=30_000) for rank in ranks):
        reply.expect("OK")
    return ranks


@pytest.mark.parametrize("place", ["host", "stream", "block"])
def test_gpu_ranks_meet_across_hosts_and_learn_of_a_death(hosts, ranks, place):
    meet(ranks, place)

    first = Wait(ranks[0], place)
    hosts[1].wait_for_barrier(generation=2, missing=[1])
    assert not first.is_over()
    Wait(ranks[1], place).expect("OK")
    first.expect("OK")
    sums = results(rank.send("sum", value=5 + index) for index, rank in enumerate(ranks))
    assert [reply.expect("OK").out for reply in sums] == [11, 11]

    doomed = Wait(ranks[0], place)
    ranks[1].kill()
    doomed.expect("DIED", "generation 4", "rank 1", "host1")


@pytest.mark.parametrize("place", ["stream", "block"])
def test_a_restart_of_both_daemons_only_delays_gpu_ranks(hosts, ranks, place):
    meet(ranks, place)
    first = Wait(ranks[0], place)
    hosts[1].wait_for_barrier(generation=2, missing=[1])
    for host in hosts:
        host.restart()
    hosts[1].wait_for_barrier(generation=2, missing=[1])
    assert not first.is_over()
    Wait(ranks[1], place).expect("OK")
    first.expect("OK")


def test_gpu_ranks_split_across_hosts(hosts, ranks):
    for reply in results(r.send("split", colour=0, key=-i, to=1) for i, r in enumerate(ranks)):
        reply.expect("OK")
    assert [rank.ok("info", h=1).rank for rank in ranks] == [1, 0]
    ranks[0].ok("enqueue", h=1)
    wait_until(lambda: any(barrier["missing"] == [0] for barrier in hosts[1].barriers()))
    assert ranks[0].ok("is_busy", h=1).busy
    ranks[1].ok("enqueue", h=1)
    for rank in ranks:
        rank.ok("drain", h=1)


def test_kernels_reduce_across_hosts_and_refuse_single_words(hosts, ranks):
    for words, votes, expected in [
        ([7, WORD - 3], [0, 1], [1, 0, 0, 4, WORD - 3, 7]),
        ([2**62, 2**62], [1, 1], [1, 1, 1, 2**63, 2**62, 2**62]),
        ([0, 1], [0, 0], [0, 0, 0, 1, 0, 1]),
    ]:
        for rank, word, vote in zip(ranks, words, votes, strict=True):
            rank.ok("helpers", word=word, vote=vote)
        for reply in finish_all(ranks, values=13):
            values = [value % WORD for value in reply["values"]]
            assert (values[5:8] + values[10:], reply.codes) == (expected, [OK, UNSUPPORTED])
    hosts[0].wait_for_barrier(generation=18, is_complete=True)

    for unit in UNITS:
        for rank in ranks:
            rank.ok("sums", unit=unit, count=20)
        assert [reply.codes for reply in finish_all(ranks)] == 2 * [[OK]]


@only_cuda
@only_emulated
@pytest.mark.parametrize(
    ("last_mode", "note"),
    [
        ("pinned", "rank 3 asked for mode pinned"),
        ("auto", "the barrier spans hosts"),
    ],
)
def test_a_note_names_the_jobs_ranks_and_not_seats(hosts, spawn, last_mode, note):
    ranks = []
    for rank, mode in enumerate(["auto", "auto", "auto", last_mode]):
        env = launcher_variables(rank, 4, rank % 2, 2) | {"MUSTER_SOCKET": hosts[rank // 2].socket}
        ranks.append(spawn(GPU_PUPPET, env=env))
        ranks[-1].ok("gpu_open", job="j", device=rank % 2, mode=mode, timeout_ms=30_000)
    meet(ranks, "block")
    assert ranks[2].ok("info").note == note
