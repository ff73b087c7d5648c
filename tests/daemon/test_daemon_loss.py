"""The daemon may die: open barriers go on, keep their deadlines and see deaths."""

import signal

import pytest

from harness import one_verdict, wait_all, wait_until


def seat_states(daemon):
    return [[seat["state"] for seat in barrier["seats"]] for barrier in daemon.barriers()]


def run_on(ledger):
    target = ledger.passed() + 200
    wait_until(lambda: ledger.passed() > target, f"generation {target}")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_generation_is_lost_over_restarts_under_load(daemon, open_ranks, new_ledger, number):
    ranks = open_ranks(3)
    ledger = new_ledger(3)
    runs = [rank.send("run", ledger=ledger, mix_forms=1, thread=1) for rank in ranks]
    for _ in range(3):
        daemon.kill(number)
        run_on(ledger)
        daemon.start()
        passed = ledger.passed()
        wait_until(lambda: seat_states(daemon) == [["running"] * 3], "a whole status")
        (barrier,) = daemon.barriers()
        assert barrier["generation"] >= passed
        assert [seat["pid"] for seat in barrier["seats"]] == [rank.pid for rank in ranks]
    ranks[0].ok("abort")
    one_verdict(ranks, runs, "ABORTED")
    assert ledger.breaches() == []


def test_a_stopped_daemon_holds_nobody_up(daemon, open_ranks):
    first, second = ranks = open_ranks(2)
    daemon.stop()
    wait_all(ranks)
    first.ok("close")
    second.call("wait").expect("LEFT")


@pytest.mark.parametrize("code", ["TIMEOUT", "DIED", "LEFT", "ABORTED"])
def test_a_break_needs_no_daemon_and_the_next_one_shows_it(daemon, open_ranks, code):
    waiter, other = open_ranks(2, timeout_ms=100 if code == "TIMEOUT" else 0)
    daemon.kill()
    wait = waiter.send("wait")
    if code == "DIED":
        other.kill()
    elif code != "TIMEOUT":
        other.ok("close" if code == "LEFT" else "abort")
    text = wait.expect(code).error
    daemon.start()
    verdict = daemon.wait_for_barrier(state="broken")["verdict"]
    assert (verdict["code"], verdict["text"]) == (f"MUSTER_E_{code}", text)


def test_status_shows_what_happened_while_the_daemon_was_away(daemon, open_ranks):
    waiter, victim, leaver, _ = ranks = open_ranks(4)
    daemon.kill()
    for _ in range(5):
        arrivals = [str(reply.arrival) for reply in wait_all(ranks)]
    victim.kill()
    leaver.ok("close")
    daemon.start()
    wait_until(lambda: seat_states(daemon) == [["running", "dead", "left", "running"]])
    daemon.wait_for_barrier(generation=5, is_complete=True, arrivals=arrivals)
    waiter.call("wait").expect("DIED", "rank 1")


@pytest.mark.parametrize("is_stopped", [False, True])
def test_ranks_meet_when_the_daemon_restarts_between_their_opens(
    daemon, open_ranks, spawn, is_stopped
):
    (first,) = open_ranks(1, ranks=2)
    second = spawn()
    second.ok("ping")
    if is_stopped:  # Then it cannot hand its segment back before the second open comes.
        first.stop()
    daemon.restart()
    opening = second.send("open", rank=1, ranks=2)
    opening.poll(0.1 if is_stopped else 0)
    first.resume()
    opening.expect("OK")
    wait_all([first, second])


def test_a_seat_stays_taken_over_a_restart(daemon, open_ranks, spawn):
    holder, _ = open_ranks(2)
    daemon.restart()
    spawn().call("open", rank=0, ranks=2).expect("TAKEN", str(holder.pid))


@pytest.mark.parametrize("end", ["close", "kill"])
def test_a_name_is_free_if_its_ranks_went_while_the_daemon_was_away(daemon, open_ranks, end):
    old = open_ranks(2)
    daemon.kill()
    for rank in old:
        rank.kill() if end == "kill" else rank.ok("close")
    daemon.start()
    assert wait_all(open_ranks(2))[0].generation == 1


def test_every_status_at_full_speed_is_of_one_generation(daemon, open_ranks, new_ledger):
    """With frozen clocks every arrival at generation g has the same stamp, which gives g away."""
    start = 2**60
    ranks = open_ranks(2)
    ledger = new_ledger(2)
    for rank in ranks:
        rank.ok("clock", frozen_ns=start)
        rank.send("run", ledger=ledger)
    run_on(ledger)
    generations = []
    while len(set(generations)) < 40:
        (barrier,) = daemon.barriers()
        arrivals, missing = barrier["arrivals"], barrier["missing"]
        assert set(arrivals) - {None} == {str(start + barrier["generation"] - 1)}, barrier
        assert missing == [rank for rank, stamp in enumerate(arrivals) if stamp is None], barrier
        assert barrier["arrived_count"] == 2 - len(missing), barrier
        assert barrier["is_complete"] == (not missing), barrier
        generations.append(barrier["generation"])
        assert len(generations) < 4000, "the ranks have stopped"
    assert generations == sorted(generations)
