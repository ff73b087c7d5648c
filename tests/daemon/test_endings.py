"""Jobs that are ended from outside, or lose a rank, before any barrier has broken."""

import json
import signal

import pytest

from harness import results, wait_all, wait_until
from harness.cli import muster
from harness.incidents import ending_files, incident_files, needs_exit_statuses, wait_for_incidents


def why_after(daemon, *arguments):
    """From the files alone, as on the day after."""
    wait_until(lambda: ending_files(daemon) or incident_files(daemon), "an incident")
    daemon.kill(signal.SIGTERM)
    return muster("why", *arguments, status=1).stdout


def await_gone(daemon, rank):
    wait_until(lambda: daemon.barriers()[0]["seats"][rank]["state"] in ("dead", "left"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_hung_job_that_is_cancelled_names_the_missing_rank(daemon, open_ranks, number):
    ranks = open_ranks(3, job="hung")
    wait_all(ranks)
    for rank in (0, 2):
        ranks[rank].send("wait", label="save")
    daemon.wait_for_barrier(missing=[1])
    for rank in (0, 2, 1):
        ranks[rank].kill(number)
    text = why_after(daemon, "hung")
    assert "ended in a wait at generation 2: rank 1 missing" in text and '"save"' in text
    (barrier,) = json.loads(muster("why", "--json", "hung").stdout)["barriers"]
    assert barrier["verdict"]["missing"] == [1]


@pytest.mark.parametrize(
    ("ending", "arguments", "phrase"),
    [("crash", {}, "went first"), ("exit", {"status": 3}, "went first, with exit status 3")],
)
def test_the_rank_that_went_first_is_named(daemon, open_ranks, ending, arguments, phrase):
    ranks = open_ranks(3, job="crashed")
    wait_all(ranks)
    ranks[1].send(ending, **arguments)
    ranks[1].wait_exit()
    await_gone(daemon, 1)
    seen = daemon.barriers()[0]["incarnation"]
    for rank in (0, 2):
        ranks[rank].kill(signal.SIGTERM)
    wait_until(lambda: not daemon.barriers(incarnation=seen))
    assert f"rank 1 (pid {ranks[1].pid}) {phrase}" in why_after(daemon, "crashed")


@pytest.mark.parametrize(
    ("ending", "phrases"),
    [
        ({"status": 3}, ["rank 0 (pid", "went first, with exit status 3"]),
        (None, ["rank 1 (pid", "went first, and closed it; then rank 0"]),
    ],
)
def test_a_close_is_blamed_only_for_what_looks_like_a_launchers_kill(
    daemon, open_ranks, ending, phrases
):
    victim, closer = open_ranks(2)
    wait_all([victim, closer])
    closer.ok("close")
    await_gone(daemon, 1)
    if ending:
        victim.send("exit", **ending)
    else:
        victim.kill(signal.SIGTERM)
    text = why_after(daemon)
    assert all(phrase in text for phrase in phrases), text


@needs_exit_statuses
def test_a_rank_that_closes_and_then_fails_has_ended_badly(daemon, open_ranks):
    other, failing = open_ranks(2)
    wait_all([other, failing])
    failing.ok("close")
    failing.send("exit", status=3)
    failing.wait_exit()
    other.ok("close")
    assert f"rank 1 (pid {failing.pid}) went first, with exit status 3" in why_after(daemon)


def test_ranks_that_are_ended_before_they_notice_a_death(daemon, open_ranks):
    ranks = open_ranks(3)
    for rank in ranks[:2]:
        rank.ok("arrive")
        rank.stop()
    ranks[2].send("exit", status=9)
    await_gone(daemon, 2)
    for rank in ranks[:2]:
        rank.kill()
    assert f"rank 2 missing; rank 2 (pid {ranks[2].pid}) went first" in why_after(daemon)


@pytest.mark.parametrize("ending", ["close", "exit"])
def test_a_job_that_ends_well_leaves_no_incident(daemon, open_ranks, ending):
    ranks = open_ranks(3, job="fine")
    wait_all(ranks)
    for rank in ranks:
        rank.send(ending)
    wait_until(lambda: not daemon.barriers())
    assert "Nothing is stuck or broken" in muster("why", "fine", status=0).stdout
    daemon.kill(signal.SIGTERM)
    assert not ending_files(daemon) and not incident_files(daemon)


def test_a_wait_outlasts_a_daemon_that_is_ended_with_the_job(daemon, open_ranks):
    """A scheduler ends the user's own daemon too, and may do so first."""
    waiter, other = open_ranks(2)
    waiting = waiter.send("wait")
    wait_until(lambda: any((b["waited_ms"] or 0) > 700 for b in daemon.barriers()))
    daemon.kill(signal.SIGTERM)
    assert "rank 1 missing" in muster("why", status=1).stdout

    daemon.start()
    daemon.wait_for_barrier(missing=[1])
    results([waiting, other.send("wait")])
    wait_until(lambda: not ending_files(daemon), "the file to go, since the wait has passed")


def test_another_jobs_incident_is_never_offered(daemon, open_ranks):
    waiter, victim = open_ranks(2, job="theirs")
    victim.kill()
    waiter.call("wait").expect("DIED")
    waiter.ok("close")
    wait_for_incidents(daemon)
    ranks = open_ranks(2, job="mine")
    wait_all(ranks)
    for rank in ranks:
        rank.ok("close")
    for job in ((), ("mine",)):
        text = muster("why", *job, status=0).stdout
        assert "theirs" not in text and "incident" not in text


def test_the_first_loss_is_named_on_every_host(start_hosts, job_on, monkeypatch):
    hosts = start_hosts(2)
    ranks = job_on(hosts, 4)
    wait_all(ranks)
    ranks[3].send("exit", status=3)
    wait_until(lambda: hosts[0].barriers()[0]["seats"][3]["state"] == "dead")
    for rank in ranks[:3]:
        rank.kill(signal.SIGTERM)
    for host in hosts:
        wait_until(lambda host=host: ending_files(host) or incident_files(host))
        done = host.cli("why", "j")
        assert done.returncode == 1 and "rank 3" in done.stdout.splitlines()[0], done
