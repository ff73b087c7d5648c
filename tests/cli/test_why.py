"""muster why: each state of a missing rank, chains and cycles, and which job it speaks of."""

import json
import signal

import pytest

from harness import MUSTER, results, wait_all, wait_until
from harness.cli import muster
from harness.incidents import START_NS, made_up, wait_for_incidents, write_incident

SOON_LATE = pytest.mark.daemon_config({"warn_after": "100ms"})


def why(*arguments):
    return json.loads(muster("why", "--json", *arguments).stdout)["barriers"]


def states(barrier):
    return {missing["rank"]: missing["state"] for missing in barrier["missing"]}


@SOON_LATE
def test_each_missing_rank_has_its_state_and_pid(daemon, open_ranks):
    waiter, busy, stopped = open_ranks(3, ranks=12, job="train", name="step")
    busy.ok("mark", label="loading")
    stopped.stop()
    waiter.send("wait", label="save", file="train.c", line=12)
    daemon.wait_for_barrier(state="late")
    lines = muster("why", status=1).stdout.splitlines()
    assert lines[0].startswith("train/step is stuck at generation 1, for ")
    assert lines[1] == '  rank 0 arrived at "save" at train.c:12'
    assert lines[2].startswith(
        f'  rank 1 (pid {busy.pid}): running, but has not arrived; last seen at "loading"'
    )
    assert lines[3:] == [f"  rank 2 (pid {stopped.pid}): stopped", "  ranks 3-11: never joined"]
    (barrier,) = why()
    assert states(barrier) == {1: "not_arrived", 2: "stopped"} | dict.fromkeys(
        range(3, 12), "never_joined"
    )
    assert barrier["arrivals"][0]["label"] == "save"


def test_a_wait_that_is_not_late_yet_is_shown_but_no_failure(daemon, open_ranks):
    ranks = open_ranks(2)
    assert "Nothing is stuck or broken; 1 barrier is open" in muster("why", status=0).stdout
    ranks[0].ok("arrive")
    assert "is waiting at generation 1" in muster("why", status=0).stdout


def test_many_ranks_in_one_state_fold(daemon, spawn):
    puppet = spawn()
    for rank in range(8):
        puppet.ok("open", h=rank, rank=rank, ranks=8)
    puppet.ok("arrive", h=6)
    assert "  ranks 0-5,7: running, but has not arrived (--all" in muster("why").stdout
    assert muster("why", "--all").stdout.count(f"(pid {puppet.pid})") == 7


def open_both(puppets, **options):
    for rank, puppet in enumerate(puppets):
        for handle, name in enumerate("AB"):
            puppet.ok("open", h=handle, name=name, job="j", rank=rank, ranks=2, **options)


CYCLE = "The waits form a cycle: j/A -> rank 1 -> j/B -> rank 0 -> j/A"


@SOON_LATE
def test_opposite_orders_show_as_a_cycle(daemon, spawn):
    ranks = [spawn(), spawn()]
    open_both(ranks)
    for handle, rank in enumerate(ranks):
        rank.send("wait", h=handle)
    wait_until(lambda: len(daemon.barriers(state="late")) == 2)
    text = muster("why", status=1).stdout
    assert f"  rank 1 (pid {ranks[1].pid}): waiting at j/B\n" in text
    assert text.count("cycle") == 1 and CYCLE in text
    assert [(step["name"], step["rank"]) for step in why()[1]["cycle"]] == [("B", 0), ("A", 1)]


def test_the_cycle_is_still_shown_when_all_have_moved_on_and_gone(daemon, spawn):
    """As streams do, each rank goes on to its other barrier as soon as its wait has failed."""
    ranks = [spawn(), spawn()]
    open_both(ranks)
    for handle, rank in enumerate(ranks):
        rank.ok("arrive", h=handle)

    def has_stalled():
        found = daemon.barriers()
        return len(found) == 2 and min(barrier["waited_ms"] for barrier in found) > 100

    wait_until(has_stalled)
    daemon.stop()
    ranks[0].ok("abort", h=0)
    ranks[0].ok("wait", h=1)
    for rank in ranks:
        rank.kill()
    daemon.resume()
    wait_for_incidents(daemon)
    daemon.kill()
    assert CYCLE in muster("why", status=1).stdout


def test_a_chain_leads_to_the_rank_at_its_end_through_another_job(daemon, spawn):
    first, middle, last = spawn(), spawn(), spawn()
    for job, pair in (("outer", (first, middle)), ("inner", (middle, last))):
        for rank, puppet in enumerate(pair):
            puppet.ok("open", h=job == "inner", job=job, rank=rank, ranks=2)
    last.stop()
    first.ok("arrive", h=0)
    middle.ok("arrive", h=1)
    (barrier,) = why("outer")
    assert barrier["missing"][0]["waits_at"] == {"job": "inner", "name": "default"}
    assert ([states(link) for link in barrier["chain"]], barrier["cycle"]) == ([{1: "stopped"}], [])


def test_ranks_of_one_process_are_not_taken_for_each_other(daemon, spawn):
    puppet = spawn()
    for handle, (name, rank) in enumerate((name, rank) for name in "AB" for rank in range(3)):
        puppet.ok("open", h=handle, name=name, rank=rank, ranks=3)
    puppet.ok("arrive", h=0)
    puppet.ok("arrive", h=4)
    assert states(why()[0]) == {1: "waiting_elsewhere", 2: "not_arrived"}


def test_gpu_ranks_show_their_card_and_how_far_they_got(folder):
    barrier = made_up([[START_NS] * 3])
    for rank, seat in enumerate(barrier["seats"]):
        seat.update(gpu_uuid=f"GPU-{rank}", gpu_pci=f"0000:{rank}b:00.0")
    barrier["verdict"]["missing"] = [1, 2]
    barrier["stall"] = {"generation": 2, "waiting": [0], "missing": [1, 2], "enqueued": [2]}
    text = muster("why", "--incident", write_incident(folder, barrier), status=1).stdout
    assert "  rank 1 (pid 101, GPU-1 at 0000:1b:00.0): not yet enqueued" in text
    assert "  rank 2 (pid 102, GPU-2 at 0000:2b:00.0): enqueued, but the GPU has not" in text


def break_by_death(open_ranks, **options):
    waiter, victim = open_ranks(2, **options)
    wait_all([waiter, victim], label="step")
    victim.kill()
    waiter.call("wait", label="step").expect("DIED")
    waiter.ok("close")
    return victim


@pytest.mark.parametrize("end", [None, signal.SIGTERM, signal.SIGKILL])
def test_it_names_the_dead_after_the_job_and_the_daemon(daemon, open_ranks, end):
    victim = break_by_death(open_ranks)
    (path,) = wait_for_incidents(daemon)
    if end:
        daemon.kill(end)
    text = muster("why", status=1).stdout
    assert f'  rank 1 (pid {victim.pid}): dead; last seen at "step"' in text
    assert text.endswith(f"Incident file: {path}\n")


def test_different_labels_show_who_said_what(daemon, open_ranks):
    ranks = open_ranks(3)
    labels = ["eval", "save", "save"]
    results(rank.send("wait", label=label) for rank, label in zip(ranks, labels, strict=True))
    assert 'rank 0 arrived at "eval"' in muster("why", status=1).stdout


def test_an_old_incident_does_not_stand_for_a_new_run(daemon, open_ranks):
    break_by_death(open_ranks, job="again", name="old")
    (path,) = wait_for_incidents(daemon)
    wait_all(open_ranks(2, job="again", name="new"))
    for job in ((), ("again",)):
        text = muster("why", *job, status=0).stdout
        assert "Nothing is stuck" in text and path.name not in text
    muster("why", "--name", "old", status=1)


def test_without_a_job_it_tells_of_the_last_one(daemon, open_ranks):
    for job in ("b", "c", "a"):
        break_by_death(open_ranks, job=job)
    wait_for_incidents(daemon, 3)
    daemon.kill()
    assert [barrier["job"] for barrier in why()] == ["a"]
    assert [barrier["job"] for barrier in why("b")] == ["b"]
    assert "musterd" in muster("why", "d", status=3).stderr


def test_it_works_after_a_run_that_had_a_daemon_of_its_own(folder, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    monkeypatch.setenv("MUSTER_SOCKET", str(folder / "muster" / "muster.sock"))
    (folder / "muster").mkdir(0o700)
    script = f'[ "$MUSTER_RANK" = 1 ] || {MUSTER} wait --timeout 100ms'
    muster("run", "-n", 2, "--", "sh", "-c", script, status=1)
    text = muster("why", "--state-dir", folder / "user-state" / "muster", status=1).stdout
    assert "  rank 1: never joined" in text
