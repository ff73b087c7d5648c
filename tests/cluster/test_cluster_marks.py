"""Marks of ranks on other hosts: where they are shown, and waits for them."""

import time

import pytest

from harness import results, wait_until
from harness.cluster import launcher_variables
from harness.incidents import wait_for_incidents
from harness.puppet import wait_all


def test_why_tells_where_a_far_rank_was_last_seen_also_in_an_incident(start_hosts, job_on):
    hosts = start_hosts(2, lost_after="5s")
    waiter, late = job_on(hosts, 2)
    wait_all([waiter, late])
    late.ok("mark", label="loading", file="data.c", line=7)
    waiting = waiter.send("wait", label="step")
    place = 'last seen at "loading" at data.c:7'
    wait_until(lambda: place in hosts[0].cli("why").stdout)
    wait_until(lambda: hosts[1].barriers()[0]["seats"][0]["label"] == "step")
    late.kill()
    waiting.expect("DIED")
    (incident,) = wait_for_incidents(hosts[0])
    assert place in hosts[0].cli("why", "--incident", str(incident)).stdout


def test_a_wait_gives_far_marks_in_order_whether_made_before_or_during(start_hosts, job_on):
    waiter, marker = job_on(start_hosts(2), 2)
    ahead = marker.ok("merge", stamp=int(marker.ok("mark", label="other").stamp) + 30 * 10**9)
    label = " 7 a?! é"
    stamps = [marker.ok("mark", label=label).stamp for _ in range(3)]
    after = 0
    for stamp in stamps:
        point = waiter.ok("mark_wait", rank=1, label=label, after=after)
        assert (point.stamp, point.rank, point.is_overrun) == (stamp, 1, 0)
        after = stamp
    assert int(waiter.ok("mark").stamp) > int(after) > int(ahead.stamp)

    waiter.call("mark_wait", rank=1, label=label, after=after, limit_ms=100).expect("PENDING")
    waiter.ok("watch_open", rank=1, label=label, after=after)
    waiting = waiter.send("mark_wait", rank=1, label=label, after=after)
    marker.ok("mark", label="other")
    assert not waiting.poll(0.1)
    stamp = marker.ok("mark", label=label).stamp
    assert waiting.expect("OK").stamp == waiter.ok("watch_read").stamp == stamp


def test_a_caller_that_only_tests_gets_the_mark_in_the_end(start_hosts, job_on):
    waiter, marker = job_on(start_hosts(2), 2)
    stamp = marker.ok("mark", label="x").stamp
    wait_until(lambda: waiter.call("mark_wait", rank=1, label="x", limit_ms=0).stamp == stamp)


def test_a_wait_for_any_rank_gives_the_earliest_of_all_hosts(start_hosts, job_on):
    ranks = job_on(start_hosts(3), 5)
    wait_all(ranks)
    after = 0
    for rank, stamp in [(r, ranks[r].ok("mark", label="x").stamp) for r in (4, 0, 2, 3, 1)]:
        point = ranks[0].ok("mark_wait", label="x", after=after)
        assert (point.rank, point.stamp) == (rank, stamp)
        after = stamp
    waiting = ranks[0].send("mark_wait", label="x", after=after)
    for rank in (3, 1, 2):
        ranks[rank].ok("close")
    assert not waiting.poll(0.2)
    ranks[4].kill()
    waiting.expect("DIED", "all other ranks")


@pytest.mark.parametrize(("end", "code"), [("kill", "DIED"), ("close", "LEFT")])
def test_far_marks_outlast_their_rank_and_then_its_end_is_told(start_hosts, job_on, end, code):
    hosts = start_hosts(3)
    waiter, marker, silent = ranks = job_on(hosts, 3)
    wait_all(ranks)
    stamp = marker.ok("mark", label="saved").stamp
    for rank in (marker, silent):
        rank.kill() if end == "kill" else rank.ok("close")
    wait_until(lambda: not hosts[1].barriers() and not hosts[2].barriers())
    waiter.call("mark_wait", rank=2, label="saved").expect(code, "rank 2", "without making")
    waiter.call("mark_wait", rank=0, label="saved", limit_ms=100).expect("PENDING")
    assert waiter.ok("mark_wait", rank=1, label="saved").stamp == stamp
    waiter.call("mark_wait", rank=1, after=stamp).expect(code, "rank 1", "without making")
    waiter.ok("check")


def test_a_slow_starter_finds_the_marks_of_a_host_that_has_finished(start_hosts, rank_on, spawn):
    hosts = start_hosts(2, lost_after="5s")
    slow = spawn(env=launcher_variables(0, 2, 0, 1) | hosts[0].env)
    marker = rank_on(hosts, 1, 2)
    stamp = marker.ok("mark", label="ready").stamp
    marker.call("mark_wait", rank=0, limit_ms=500).expect("PENDING")  # Longer than a heartbeat.
    marker.ok("close")
    wait_until(lambda: not hosts[1].barriers())
    time.sleep(0.2)  # Nothing shows that its daemon has stayed for the others.
    slow.ok("open", job="j")
    assert slow.ok("mark_wait", rank=1, label="ready").stamp == stamp


def test_a_connection_for_news_that_has_gone_silent_is_made_anew(start_hosts, job_on):
    hosts = start_hosts(2, lost_after="4s")
    waiter, marker = ranks = job_on(hosts, 2)
    wait_all(ranks)
    hosts[0].relay.forget_newest()
    stamp = marker.ok("mark", label="x").stamp
    assert waiter.ok("mark_wait", rank=1, label="x").stamp == stamp


def test_an_overwritten_far_mark_is_not_waited_for(start_hosts, job_on):
    waiter, marker = job_on(start_hosts(2), 2)
    stamp = marker.ok("mark", label="rare").stamp
    marker.ok("mark", label="often", count=600)
    loss = waiter.call("mark_wait", rank=1, label="rare").expect("LIMIT", "rank 1", "overwritten")
    assert int(loss.stamp) >= int(stamp)


def test_a_wait_for_a_mark_survives_the_store_and_ends_with_a_lost_host(start_hosts, job_on, store):
    hosts = start_hosts(2, lost_after="3s")
    waiter, marker = ranks = job_on(hosts, 2)
    wait_all(ranks)
    waiting = waiter.send("mark_wait", rank=1, label="x")
    assert not waiting.poll(0.1)
    store.kill()
    stamp = marker.ok("mark", label="x").stamp
    store.start()
    assert waiting.expect("OK").stamp == stamp

    hosts[1].relay.cut()
    waiter.call("mark_wait", rank=1, label="y").expect("DIED", "cannot be asked for")
    waiter.ok("check")
    waiting = waiter.send("mark_wait", label="z")
    hosts[0].kill()
    waiting.expect("DIED", "cannot be asked for")


def test_a_verdict_from_afar_ends_a_wait_for_a_mark(start_hosts, job_on):
    waiter, other = job_on(start_hosts(2), 2)
    waiting = waiter.send("mark_wait", rank=1, label="x")
    other.ok("abort", reason="enough")
    waiting.expect("ABORTED", "enough")


def test_a_rank_with_too_many_far_waits_at_once_is_told(start_hosts, job_on):
    waiter, _ = job_on(start_hosts(2), 2)

    def refusals():
        tests = [waiter.send("mark_wait", rank=1, label=f"m{n}", limit_ms=0) for n in range(65)]
        return [reply for reply in results(tests) if reply.code != "MUSTER_PENDING"]

    (refused,) = wait_until(refusals)
    refused.expect("UNSUPPORTED", "64 different marks")
    wait_until(lambda: waiter.call("mark_wait", rank=1, limit_ms=0).code == "MUSTER_PENDING")
