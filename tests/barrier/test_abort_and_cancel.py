"""An abort breaks the barrier for all. A cancel ends one wait. Other signals do nothing."""

import signal

import pytest

from harness import one_verdict, results, wait_all, wait_until


@pytest.mark.parametrize("aborter", [0, 2], ids=["beside_its_own_wait", "from_the_missing_rank"])
def test_an_abort_from_any_thread_wakes_all_with_its_reason(daemon, open_ranks, aborter):
    ranks = open_ranks(3)
    wait_all(ranks)
    waits = [rank.send("wait", thread=1) for rank in ranks[:2]]
    daemon.wait_for_barrier(generation=2, missing=[2])
    ranks[aborter].ok("abort", reason="loss is NaN", thread=1)
    results(waits)
    waits.append(ranks[2].send("wait"))
    verdict = one_verdict(ranks, waits, "ABORTED", "loss is NaN", f"by rank {aborter}")
    assert (verdict.generation, verdict.missing) == (2, [2])


@pytest.mark.parametrize("reason", [None, "", "x" * 5000], ids=["null", "empty", "long"])
def test_an_abort_works_whatever_its_reason(open_ranks, reason):
    aborter, other = open_ranks(2)
    aborter.ok("abort", reason=reason)
    other.call("check").expect("ABORTED")
    other.call("wait").expect("ABORTED", "generation 1")


def test_a_reason_stays_text(open_ranks):
    (rank,) = open_ranks(1)
    rank.ok("abort", reason=b"%s%n\n\x1b[2J\xff")
    rank.call("wait").expect("ABORTED", r"%s%n\x0a\x1b[2J\xff")


def test_of_many_aborts_at_once_one_wins_whole(open_ranks):
    ranks = open_ranks(3)
    results(
        puppet.send("abort", reason=f"{rank}{thread}" * 100, thread=1)
        for thread in "abcd"
        for rank, puppet in enumerate(ranks)
    )
    error = one_verdict(ranks, [rank.send("wait") for rank in ranks], "ABORTED").error
    reason = error.split('"')[1]
    assert reason == reason[:2] * 100
    assert f"by rank {reason[0]}" in error


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("by", ["an operator", "rank 0"])
def test_ranks_in_lockstep_all_stop_at_an_abort(daemon, open_ranks, new_ledger, size, by):
    ranks = open_ranks(size, job="train", name="step")
    ledger = new_ledger(size)
    runs = [rank.send("run", ledger=ledger, thread=1) for rank in ranks]
    wait_until(lambda: ledger.passed() > 100)
    if by == "rank 0":
        ranks[0].ok("abort")
    else:
        assert daemon.cli("abort", "train", "step").returncode == 0
    verdict = one_verdict(ranks, runs, "ABORTED", f"by {by}")
    assert ledger.breaches() == []
    assert ledger.passed() <= verdict.generation


@pytest.mark.parametrize("source", ["thread", "handler", "restarting_handler"])
def test_a_cancel_ends_the_wait_and_the_arrival_stands(daemon, open_ranks, source):
    waiter, other = ranks = open_ranks(2)
    waiter.ok("catch", cancel=1, restart=source == "restarting_handler")
    wait = waiter.send("wait", thread=source == "thread")
    daemon.wait_for_barrier(missing=[1])
    if source == "thread":
        waiter.ok("cancel")
    else:
        waiter.signal(signal.SIGUSR1)
    token = wait.expect("CANCELLED").generation
    waiter.ok("check")
    waiter.call("try_await", token=token, limit_ms=5).expect("PENDING")  # The cancel is used up.
    assert other.ok("wait").release == waiter.ok("await", token=token).release
    wait_all(ranks)


def test_a_cancel_that_comes_first_ends_the_next_wait_that_would_block(open_ranks):
    waiter, other = open_ranks(2)
    waiter.ok("cancel")
    other.ok("arrive")
    waiter.ok("wait")
    assert waiter.call("wait").expect("CANCELLED").generation == 2


def pester_until(puppet, condition):
    def pester():
        puppet.signal(signal.SIGUSR1)
        return condition()

    return wait_until(pester)


def test_harmless_signals_do_not_end_a_wait(daemon, open_ranks):
    waiter, other = open_ranks(2)
    waiter.ok("catch")
    wait = waiter.send("wait")
    for _ in range(20):
        waiter.signal(signal.SIGUSR1)
        assert wait.poll(0.002) is None
        waiter.stop()
        waiter.resume()
    assert other.ok("wait").release == wait.expect("OK").release
    assert waiter.ok("ping").signals > 0


def test_harmless_signals_do_not_put_a_deadline_off(open_ranks):
    (waiter,) = open_ranks(1, ranks=2, timeout_ms=200)
    waiter.ok("catch")
    assert pester_until(waiter, waiter.send("wait").poll).expect("TIMEOUT").waited_ns >= 200e6


def test_harmless_signals_do_not_fail_an_open(daemon, spawn):
    opener = spawn()
    opener.ok("catch")
    daemon.stop()
    opening = opener.send("open", rank=0, ranks=1)
    for _ in range(10):
        opener.signal(signal.SIGUSR1)
        assert opening.poll(0.002) is None
    daemon.resume()
    pester_until(opener, opening.poll).expect("OK")
