"""A daemon that restarts under a barrier that spans hosts."""

import random
import signal

import pytest

from harness import results, wait_until
from harness.cluster import wait_until_heard
from harness.inspection import segment_of
from harness.puppet import wait_all


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_only_delays_a_wait(start_hosts, job_on, number):
    hosts = start_hosts(2)
    *early, late = ranks = job_on(hosts, 4)
    wait_all(ranks)
    sums = [rank.send("sum", value=1) for rank in early]
    hosts[1].wait_for_barrier(generation=2, missing=[3])
    for host in hosts:
        host.restart(number)
    hosts[0].wait_for_barrier(generation=2, missing=[3])
    assert not any(each.poll() for each in sums)
    sums.append(late.send("sum", value=10))
    assert [int(reply.expect("OK").out) for reply in results(sums)] == 4 * [13]
    late.kill()
    early[0].call("wait").expect("DIED", "generation 3", "rank 3", "on host host1")


def test_restarts_at_any_moment_break_no_promise(start_hosts, job_on, store, new_ledger):
    hosts = start_hosts(3)
    ranks = job_on(hosts, 5)
    wait_all(ranks)
    ledger, dice = new_ledger(5), random.Random(1)
    runs = [rank.send("run", ledger=ledger, mix_forms=1) for rank in ranks]
    for _ in range(20):
        victims = dice.sample(hosts, dice.randint(1, 3))
        for host in victims:
            host.kill()
        if dice.random() < 0.3:
            store.call("FLUSHALL")
        for host in victims:
            host.start()
        goal = ledger.passed() + 20
        wait_until(lambda goal=goal: ledger.passed() >= goal or any(run.poll() for run in runs))
    ranks.pop().kill()
    for run in runs[:-1]:
        run.expect("DIED", "rank 4")
    assert ledger.breaches() == []


@pytest.mark.parametrize("was_heard", [False, True])
def test_a_restart_before_all_have_opened_only_delays(start_hosts, rank_on, was_heard):
    hosts = start_hosts(2)
    if not was_heard:
        hosts[0].relay.cut()
    first = rank_on(hosts, 0, 4)
    waiting = first.send("wait")
    if was_heard:
        wait_until_heard(hosts[0], 0)
    hosts[0].restart()
    hosts[0].relay.heal()
    release = wait_all([rank_on(hosts, rank, 4) for rank in (1, 2, 3)])[0].release
    assert waiting.expect("OK").release == release


def test_a_new_daemon_knows_who_has_dropped_without_the_store(start_hosts, job_on, store):
    hosts = start_hosts(3, lost_after="2s")
    ranks = job_on(hosts, 4)
    wait_all(ranks)
    for gone in (ranks.pop(3), ranks.pop(2)):
        gone.ok("drop")
        gone.ok("close")
    wait_all(ranks)
    wait_until(lambda: hosts[0].barriers()[0]["seats"][2]["state"] == "left")
    hosts[2].kill()
    hosts[0].kill()
    store.call("FLUSHALL")
    hosts[0].start()
    assert wait_all(ranks)[0].generation == 3
    hosts[1].kill()
    store.call("FLUSHALL")
    hosts[0].restart()
    ranks[0].call("wait").expect("DIED", "host host1 was lost")


def test_a_drop_is_not_lost_while_no_daemon_runs(start_hosts, job_on):
    hosts = start_hosts(2)
    stayer, dropper = ranks = job_on(hosts, 2, timeout_ms=10_000)
    wait_all(ranks)
    hosts[1].kill()
    dropper.ok("drop")
    closing = dropper.send("close")
    assert not closing.poll(0.3)
    hosts[1].start()
    closing.expect("OK")
    assert [stayer.ok("wait").generation for _ in range(2)] == [2, 3]


def test_a_mark_is_found_across_restarts(start_hosts, job_on):
    hosts = start_hosts(2)
    waiter, marker = ranks = job_on(hosts, 2)
    wait_all(ranks)
    waiting = waiter.send("mark_wait", rank=1, label="saved")
    for host in hosts:
        host.restart()
    assert marker.ok("mark", label="saved").stamp == waiting.expect("OK").stamp


def test_a_daemon_that_stays_away_is_named_on_both_sides(start_hosts, job_on):
    hosts = start_hosts(2, lost_after="2s")
    ranks = job_on(hosts, 2)
    wait_all(ranks)
    hosts[1].kill()
    waits = [rank.send("wait") for rank in ranks]
    waits[0].expect("DIED", "host host1 was lost, with rank 1")
    waits[1].expect("DIED", "musterd ended on host host1")
    hosts[1].start()
    hosts[1].wait_for_barrier(state="broken")
    for rank in ranks:
        rank.ok("reset")
    wait_all(ranks)


def test_a_scribbled_group_names_no_other_key(start_hosts, job_on, store):
    hosts = start_hosts(2)
    ranks = job_on(hosts, 2)
    wait_all(ranks)
    (key,) = (k for k in store.call("KEYS", "*:group:*").split() if k.count(":") == 5)
    group = key.rpartition(":")[2].encode()
    hosts[1].kill()
    with segment_of(ranks[1]) as segment:
        at = segment.find(group) + len(group)
        segment[at : at + 6] = b":heard"
    hosts[1].start()
    ranks[1].call("wait").expect("DIED", "could not go on")
    assert "fails" not in hosts[1].log()


def test_an_old_copy_of_the_store_does_not_undo_a_drop(start_hosts, job_on, store):
    hosts = start_hosts(2, lost_after="2s")
    early, dropper, late = job_on(hosts, 3)
    wait_all([early, dropper, late])
    store.call("SAVE")
    dropper.ok("drop")
    dropper.ok("close")
    wait_all([early, late])
    wait_until(lambda: hosts[0].barriers()[0]["seats"][1]["state"] == "left")
    store.restart()
    hosts[0].restart()
    wait_all([early, late])
    waiting = early.send("wait")
    assert not waiting.poll(3)  # Longer than lost_after.
    assert late.ok("wait").release == waiting.expect("OK").release


def test_a_host_that_has_dropped_and_closed_may_restart(start_hosts, job_on):
    hosts = start_hosts(2, lost_after="2s")
    early, dropper, late = ranks = job_on(hosts, 3)
    wait_all(ranks)
    dropper.ok("drop")
    dropper.ok("close")
    wait_until(lambda: hosts[0].barriers()[0]["seats"][1]["state"] == "left")
    hosts[1].restart(signal.SIGTERM)
    waiting = early.send("wait")
    assert not waiting.poll(3)  # Longer than lost_after.
    assert late.ok("wait").release == waiting.expect("OK").release


def test_a_restart_under_a_suspended_job_only_delays(start_hosts, job_on):
    hosts = start_hosts(2, lost_after="2s")
    ranks = job_on(hosts, 2)
    wait_all(ranks)
    waiting = ranks[0].send("wait")
    hosts[0].wait_for_barrier(generation=2, missing=[1])
    for rank in ranks:
        rank.stop()
    hosts[1].restart(signal.SIGTERM)
    assert not waiting.poll(3)  # Longer than lost_after.
    for rank in ranks:
        rank.resume()
    assert ranks[1].ok("wait").release == waiting.expect("OK").release
