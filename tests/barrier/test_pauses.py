"""A pause of the job, a daemon, the store or the disk is lateness. Each wait has its own time."""

import time

import pytest

from harness import one_verdict, program, results, wait_all, wait_until
from harness.cluster import wait_until_heard
from harness.inspection import ALICE, BOB, needs_root, notes_folder, wait_for_no_notes
from harness.wire import Wire


def pause(children, seconds):
    """The time that passes is the fault here."""
    for child in children:
        child.stop()
    time.sleep(seconds)


def test_a_job_that_was_suspended_for_longer_than_its_timeout_goes_on(daemon, open_ranks):
    waiter, other = open_ranks(2, timeout_ms=2000)
    token = waiter.ok("arrive").token
    waiting = waiter.send("await", token=token, thread=1)
    pause([waiter, other], 2.3)
    waiter.resume()
    waiter.call("mark_wait", rank=1, limit_ms=300).expect("PENDING")
    other.resume()
    assert other.ok("wait").release == waiting.expect("OK").release


def test_the_timeout_still_comes_after_a_pause(daemon, open_ranks):
    waiter, _ = open_ranks(2, timeout_ms=500)
    waiting = waiter.send("await", token=waiter.ok("arrive").token)
    pause([waiter], 0.6)
    waiter.resume()
    waiting.expect("TIMEOUT", "rank 1 missing")


def test_one_wait_gets_more_time_and_the_next_does_not(daemon, open_ranks):
    waiter, other = open_ranks(2, timeout_ms=20)
    waiter.ok("set_timeout", timeout_ms=600_000)
    token = waiter.ok("arrive").token
    waiter.call("try_await", token=token, limit_ms=100).expect("PENDING")
    other.ok("wait")
    waiter.ok("await", token=token)
    waiter.ok("set_timeout", timeout_ms=0)
    assert waiter.ok("info").timeout_ms == 20
    waiter.call("wait").expect("TIMEOUT", "after 20 ms")


def test_a_wait_that_is_under_way_follows_a_new_timeout(daemon, open_ranks):
    ranks = open_ranks(2)
    waiting = ranks[0].send("wait", thread=1)
    daemon.wait_for_barrier(missing=[1])
    ranks[0].ok("set_timeout", timeout_ms=30)
    one_verdict(ranks, [waiting], "TIMEOUT", "after 30 ms")


@pytest.fixture
def default_hosts(store, start_daemon):
    """Two, with nothing set but the store's address."""
    keys = [{"address": str(store.socket), "host_name": f"host{index}"} for index in range(2)]
    return [start_daemon({"store": each}) for each in keys]


@pytest.mark.parametrize("who", ["a daemon", "all daemons", "the store"])
def test_a_pause_of_six_seconds_breaks_nothing_across_hosts(default_hosts, store, job_on, who):
    hosts = default_hosts
    ranks = job_on(hosts, 4)
    wait_all(ranks)
    paused = {"a daemon": hosts[1:], "all daemons": hosts, "the store": [store]}[who]
    waits = [rank.send("wait") for rank in ranks[:3]]
    pause(paused, 6)
    for child in paused:
        child.resume()
    assert {reply.code for reply in results([*waits, ranks[3].send("wait")])} == {"MUSTER_OK"}
    ranks[3].kill()
    ranks[0].send("wait").result(timeout=20).expect("DIED", "rank 3")  # Before any silence counts.


def test_hosts_that_all_paused_for_longer_than_lost_after_go_on(start_hosts, job_on):
    hosts = start_hosts(2, lost_after="2s")
    ranks = job_on(hosts, 2)
    wait_all(ranks)
    wait_until_heard(hosts[0], 1)
    waiting = ranks[0].send("wait")
    pause([*hosts, *ranks], 2.5)
    for child in [*hosts, *ranks]:
        child.resume()
    assert ranks[1].ok("wait").release == waiting.expect("OK").release


@needs_root
@pytest.mark.no_asan("the stand-in for the disk would have to load before it")
def test_one_users_files_on_a_stuck_disk_hold_up_nobody_else(start_daemon, folder, monkeypatch):
    gate = folder / "gate"
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(program("slow_disk.so")))
        patch.setenv("SLOW_DISK_GATE", str(gate))
        daemon = start_daemon()
    seats = [Wire(daemon.socket, ALICE) for _ in range(200)]
    for name, seat in enumerate(seats):
        seat.open(name=str(name)).expect("OK")
    gate.touch()
    for seat in seats:
        seat.close()
    try:
        with Wire(daemon.socket, BOB) as bob:
            bob.open().expect("OK")
            wait_until(lambda: [barrier["uid"] for barrier in daemon.barriers()] == [BOB])
            assert len(list(notes_folder(daemon).iterdir())) == 201
    finally:
        gate.unlink()
    wait_for_no_notes(daemon)


@pytest.mark.no_asan("it only takes time")
@pytest.mark.no_tsan("it only takes time")
def test_an_open_outlasts_a_pause_of_the_daemon(daemon, spawn):
    early, late = spawn(), spawn()
    early.ok("open", rank=0, ranks=2)
    daemon.stop()
    opening = late.send("open", rank=1, ranks=2)
    time.sleep(10.5)  # The time that passes is the fault here.
    daemon.resume()
    opening.expect("OK")
    wait_all([early, late])
