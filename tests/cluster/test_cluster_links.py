"""Hosts in network namespaces, whose links drop and delay packets and whose clocks are off."""

import re
import time

import pytest

from harness import one_verdict, results, wait_all, wait_until
from harness.site import clocks_can_be_set

SOON, NEVER = "2s", "30s"  # Values of lost_after.


@pytest.fixture
def job(site, spawn):
    """job(**keys) gives ranks 0 and 2 on host0, and 1 and 3 on host1, past generation 1."""

    def start(**keys):
        hosts = site.add_hosts(2, **keys)
        ranks = [spawn(**hosts[r % 2].rank_options(r, 4, r // 2, 2)) for r in range(4)]
        for rank in ranks:
            rank.ok("open", job="j")
        wait_all(ranks)
        return ranks

    return start


@pytest.fixture
def delay(site):
    if not site.delay_is_possible():
        pytest.skip("needs /dev/net/tun")


def start_runs(ranks, ledger):
    runs = [rank.send("run", ledger=ledger, mix_forms=1) for rank in ranks]
    wait_until(lambda: ledger.passed() >= 20 or any(run.poll() for run in runs))
    return runs


def assert_stays_broken(ranks, runs):
    for rank, run in zip(ranks, runs, strict=True):
        rank.call("wait").expect("DIED", run.result().error)


@pytest.mark.parametrize("way", ["both", "in", "out"])
def test_a_partition_is_named_on_both_sides_and_a_reset_mends_it(site, job, new_ledger, way):
    ranks, ledger = job(lost_after=SOON), new_ledger(4)
    runs = start_runs(ranks, ledger)
    site.hosts[1].node.cut(way)
    one_verdict(ranks[::2], runs[::2], "DIED", "host host1 was lost, with ranks 1,3")
    one_verdict(ranks[1::2], runs[1::2], "DIED", "host host1 lost the store", "does not answer")
    assert ledger.breaches() == []
    site.hosts[1].node.heal()
    wait_until(lambda: "works again" in site.hosts[1].log())
    assert_stays_broken(ranks, runs)
    for rank in ranks:
        rank.ok("reset")
    assert wait_all(ranks)[0].generation == 1


def test_a_host_that_is_not_heard_holds_everyone_back_until_its_link_heals(site, job):
    ranks = job(lost_after=NEVER)
    site.hosts[1].node.cut("out")
    waits = [rank.send("wait") for rank in ranks]
    assert not waits[0].poll(0.3) and not any(wait.poll() for wait in waits)
    site.hosts[1].node.heal()
    replies = [reply.expect("OK") for reply in results(waits)]
    assert {int(r.release) for r in replies} == {max(int(r.arrival) for r in replies)}


def test_a_host_that_hears_nothing_gets_the_release_that_a_failover_lost(site, job):
    ranks = job(lost_after="10s")
    site.replicate().node.cut()
    deaf = [rank.send("wait") for rank in ranks[1::2]]
    site.hosts[0].wait_for_barrier(generation=2, missing=[0, 2])
    site.hosts[1].node.cut("in")
    release = wait_all(ranks[::2])[0].release
    assert site.fail_over(), "the replica was not behind"
    ahead = [rank.send("wait") for rank in ranks[::2]]
    site.hosts[1].node.heal()
    assert {wait.expect("OK").release for wait in deaf} == {release}
    assert not ahead[0].poll(0.1)
    assert wait_all(ranks[1::2])[0].release == ahead[0].expect("OK").release


def test_hosts_that_follow_two_primaries_lose_each_other(site, job, new_ledger):
    ranks, ledger = job(lost_after=SOON), new_ledger(4)
    site.replicate()
    runs = start_runs(ranks, ledger)
    site.split(site.hosts[1])
    one_verdict(ranks[::2], runs[::2], "DIED", "host host1 was lost")
    one_verdict(ranks[1::2], runs[1::2], "DIED", "host host0 was lost")
    assert ledger.breaches() == []
    site.hosts[1].node.heal()
    assert_stays_broken(ranks, runs)


def test_a_connection_that_the_store_closed_is_made_anew_at_once(site, job):
    ranks = job(lost_after="5m")  # To give up on it for its silence would outlast the test.
    site.store.call("CLIENT", "KILL", "TYPE", "normal")
    assert wait_all(ranks)[0].generation == 2


def test_a_slow_link_that_reorders_packets_only_delays(site, delay, job, new_ledger):
    ranks, ledger = job(lost_after=NEVER), new_ledger(4)
    site.hosts[1].node.delay(0.005, jitter=0.01)
    started = time.monotonic()
    for reply in results(rank.send("run", ledger=ledger, generations=20) for rank in ranks):
        reply.expect("OK")
    assert time.monotonic() - started > 20 * 2 * 0.005, "the link is not slow"
    assert (ledger.passed(), ledger.breaches()) == (20, [])


def test_a_skewed_clock_is_told_from_a_slow_link(site, delay, job, new_ledger):
    if not clocks_can_be_set():
        pytest.skip("needs a libfaketime that the daemon can load")
    ranks = job(has_own_clock=True, lost_after="10s", max_clock_skew="10ms")
    near, far = site.hosts

    def far_seat():
        return near.barriers()[0]["seats"][1]

    far.node.delay(0.04)
    assert (
        wait_until(lambda: (s := far_seat())["clock_error_ns"] >= 0.04e9 and s)["clock_skew_ns"]
        == 0
    )
    assert "clock of host" not in near.log()

    far.set_clock(-30)
    for rank in ranks[1::2]:
        rank.ok("clock", offset_ns=-30 * 10**9)
    seat = wait_until(lambda: (s := far_seat())["clock_skew_ns"] and s)
    assert abs(seat["clock_skew_ns"] + 30e9) <= seat["clock_error_ns"]
    for host in site.hosts:
        wait_until(lambda host=host: re.search("clock of host host1 is .* behind", host.log()))

    ledger = new_ledger(4)
    for reply in results(rank.send("run", ledger=ledger, generations=4) for rank in ranks):
        reply.expect("OK")
    assert ledger.breaches() == []


def test_a_store_that_goes_back_to_an_opening_lets_nobody_pass_on_its_arrivals(site, spawn):
    hosts = site.add_hosts(2, lost_after=SOON)
    first, second = ranks = [spawn(**hosts[r].rank_options(r, 2, 0, 1)) for r in range(2)]
    first.ok("open", job="j")
    waiting = first.send("wait")
    wait_until(lambda: hosts[0].barriers()[0]["seats"][0].get("host"))
    site.store.call("SAVE")  # Here the first host has arrived, and waits for another to join.
    second.ok("open", job="j")
    assert second.ok("wait").release == waiting.expect("OK").release
    wait_all(ranks)
    site.store.kill()
    first.call("wait").expect("DIED", "lost the store")
    second.ok("close")
    site.store.start()
    second.ok("open", job="j", timeout_ms=3000)
    assert second.call("wait").code in ("MUSTER_E_DIED", "MUSTER_E_MISMATCH", "MUSTER_E_TIMEOUT")


def test_a_store_that_starts_to_refuse_a_command_stops_nothing(start_hosts, job_on, store):
    hosts = start_hosts(2)
    ranks = job_on(hosts, 2)
    for _ in range(2):
        wait_all(ranks)
    hosts[0].relay.to_store.clear()
    waiting = ranks[0].send("wait")
    assert not waiting.poll(0.4)  # The relay holds the arrival, and a heartbeat behind it.
    store.call("ACL", "SETUSER", "default", "-client")
    hosts[0].relay.heal()
    assert ranks[1].ok("wait").release == waiting.expect("OK").release
    assert hosts[0].is_alive()
