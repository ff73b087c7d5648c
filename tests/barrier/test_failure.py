"""Every wait ends, with one verdict that gives the generation, the cause and the missing ranks."""

import signal

import pytest

from harness import one_verdict, results, wait_all, wait_until


def end_by(command):
    def end(victim):
        victim.send(command)
        victim.wait_exit()

    return end


# How a rank goes, and what its peers are told.
ENDS = {
    "killed": (lambda victim: victim.kill(), "DIED"),
    "terminated": (lambda victim: victim.kill(signal.SIGTERM), "DIED"),
    "crashed": (end_by("crash"), "DIED"),
    "exited": (end_by("exit"), "DIED"),
    "replaced_by_exec": (lambda victim: victim.send("exec"), "DIED"),
    "closed": (lambda victim: victim.ok("close"), "LEFT"),
}


def assert_a_new_barrier_works(ranks):
    for rank, puppet in enumerate(ranks):
        puppet.ok("close")
        puppet.ok("open", name="afterwards", rank=rank, ranks=len(ranks))
    assert wait_all(ranks)[0].generation == 1


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("point", ["opened", "passed", "arrived", "peers_wait"])
def test_a_rank_that_goes_is_named_to_all(daemon, open_ranks, point, end):
    first, victim, last = ranks = open_ranks(3)
    survivors = [first, last]
    make_go, code = ENDS[end]
    if point != "opened":
        wait_all(ranks)
    if point == "arrived":
        victim.ok("arrive")
    if point == "peers_wait":
        waits = [rank.send("wait") for rank in survivors]
        daemon.wait_for_barrier(generation=2, missing=[1])
    make_go(victim)
    if point == "arrived":
        assert wait_all(survivors)[0].generation == 2  # Its arrival stands.
    if point != "peers_wait":
        waits = [rank.send("wait") for rank in survivors]

    verdict = one_verdict(survivors, waits, code, "rank 1", str(victim.pid))
    assert verdict.generation == {"opened": 1, "arrived": 3}.get(point, 2)
    assert verdict.missing == [1] if point == "peers_wait" else 1 in verdict.missing
    assert_a_new_barrier_works(survivors)


def test_a_rank_that_is_killed_while_it_waits_fails_only_the_next_generation(daemon, open_ranks):
    survivor, victim = open_ranks(2)
    victim.send("wait")
    daemon.wait_for_barrier(missing=[0])
    victim.kill()
    survivor.ok("wait")
    assert survivor.call("wait").expect("DIED").generation == 2


@pytest.mark.parametrize("end", ENDS)
def test_going_after_the_last_barrier_breaks_nothing(daemon, open_ranks, end):
    survivor, victim = ranks = open_ranks(2)
    wait_all(ranks)
    ENDS[end][0](victim)
    wait_until(lambda: daemon.barriers()[0]["seats"][1]["state"] in ("dead", "left"))
    survivor.ok("check")
    daemon.wait_for_barrier(state="idle")


def test_a_seat_outlives_the_thread_that_opened_it(daemon, spawn):
    ranks = [spawn(), spawn()]
    for rank, puppet in enumerate(ranks):
        puppet.ok("open", rank=rank, ranks=2, thread=1)
    ranks[0].ok("arrive")
    ranks[0].call("try_await", token=1, limit_ms=50).expect("PENDING")
    ranks[1].ok("wait")


def test_every_seat_of_a_dead_process_is_named(daemon, spawn):
    survivor, victim = spawn(), spawn()
    survivor.ok("open", rank=0, ranks=256)
    for rank in range(1, 256):
        victim.ok("open", h=rank, rank=rank, ranks=256)
    victim.kill()
    verdict = one_verdict([survivor], [survivor.send("wait")], "DIED", "ranks 1-255 died")
    assert verdict.missing == list(range(1, 256))


@pytest.mark.parametrize("absence", ["never_joined", "idle", "stopped"])
def test_a_timeout_names_every_missing_rank_and_no_waiter(daemon, spawn, absence):
    ranks = [spawn() for _ in range(8)]
    for rank, puppet in enumerate(ranks):
        if rank not in (2, 5) or absence != "never_joined":
            puppet.ok("open", rank=rank, ranks=8, timeout_ms=100 if rank == 7 else 0)
        if rank in (2, 5) and absence == "stopped":
            puppet.stop()
    waiters = [puppet for rank, puppet in enumerate(ranks) if rank not in (2, 5)]
    for waiter in waiters:  # The one with the short timeout arrives last.
        waiter.ok("arrive")
    waits = [waiter.send("await", token=1) for waiter in waiters]
    verdict = one_verdict(waiters, waits, "TIMEOUT", "generation 1", "100 ms", "ranks 2,5 missing")
    assert (verdict.generation, verdict.missing) == (1, [2, 5])
    daemon.wait_for_barrier(state="broken", missing=[2, 5])
    assert_a_new_barrier_works(waiters)


def test_a_timeout_does_not_fire_early(open_ranks):
    (rank,) = open_ranks(1, ranks=2, timeout_ms=150)
    assert rank.call("wait").expect("TIMEOUT").waited_ns >= 150e6


def test_the_timeout_also_ends_a_rank_that_only_tries(open_ranks):
    (rank,) = open_ranks(1, ranks=2, timeout_ms=50)
    rank.ok("arrive")
    wait_until(lambda: rank.call("try_await", token=1).code != "MUSTER_PENDING")
    rank.call("check").expect("TIMEOUT")


def test_a_stopped_rank_is_late_and_not_dead(start_daemon, spawn):
    daemon = start_daemon({"warn_after": "50ms"})
    waiter, sleeper = spawn(), spawn()
    for rank, puppet in enumerate([waiter, sleeper]):
        puppet.ok("open", job="train", name="step", rank=rank, ranks=2)
    sleeper.stop()
    wait = waiter.send("wait")
    assert daemon.wait_for_barrier(state="late", missing=[1])["seats"][1]["state"] == "stopped"
    wait_until(lambda: "train/step" in daemon.log() and "rank 1" in daemon.log(), "a warning")
    sleeper.resume()
    assert sleeper.ok("wait").release == wait.expect("OK").release
    daemon.wait_for_barrier(state="idle", is_complete=True)


def test_ranks_that_time_out_together_get_one_verdict(open_ranks):
    ranks = open_ranks(4)
    for attempt in range(20):
        for rank, puppet in enumerate(ranks):
            puppet.ok("close")
            puppet.ok("open", name=attempt, rank=rank, ranks=5, timeout_ms=3)
        waits = [rank.send("wait") for rank in ranks]
        assert 4 in one_verdict(ranks, waits, "TIMEOUT").missing


def test_an_arrival_at_the_deadline_lets_nobody_pass_a_later_generation(open_ranks, new_ledger):
    ranks = open_ranks(3)
    for seed in range(15):
        for rank, puppet in enumerate(ranks):
            puppet.ok("close")
            puppet.ok("open", name=seed, rank=rank, ranks=3, timeout_ms=1)
        ledger = new_ledger(3)
        runs = [rank.send("run", ledger=ledger, seed=seed, delay_us=1500) for rank in ranks]
        verdict = one_verdict(ranks, runs, "TIMEOUT")
        assert ledger.breaches() == []
        assert ledger.passed() <= verdict.generation


@pytest.mark.parametrize("command", ["wait", "arrive", "drop", "check"])
def test_broken_stays_broken_when_the_missing_rank_comes(daemon, open_ranks, command):
    early, late = open_ranks(2, timeout_ms=20)
    text = early.call("wait").expect("TIMEOUT").error
    for rank in (late, early, late):
        assert rank.call(command).expect("TIMEOUT").error == text
    late.call("abort", reason="too late")
    failed = late.call("wait").expect("TIMEOUT")
    assert (failed.error, failed.generation, failed.release) == (text, 1, 0)
    daemon.wait_for_barrier(state="broken", generation=1, missing=[1])


def test_a_slow_starter_learns_of_a_death_before_its_open(daemon, spawn):
    slow, victim = spawn(), spawn()
    slow.ok("ping")
    victim.ok("open", rank=0, ranks=2)
    victim.kill()
    slow.ok("open", rank=1, ranks=2)
    slow.call("wait").expect("DIED", "rank 0")


def test_a_slow_starter_learns_of_a_timeout_before_its_open(open_ranks, spawn):
    slow = spawn()
    (early,) = open_ranks(1, ranks=2, timeout_ms=20)
    text = early.call("wait").expect("TIMEOUT").error
    slow.ok("open", rank=1, ranks=2)
    assert slow.call("wait").expect("TIMEOUT").error == text


def test_a_restarted_job_begins_clean(open_ranks):
    for victim in open_ranks(2):
        victim.ok("arrive")
        victim.kill()
    early, late = open_ranks(2)
    early.ok("arrive")
    early.call("try_await", token=1).expect("PENDING")
    assert late.ok("wait").generation == 1


def test_the_verdict_fits_any_room(open_ranks):
    (rank,) = open_ranks(1, ranks=5, timeout_ms=1)
    whole = rank.ok("verdict")
    assert (whole.count, whole.missing) == (0, [])
    rank.call("wait").expect("TIMEOUT")
    for room, verdict in enumerate(results(rank.send("verdict", room=n) for n in range(6))):
        assert (verdict.count, verdict.missing) == (4, [1, 2, 3, 4][:room])
