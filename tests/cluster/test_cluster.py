"""One barrier on several hosts, with real daemons and a real store."""

import json
import os
import random
import re
import struct
import subprocess
import time

import pytest

from harness import DEADLINE_S, results, wait_until
from harness.build import MUSTERD, ROOT, program
from harness.cluster import launcher_variables, wait_until_heard
from harness.inspection import segment_of
from harness.puppet import one_verdict, wait_all
from harness.site import FAKETIME, clocks_can_be_set

SOON = "2s"  # For tests in which a host is lost.
DEVICE_ERROR_OFFSET, EVEN_SLOT = 256 + 52, slice(768, 768 + 64)  # Of the first seat, of two.
SECOND_MUTEX_OFFSET = 256 + 64
TIMEOUT_ERROR = 1 << 30 | 2


def test_nobody_passes_before_the_last_rank_and_all_get_the_largest_stamp(start_hosts, job_on):
    hosts = start_hosts(3)
    ranks = job_on(hosts, 5)
    assert [(i.rank, i.ranks) for i in (r.ok("info") for r in ranks)] == [(r, 5) for r in range(5)]
    ranks[1].ok("merge", stamp=time.time_ns() + 50 * 10**9)
    last_release = 0
    for generation, late in enumerate((4, 2), 1):
        waits = [r.send("wait", label="step") for r in ranks if r is not ranks[late]]
        for host in hosts:
            host.wait_for_barrier(generation=generation, total_count=5, missing=[late])
        assert not any(wait.poll() for wait in waits)
        replies = [r.expect("OK") for r in results([*waits, ranks[late].send("wait")])]
        arrivals = [int(r.arrival) for r in replies]
        assert {int(r.release) for r in replies} == {max(arrivals)}
        assert min(arrivals) > last_release
        last_release = max(arrivals)
    assert last_release > time.time_ns()


def test_status_and_why_show_the_whole_job(start_hosts, job_on):
    hosts = start_hosts(2)
    ranks = job_on(hosts, 4)
    wait_all(ranks)
    for rank in ranks[:3]:
        rank.send("wait")
    status = hosts[0].wait_for_barrier(generation=2, arrived_count=3, missing=[3])
    seats = [(seat["host"], seat["pid"]) for seat in status["seats"]]
    assert seats == [(f"host{r % 2}", rank.pid) for r, rank in enumerate(ranks)]
    wait_until(lambda: f"pid {ranks[3].pid} on host host1" in hosts[0].cli("why").stdout)


@pytest.mark.parametrize(
    ("end", "code", "verb"), [("kill", "DIED", "died"), ("close", "LEFT", "closed it")]
)
def test_a_rank_that_goes_is_named_on_every_host(start_hosts, job_on, end, code, verb):
    hosts = start_hosts(2)
    *others, last = job_on(hosts, 4)
    wait_all([*others, last])
    waits = [rank.send("wait") for rank in others]
    for host in hosts:
        host.wait_for_barrier(generation=2, missing=[3])
    last.kill() if end == "kill" else last.ok("close")
    verdict = one_verdict(others, waits, code, f"rank 3 (pid {last.pid}) {verb} on host host1")
    assert (verdict.generation, verdict.missing) == (2, [3])


def test_a_rank_that_arrived_and_went_fails_only_the_next_generation(start_hosts, job_on):
    hosts = start_hosts(2)
    stayer, goer = job_on(hosts, 2)
    wait_all([stayer, goer])
    goer.ok("arrive")
    goer.kill()
    wait_until(lambda: not hosts[1].barriers())
    stayer.ok("wait")
    stayer.call("wait").expect("DIED", "generation 3", "rank 1")


def test_a_timeout_names_the_ranks_of_a_host_that_never_came(start_hosts, rank_on):
    hosts = start_hosts(2)
    ranks = [rank_on(hosts, rank, 4, timeout_ms=300) for rank in (0, 2)]
    one_verdict(ranks, [r.send("wait") for r in ranks], "TIMEOUT", "ranks 1,3 missing")


def test_an_abort_reaches_other_hosts_and_a_reset_starts_afresh(start_hosts, job_on):
    ranks = job_on(start_hosts(2), 4)
    wait_all(ranks)
    waiting = ranks[0].send("wait")
    ranks[3].ok("abort", reason="bad loss")
    waiting.expect("ABORTED", 'by rank 3: "bad loss"')
    for rank in ranks:
        rank.ok("reset")
    assert wait_all(ranks)[0].generation == 1


def test_labels_must_agree_across_hosts(start_hosts, job_on):
    ranks = job_on(start_hosts(3), 3)
    waits = [
        r.send("wait", label=label) for r, label in zip(ranks, ("a b", None, "é]]"), strict=True)
    ]
    one_verdict(ranks, waits, "MISMATCH", 'rank 0 said "a b", rank 2 said "é]]"')


@pytest.mark.parametrize(("other", "arguments"), [("wait", {"file": "train.c"}), ("max", {})])
def test_calls_must_agree_across_hosts(start_hosts, job_on, other, arguments):
    ranks = job_on(start_hosts(2), 2)
    waits = [ranks[0].send("min", value=42), ranks[1].send(other, **arguments)]
    for reply in results(waits):
        reply.expect(
            "MISMATCH", "rank 0 called muster_min at ", f"rank 1 called muster_{other} at "
        )


def test_hosts_must_agree_on_the_size(start_hosts, rank_on):
    hosts = start_hosts(2)
    ranks = [rank_on(hosts, 0, 2), rank_on(hosts, 1, 3)]
    for wait in [rank.send("wait") for rank in ranks]:
        wait.expect("MISMATCH", "disagree on the number of ranks")


def test_the_others_go_on_without_a_host_whose_ranks_dropped(start_hosts, job_on, store):
    ranks = job_on(start_hosts(3), 3)
    wait_all(ranks)
    ranks[1].ok("drop")
    ranks.pop(1).kill()
    wait_all(ranks)
    store.call("FLUSHALL")
    assert wait_all(ranks)[0].generation == 3


@pytest.mark.parametrize("values", [(5, -7, 2**62, 2**62 + 1), (0, 0, 0, 1), (-3, -3, -3, -3)])
def test_reductions_cross_hosts(start_hosts, job_on, values):
    ranks = job_on(start_hosts(3), 4)
    expected = {
        "sum": (sum(values) + 2**63) % 2**64 - 2**63,
        "min": min(values),
        "max": max(values),
    }
    expected |= {"any": any(values), "all": all(values), "match_all": len(set(values)) == 1}
    for command, answer in expected.items():
        key = {"any": "vote", "all": "vote", "match_all": "word"}.get(command, "value")
        given = [{"vote": v != 0, "word": v % 2**64, "value": v}[key] for v in values]
        replies = results(r.send(command, **{key: v}) for r, v in zip(ranks, given, strict=True))
        assert [int(reply.expect("OK").out) for reply in replies] == 4 * [answer], command


def test_what_does_not_cross_hosts_is_refused_and_breaks_nothing(start_hosts, job_on):
    ranks = job_on(start_hosts(2), 2)
    wait_all(ranks)
    for command in (
        "exchange",
        "broadcast",
        "shuffle_up",
        "ballot",
        "arrivals",
    ):
        ranks[0].call(command).expect("UNSUPPORTED", "do not cross hosts")
    ranks[0].call("reset", ranks=3).expect("UNSUPPORTED")
    ranks[0].call("open", h=1, job="j", channels=2).expect("UNSUPPORTED", "channels")
    assert wait_all(ranks)[0].generation == 2


def test_a_host_whose_ranks_dropped_and_closed_is_not_lost(start_hosts, rank_on):
    hosts = start_hosts(3, lost_after=SOON)
    dropper = rank_on(hosts, 0, 3, timeout_ms=100)
    prompt, slow = (rank_on(hosts, rank, 3) for rank in (1, 2))
    for rank in (1, 2):
        wait_until_heard(hosts[0], rank)
    dropper.ok("drop")
    dropper.ok("close")
    waiting = prompt.send("wait")
    assert not waiting.poll(2.5)  # Longer than its timeout and lost_after together.
    assert slow.ok("wait").release == waiting.expect("OK").release


def test_a_host_whose_daemon_ends_right_after_its_drop_is_not_lost(start_hosts, job_on):
    (far,) = start_hosts(1, lost_after="5m", host_name="far")  # No heartbeat is due meanwhile.
    dropper, prompt, slow = ranks = job_on([far, *start_hosts(2, lost_after=SOON)], 3)
    wait_all(ranks)
    dropper.ok("drop")
    wait_all([prompt, slow])
    far.kill()
    waiting = prompt.send("wait")
    assert not waiting.poll(2.5)  # Longer than lost_after.
    assert slow.ok("wait").release == waiting.expect("OK").release


def test_a_daemon_is_not_idle_while_other_hosts_need_it(start_hosts, job_on):
    hosts = start_hosts(2, lost_after=SOON)
    hosts[1].command += ["--exit-when-idle", "1s"]
    hosts[1].restart()
    slow, marker = ranks = job_on(hosts, 2)
    wait_all(ranks)
    stamp = marker.ok("mark", label="saved").stamp
    marker.kill()
    slow.call("mark_wait", rank=0, limit_ms=1500).expect("PENDING")
    assert slow.ok("mark_wait", rank=1, label="saved").stamp == stamp
    slow.ok("close")
    assert hosts[1].process.wait(DEADLINE_S) == 0


def test_barriers_that_all_have_left_in_mid_wait_do_not_use_up_the_limit(start_hosts, job_on):
    early, absent = ranks = job_on(start_hosts(2, lost_after="5s"), 2)
    for _ in range(260):
        wait_all(ranks)
        early.ok("arrive")
        early.ok("reset")
        absent.ok("reset")


@pytest.mark.no_asan("the stand-in for the resolver would have to load before it")
def test_a_silent_name_server_counts_as_a_lost_store(start_hosts, spawn, monkeypatch, cleanup):
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(program("stuck_lookup.so")))
        (host,) = start_hosts(1, lost_after="500ms")
    cleanup.callback(host.kill)
    rank = spawn(env=launcher_variables(0, 2, 0, 1) | {"MUSTER_SOCKET": host.socket})
    rank.ok("open", job="j", timeout_ms=10_000)
    rank.call("wait").expect("DIED", "lost the store", "its name")


def test_a_lost_host_is_named_over_a_slow_link(start_hosts, job_on):
    hosts = start_hosts(2, lost_after="4s")
    ranks = job_on(hosts, 2, timeout_ms=20_000)
    wait_all(ranks)
    hosts[0].relay.from_store.wait = lambda: time.sleep(0.82)  # Just over five heartbeats.
    hosts[1].relay.cut()
    ranks[0].call("wait").expect("DIED", "host host1 was lost")


def test_a_cut_link_is_named_on_both_sides(start_hosts, job_on):
    hosts = start_hosts(2, lost_after=SOON)
    ranks = job_on(hosts, 4)
    wait_all(ranks)
    hosts[1].relay.cut()
    waits = [rank.send("wait") for rank in ranks]
    one_verdict(ranks[::2], waits[::2], "DIED", "host host1 was lost, with ranks 1,3")
    one_verdict(ranks[1::2], waits[1::2], "DIED", "host host1 lost the store")


def test_the_next_arrival_releases_a_host_whose_result_the_store_lost(start_hosts, job_on, store):
    hosts = start_hosts(2)
    ahead, behind = job_on(hosts, 2)
    wait_all([ahead, behind])
    hosts[1].relay.from_store.clear()
    waiting = behind.send("wait")
    release = ahead.ok("wait").release
    store.call("FLUSHALL")
    hosts[1].relay.reset()
    next_wait = ahead.send("wait")
    hosts[1].relay.heal()
    assert waiting.expect("OK").release == release
    assert not next_wait.poll()
    assert behind.ok("wait").release == next_wait.expect("OK").release


def test_a_host_submits_nothing_beyond_its_own_verdict(start_hosts, job_on):
    """A kernel can arrive at the generation after a device error. Here the test is its agent."""
    hosts = start_hosts(2)
    waiter, failed = job_on(hosts, 2)
    wait_all([waiter, failed])
    waiting = waiter.send("wait")
    hosts[1].wait_for_barrier(generation=2, missing=[1])
    hosts[1].stop()
    failed.ok("arrive")
    with segment_of(failed) as segment:
        arrival, segment[EVEN_SLOT] = segment[EVEN_SLOT], bytes(64)  # It lands after the verdict.
        struct.pack_into("<I", segment, DEVICE_ERROR_OFFSET, TIMEOUT_ERROR)
        failed.call("check").expect("TIMEOUT", "generation 1")
        segment[EVEN_SLOT] = arrival
    hosts[1].resume()
    waiting.expect("TIMEOUT", "generation 1")


def test_a_seat_that_was_taken_meanwhile_is_reported_by_its_rank(start_hosts, rank_on, spawn):
    """Seat 1 is rank 2's. Its mutex is spoilt but for the futex, so the daemon finds it free."""
    hosts = start_hosts(2)
    first = rank_on(hosts, 0, 4)
    with segment_of(first) as segment:
        struct.pack_into("36s", segment, SECOND_MUTEX_OFFSET + 4, b"\xff" * 36)
    late = spawn(env=launcher_variables(2, 4, 1, 2) | {"MUSTER_SOCKET": hosts[0].socket})
    late.call("open", job="j").expect("TAKEN", "rank 2 of j/default was taken meanwhile")


def test_a_share_that_comes_again_counts_once(start_hosts, job_on):
    hosts = start_hosts(3, lost_after="5s")
    ranks = job_on(hosts, 3)
    wait_all(ranks)
    waits = [rank.send("wait") for rank in ranks[:2]]
    hosts[2].wait_for_barrier(generation=2, missing=[2])
    hosts[0].relay.reset()
    wait_until(lambda: "works again" in hosts[0].log())
    assert not waits[0].poll(0.3)
    assert {wait.expect("OK").generation for wait in [*waits, ranks[2].send("wait")]} == {2}


def test_no_fault_of_the_store_or_its_links_breaks_a_promise(
    start_hosts, job_on, store, new_ledger
):
    hosts = start_hosts(3)
    ranks = job_on(hosts, 5)
    wait_all(ranks)
    ledger = new_ledger(5)
    runs = [rank.send("run", ledger=ledger, mix_forms=1, jitter_ns=200_000) for rank in ranks]
    faults = [lambda: store.call("FLUSHALL"), lambda: store.call("SCRIPT", "FLUSH")]
    faults += [lambda: store.call("SAVE"), store.restart]  # Together, a failover that loses writes.
    faults += [host.relay.reset for host in hosts]
    for fault in random.Random(1).sample(2 * faults, 2 * len(faults)):
        fault()
        goal = ledger.passed() + 20
        wait_until(lambda goal=goal: ledger.passed() >= goal or any(run.poll() for run in runs))
    ranks.pop().kill()
    for run in runs[:-1]:
        run.expect("DIED", "rank 4")
    assert ledger.breaches() == []


def test_a_clock_that_is_off_is_reported_with_its_host(start_hosts, start_daemon, job_on, store):
    if not clocks_can_be_set():
        pytest.skip("needs a libfaketime that the daemon can load")
    slow = {"LD_PRELOAD": str(FAKETIME), "FAKETIME": "-30", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    keys = {"address": str(store.socket), "host_name": "slow"}
    hosts = [*start_hosts(1, lost_after="5s"), start_daemon({"store": keys}, env=os.environ | slow)]
    wait_all(job_on(hosts, 2))
    wait_until(lambda: "the clock of host slow is" in hosts[0].log())
    assert "behind" in hosts[0].log()
    skews = [seat["clock_skew_ns"] / 1e9 for seat in hosts[0].barriers()[0]["seats"]]
    assert skews == [0, pytest.approx(-30, abs=5)]


def test_every_key_expires_and_shares_the_barriers_slot(start_hosts, job_on, store):
    wait_all(job_on(start_hosts(2), 2))
    keys = [line for line in store.call("KEYS", "*").split() if line.startswith("muster")]
    assert len({key.split("}")[0] for key in keys}) == 1
    assert all(int(store.call("PTTL", key)[1:]) > 0 for key in keys)


def test_a_password_and_the_manuals_rights_are_enough(start_hosts, job_on, store, folder):
    manual = (ROOT / "docs/reference/hosts.md").read_text()
    rights = re.search(r"^ACL SETUSER muster on \S+ (.*?)^```", manual, re.M | re.S)[1].split()
    assert store.call("ACL", "SETUSER", "muster", "on", ">open sesame", *rights).startswith("+OK")
    store.call("ACL", "LOG", "RESET")
    password = folder / "password"
    password.write_text("wrong\n")
    hosts = start_hosts(2, user="muster", password_file=str(password), lost_after=SOON)
    job_on(hosts, 2, name="refused")[0].call("wait").expect("DIED", "lost the store", "WRONGPASS")
    password.write_text("open sesame\n")
    ranks = job_on(hosts, 2)
    wait_all(ranks)
    ranks[1].ok("mark", label="saved")
    ranks[0].ok("mark_wait", rank=1, label="saved", limit_ms=60_000)
    assert "does not answer" not in hosts[0].cli("history", "j").stdout
    assert "and runs scripts" in hosts[0].cli("doctor", "--host").stdout
    ranks[1].kill()
    ranks[0].call("wait").expect("DIED", "rank 1")
    assert hosts[0].cli("why", "j").returncode == 1
    refusals = re.findall(r"reason\r\n\S+\r\n(\w+)", store.call("ACL", "LOG"))
    assert set(refusals) == {"auth"}


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"address": "127.0.0.1"}, "HOST:PORT"),
        ({"address": "127.0.0.1:1", "user": "muster"}, "password_file"),
    ],
)
def test_store_settings_that_cannot_work_stop_the_daemon(store, folder, keys, phrase):
    config = folder / "config.yaml"
    config.write_text(json.dumps({"store": keys}))
    command = [MUSTERD, "--config", config, "--socket", folder / "s", "--state-dir", folder / "d"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1
    assert phrase in done.stderr
