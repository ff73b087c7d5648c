"""Ranks in containers, which see the socket's folder and none of the host's processes."""

from harness import wait_all, wait_until
from harness.inspection import barriers
from harness.namespace import in_namespace


def test_ranks_of_two_containers_meet_and_see_a_death_across_a_restart(daemon, spawn, monkeypatch):
    setup = f"mount -t tmpfs none /run; mkdir /run/muster; mount --bind {daemon.folder} /run/muster"
    setup += "; mount -o remount,bind,ro /run/muster; mount -t tmpfs none /dev/shm"
    container = in_namespace(setup, "--pid", "--ipc", "--net", "--kill-child", "--mount-proc")
    monkeypatch.delenv("MUSTER_SOCKET")
    ranks = [spawn(prefix=container) for _ in range(2)]
    ranks[0].ok("open", job="j", rank=0, ranks=2)
    daemon.restart()
    ranks[1].ok("open", job="j", rank=1, ranks=2)
    wait_all(ranks)

    pids = {seat.pid for seat in barriers(daemon)[0].seats}
    assert len(pids) == 2 and 1 not in pids, "each is pid 1 inside, and the host's pids are shown"
    wait = ranks[0].send("wait")
    daemon.wait_for_barrier(missing=[1])
    ranks[1].kill()
    wait.expect("DIED", f"rank 1 (pid {barriers(daemon)[0].seats[1].pid})")
    wait_until(lambda: barriers(daemon)[0].seats[1].state == "DEAD")
