"""GPU ranks at a barrier that spans hosts. The hosts are two daemons on this machine."""

import pytest

from harness import results
from harness.cluster import launcher_variables
from harness.gpu import GPU_PUPPET, Wait, meet

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("place", ["host", "stream", "block"])
def test_gpu_ranks_meet_across_hosts_and_learn_of_a_death(start_hosts, spawn, place):
    hosts = start_hosts(2)
    ranks = [
        spawn(GPU_PUPPET, env=launcher_variables(rank, 2, 0, 1) | {"MUSTER_SOCKET": host.socket})
        for rank, host in enumerate(hosts)
    ]
    for reply in results(rank.send("gpu_open", job="j", timeout_ms=30_000) for rank in ranks):
        reply.expect("OK")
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
