"""Which incarnations of a barrier meet across hosts, when jobs and daemons restart."""

import re

import pytest

from harness import wait_until
from harness.cluster import launcher_variables, wait_until_heard
from harness.inspection import notes_folder, saved_states
from harness.puppet import wait_all

SOON = "2s"  # For tests in which a host is lost.


def test_a_restarted_job_does_not_pass_on_the_arrivals_of_the_dead_one(start_hosts, rank_on):
    hosts = start_hosts(2)
    dead = rank_on(hosts, 0, 2)
    dead.ok("arrive")
    wait_until(lambda: hosts[0].barriers()[0]["seats"][0].get("host"))
    dead.kill()
    second = rank_on(hosts, 1, 2)
    waiting = second.send("wait")
    wait_until(lambda: waiting.poll() or hosts[1].barriers()[0]["seats"][1].get("host"))
    assert not waiting.poll(0.3)
    assert rank_on(hosts, 0, 2).ok("wait").release == waiting.expect("OK").release


@pytest.mark.parametrize("is_on_its_way", [False, True])
def test_a_dead_jobs_host_that_joins_late_releases_nobody(
    start_hosts, job_on, rank_on, is_on_its_way
):
    hosts = start_hosts(2)
    if is_on_its_way:  # Over a link that is up, the request is sent while the rank still lives.
        wait_all(job_on(hosts, 2, name="earlier"))
    hosts[0].relay.cut()
    dead = rank_on(hosts, 0, 2)
    dead.ok("arrive")
    hosts[0].wait_for_barrier(name="default", arrived_count=1)
    dead.kill()
    waiting = rank_on(hosts, 1, 2).send("wait")
    wait_until(lambda: hosts[1].barriers(name="default")[0]["seats"][1].get("host"))
    hosts[0].relay.heal()
    if not waiting.poll(0.5):
        fresh = rank_on(hosts, 0, 2).send("wait")
        if waiting.result().code == "MUSTER_OK":
            assert fresh.expect("OK").release == waiting.result().release
            return
    assert is_on_its_way
    waiting.expect("DIED", "host0 had ended")


def test_a_surplus_host_is_not_released_by_the_result_of_others(
    start_hosts, job_on, rank_on, store
):
    def keys(kind):
        return set(re.findall(r"muster:\S+", store.call("KEYS", f"*:{kind}:*")))

    hosts = start_hosts(3)
    ranks = job_on(hosts[:2], 2)
    wait_until_heard(hosts[0], 1)
    wait_until_heard(hosts[1], 0)
    (group,), known = {k for k in keys("group") if k.count(":") == 5}, keys("assignment")
    waiting = rank_on(hosts[1:], 1, 2).send("wait")
    wait_until_heard(hosts[2], 1)
    hosts[2].wait_for_barrier(arrived_count=1)
    # As if it had joined that group, and the answer to its heartbeat were still on its way.
    (assignment,) = keys("assignment") - known
    store.call("HSET", group, assignment.split(":")[-1], "")
    assert not waiting.poll(0.1)
    wait_all(ranks)
    assert not waiting.poll(0.3)


def test_a_host_that_broke_before_it_could_join_still_tells_the_others(start_hosts, job_on):
    hosts = start_hosts(2, lost_after=SOON)
    hosts[0].relay.cut()
    cut_off, other = job_on(hosts, 2)
    wait_until_heard(hosts[1], 1)
    cut_off.call("wait").expect("DIED", "lost the store")
    cut_off.ok("reset")
    waiting = other.send("wait")
    assert not waiting.poll(2.5)  # Longer than lost_after.
    hosts[0].relay.heal()
    wait_until_heard(hosts[0], 0)
    afresh = cut_off.send("wait")
    if waiting.result().code == "MUSTER_OK":  # Both had arrived, so that is no early pass.
        assert not afresh.poll(0.3)
        waiting = other.send("wait")
    waiting.expect("DIED", "host host0 lost the store")
    other.ok("reset")
    assert other.ok("wait").release == afresh.expect("OK").release


def test_a_restarted_daemon_does_not_join_its_own_past(start_hosts, rank_on):
    hosts = start_hosts(2, lost_after=SOON)
    early = {}
    for rank in (0, 2):
        early[rank] = rank_on(hosts, rank, 4)
        wait_until_heard(hosts[0], rank)
    hosts[0].kill()
    for path in notes_folder(hosts[0]).iterdir():  # So the next daemon cannot go on.
        path.unlink()
    hosts[0].start()
    for puppet in early.values():
        puppet.call("wait").expect("DIED", "musterd ended")
    hosts[0].wait_for_barrier(state="broken")
    early[2].ok("reset")
    wait_until_heard(hosts[0], 2)
    early[0].ok("reset")
    late = [rank_on(hosts, rank, 4) for rank in (1, 3)]
    assert wait_all([*early.values(), *late])[0].generation == 1


def test_incarnations_pair_up_in_their_order(start_hosts, job_on):
    hosts = start_hosts(2)
    ranks = job_on(hosts, 2)
    for _ in range(5):
        assert wait_all(ranks)[0].generation == 1
        ranks[0].ok("reset")
        ranks[1].call("wait").expect("LEFT", "generation 2")
        ranks[1].ok("reset")


@pytest.mark.parametrize("restarts", [False, True])
def test_a_host_that_broke_unheard_tells_after_a_long_cut_or_a_restart(
    start_hosts, rank_on, restarts
):
    (far,), (near,) = start_hosts(1, lost_after="1s", host_name="far"), start_hosts(1)
    hosts = [far, near]
    far.relay.cut()
    other = rank_on(hosts, 1, 2)
    waiting = other.send("wait")
    # A rank that goes just after the other has started counts as an earlier job.
    wait_until_heard(near, 1)
    wait_until(lambda: near.barriers()[0]["waited_ms"] > 200)
    cut_off = rank_on(hosts, 0, 2, timeout_ms=100)
    cut_off.ok("abort", reason="gave up")
    cut_off.ok("close")
    if restarts:
        far.restart()
    cut_off.ok("open", job="j")
    assert not waiting.poll(0 if restarts else 1.5)  # Longer than its timeout and lost_after.
    far.relay.heal()
    wait_until_heard(far, 0)
    afresh = cut_off.send("wait")
    waiting.expect(*(("DIED", "musterd ended on host far") if restarts else ("ABORTED", "gave up")))
    other.ok("reset")
    assert other.ok("wait").release == afresh.expect("OK").release
    wait_until(lambda: [state.proxy.is_announced for state in saved_states(far)] == [True])


def test_a_proxy_that_was_saved_too_long_breaks_the_current_generation(start_hosts, job_on):
    hosts = start_hosts(2)
    hosts[1].relay.cut()
    ranks = job_on(hosts, 2)
    hosts[1].stop()
    files = {path: path.read_bytes() for path in notes_folder(hosts[1]).iterdir()}
    hosts[1].resume()
    hosts[1].relay.heal()
    wait_all(ranks)
    wait_all(ranks)
    hosts[1].kill()
    ranks[1].kill()
    for path, data in files.items():  # As if a slow disk had not got to the later writes.
        path.write_bytes(data)
    hosts[1].start()
    ranks[0].call("wait").expect("DIED", "at generation 3", "musterd ended on host host1")


def test_a_late_rank_that_opens_first_after_a_restart_is_no_second_host(
    start_hosts, rank_on, spawn
):
    hosts = start_hosts(2, lost_after=SOON)
    late = spawn(env=launcher_variables(2, 4, 1, 2) | hosts[0].env)
    early = rank_on(hosts, 0, 4)
    wait_until_heard(hosts[0], 0)
    hosts[0].kill()
    early.ok("close")
    hosts[0].restart()
    late.ok("open", job="j")
    wait_until_heard(hosts[0], 2)
    early.ok("open", job="j")
    others = [rank_on(hosts, rank, 4) for rank in (1, 3)]
    assert wait_all([early, late, *others])[0].generation == 1


def test_a_host_whose_joining_the_store_lost_does_not_wait_in_vain(
    start_hosts, job_on, rank_on, store
):
    hosts = start_hosts(2)
    wait_all(job_on(hosts, 2, name="earlier"))  # Brings the links up.
    hosts[0].relay.from_store.clear()
    waiting = rank_on(hosts, 0, 2, timeout_ms=10_000).send("wait")
    wait_until(lambda: store.call("KEYS", "*:assignment:*").startswith("*3"))
    store.call("FLUSHALL")
    hosts[0].relay.heal()
    waiting.expect("DIED", "the store lost its data")
