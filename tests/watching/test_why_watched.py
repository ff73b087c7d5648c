"""What `muster why` says of watched jobs, whose ranks are puppets."""

import json
import signal

import pytest

from harness import wait_until
from harness.cli import muster
from harness.incidents import write_message
from harness.watching import wait_for_job, watch, watched_jobs

SOON = pytest.mark.daemon_config({"warn_after": "200ms"})
SUM = {"label": "all_reduce float32", "count": 8, "file": "train.py", "line": 7}


@pytest.fixture
def job(daemon, spawn):
    def start(count, size=None, name="train"):
        return [
            watch(spawn(env={"MUSTER_JOB": name}), rank, size or count) for rank in range(count)
        ]

    return start


def diagnosis(*arguments, **fields):
    """Waits for the only job to have these fields."""
    seen = []

    def look():
        seen[:] = json.loads(muster("why", "--json", *arguments).stdout)["jobs"]
        return len(seen) == 1 and fields.items() <= seen[0].items() and seen[0]

    try:
        return wait_until(look, f"a job with {fields}")
    except AssertionError as error:
        raise AssertionError(f"{error}; the jobs are {seen}") from None


def says(*phrases, status=1, arguments=()):
    """Waits for the text to have all phrases, and returns it."""
    last = []

    def look():
        last[:] = [muster("why", *arguments)]
        has_status = status in (None, last[0].returncode)
        return has_status and all(each in last[0].stdout for each in phrases)

    try:
        wait_until(look, f"{phrases}")
    except AssertionError as error:
        raise AssertionError(f"{error}; the last was {last[0]}") from None
    return last[0].stdout


def group(ranks, members, g, name):
    for rank in members:
        ranks[rank].ok("group_open", g=g, name=name, members=",".join(map(str, members)))


@pytest.mark.daemon_config({"warn_after": "10m"})
def test_a_wait_is_named_before_it_is_late_and_a_healthy_job_is_not(job):
    ranks = job(3)
    running = [rank.send("enter", times=2**40, leave=1) for rank in job(1, name="busy")]
    assert "is running, and no collective of its 1 rank is stuck" in muster("why", "busy").stdout
    assert not running[0].poll()

    for rank in ranks:
        rank.ok("enter", leave=1, **SUM)
    ranks[0].ok("enter", **SUM)
    ranks[2].ok("enter", **SUM)
    text = says("ranks 0,2 have waited", status=0, arguments=["train"])
    assert text.startswith("Job train waits because of rank 1.\n")
    call = 'all_reduce float32 (count 8) at train.py:7, number %d of group "world" (ranks 0-2)'
    assert f" in {call % 2}, since 20" in text and "    rank 1 has not entered it\n" in text
    assert f"rank 1 (pid {ranks[1].pid}): running; last call {call % 1}" in text
    assert "only muster exec takes stacks" in text
    (wait,) = diagnosis("train", state="waiting", culprits=[1])["waits"]
    assert (wait["number"], wait["count"], wait["waiting"]) == (2, 8, [0, 2])
    assert wait["missing"] == [{"rank": 1, "state": "not_entered"}]


@SOON
def test_one_collective_from_enqueued_to_finished(job):
    ranks = job(2)
    for rank in ranks:
        rank.ok("enter", enqueued=1, **SUM)
    says("has not moved", "ranks 0,1: running; its GPU has not got to all_reduce", status=0)
    ranks[0].ok("start", number=1)
    says("is stuck because of rank 1", "rank 1 has enqueued it, but its GPU has not got there")
    ranks[1].ok("start", number=1)
    says("all have entered it, and none has finished it: look at the network or the GPUs")
    assert diagnosis(state="late")["culprits"] == []
    ranks[1].stop()
    says("because of rank 1", "has entered it, but does not run", "): stopped;")
    ranks[1].resume()
    for rank in ranks:
        rank.ok("leave", number=1)
    ranks[0].ok("enter", label="broadcast", leave=1)
    assert diagnosis(state="quiet")["waits"] == []


@SOON
@pytest.mark.parametrize("no_end", [0, 1])
def test_a_chain_leads_through_groups_and_transfers_and_may_close(job, no_end):
    ranks = job(4)
    group(ranks, [0, 1], 1, "row")
    group(ranks, [1, 2], 2, "column")
    group(ranks, [0, 3], 3, "ring")
    ranks[0].ok("enter", g=1, no_end=no_end)
    ranks[1].ok("enter", g=2, no_end=no_end)
    ranks[2].ok("transfer", label="recv", peer=3, blocks=1)
    waits = diagnosis(state="late", culprits=[3])["waits"]
    assert [wait["group"] and wait["group"]["name"] for wait in waits] == ["row", "column", None]
    says("rank 1 has not entered it, and waits elsewhere", "for rank 3 in recv")
    ranks[3].ok("enter", g=3, no_end=no_end)
    assert len(diagnosis(culprits=[0, 1, 2, 3])["cycle"]) == 4
    says("are in a cycle", 'rank 3 waits for rank 0 in all_reduce, number 1 of group "ring"')


def test_the_minority_is_named_at_the_first_call_that_differs(job):
    ranks = job(3)
    for number, rank in enumerate(ranks):
        rank.ok("enter", no_end=1, **SUM)
        rank.ok("enter", no_end=1, **{**SUM, "count": 4 if number == 1 else 8, "line": 9 + number})
        rank.ok("enter", no_end=1, times=500, **SUM)
        rank.ok("enter", no_end=1, label="barrier\n\x1b[2J" if number == 1 else "broadcast")
    text = says("rank 1 made another call than the rest", "first differ at number 2 of")
    assert "rank 1 called all_reduce float32 (count 4) at train.py:10\n" in text
    assert "ranks 0,2 called all_reduce float32 (count 8) at train.py:9\n" in text
    assert diagnosis(state="mismatch")["culprits"] == [1]

    for rank, label in zip(job(2, name="tie"), ["barrier\n\x1b[2J", "broadcast"], strict=True):
        rank.ok("enter", label=label)
    both = ["rank 0 called barrier\\x0a\\x1b[2J\n", "rank 1 called broadcast\n"]
    says("none has a majority", *both, arguments=["tie"])


def test_who_went_first_is_told_also_without_a_daemon(daemon, job):
    ranks = job(3)
    ranks[0].ok("enter", no_end=1)
    ranks[1].kill()
    wait_for_job(daemon, lambda job: job.ranks[1].gone_ns)
    ranks[0].ok("fail", reason="RuntimeError: Connection closed by peer")
    ranks[0].send("exit", status=1)
    ranks[0].wait_exit()
    ranks[2].kill(signal.SIGTERM)
    (path,) = wait_until(
        lambda: not watched_jobs(daemon) and list(daemon.state_dir.rglob("*.incident"))
    )
    diagnosis(state="failed", is_open=False, culprits=[1])
    daemon.kill(signal.SIGTERM)
    for arguments in ([], ["--incident", path]):
        assert diagnosis(*arguments)["first_to_go"] == 1
        says(
            "Job train ended badly: rank 1 went first, ",
            f"Incident file: {path}",
            arguments=arguments,
        )


def test_a_file_that_contradicts_itself_is_refused(folder):
    log = {"id": 1, "size": 2, "entered": 1, "times_ns": [5], "sites": [0], "counts": [0]}
    rank = {"rank": 1, "seat": {"state": 1}, "groups": [log]}

    def status_with(*ranks):
        part = {"job": "j", "size": 2, "ranks": list(ranks)}
        done = muster("why", "--incident", write_message(folder / "file", {"watched_job": part}))
        assert ("contradicts itself" in done.stderr) == (done.returncode == 2)
        return done.returncode

    assert status_with(rank) == 0 and status_with(rank, rank) == status_with() == 2
    for wrong in ({"rank": 2}, {"transfer": {"peer": 2}}, {"transfer": {"site": 1}}):
        assert status_with(rank | wrong) == 2, wrong
    for wrong in (
        {"sites": [1]},
        {"counts": []},
        {"entered": 0},
        {"finished": 1},
        {"members": [2]},
    ):
        assert status_with(rank | {"groups": [log | wrong]}) == 2, wrong


@SOON
def test_a_rank_that_gave_up_waiting_is_not_the_cause(daemon, job):
    waiter, sleeper = job(2)
    waiter.ok("enter", no_end=1)
    diagnosis(state="late")
    waiter.ok("fail", reason="Timed out")
    waiter.send("exit", status=1)
    wait_for_job(daemon, lambda job: job.ranks[0].gone_ns)
    sleeper.kill(signal.SIGTERM)
    says("ended in a wait because of rank 1", 'Then rank 0 went first, with "Timed out"')


def test_a_job_that_ended_well_and_only_the_newest_run_is_told_of(daemon, job):
    job(1)[0].kill()
    diagnosis(state="failed", culprits=[0])
    for rank in job(2):
        rank.ok("enter", leave=1)
        rank.send("exit")
    says("Job train has ended, and no collective of its 2 ranks was stuck.\n", status=0)
    assert "muster exec -- COMMAND" in muster("why").stdout  # The user may mean a newer job.
    assert "muster exec" not in muster("why", "train").stdout
    assert [rank["state"] for rank in diagnosis()["ranks"]] == ["left", "left"]


@SOON
def test_there_is_no_all_clear_for_what_is_not_watched(job):
    assert "muster exec -- COMMAND" in muster("why", status=0).stdout
    (rank,) = job(1, size=3)
    rank.ok("notice", text="no hooks")
    text = says("Nothing is known of ranks 1,2", "has no store", "rank 0: no hooks", status=0)
    assert "no collective of" not in text and not diagnosis()["is_fully_watched"]
    rank.ok("enter")
    assert "network" not in says("ranks 1,2 are not watched there, and may be missing")


def test_across_hosts_ranks_have_the_jobs_numbers_and_their_hosts_names(start_hosts, spawn):
    hosts = start_hosts(2)
    ranks = [
        watch(spawn(env={**hosts[rank % 2].env, "MUSTER_JOB": "j"}), rank, 4) for rank in range(4)
    ]
    for host in hosts:
        wait_for_job(host, lambda job: job.clock_error_us < 2**32 - 1)
    group(ranks, [2, 3], 1, "row")
    for rank in ranks[:2]:
        rank.ok("enter", no_end=1)
    ranks[2].ok("enter", g=1, no_end=1)
    for host in hosts:
        phrases = ["because of rank 3 on host1", "ranks 0,1 on host0, host1", '"row" (ranks 2,3)']
        says(*phrases, status=None, arguments=["--socket", host.socket])

    hosts[1].stop()
    silent = "Nothing is known of ranks 1,3: they have not joined, or their host did not answer"
    says(silent, status=None, arguments=["--socket", hosts[0].socket])
    hosts[1].resume()

    ranks[3].ok("fail", reason="ValueError")
    for rank in reversed(ranks):
        rank.kill()
    ending = 'Job j ended badly: rank 3 on host1 went first, with "ValueError".'
    says(ending, arguments=["--socket", hosts[0].socket, "--state-dir", hosts[0].state_dir])
    for host in hosts:
        host.kill(signal.SIGTERM)
    files = [word for host in hosts for word in ("--incident", *host.state_dir.rglob("*.incident"))]
    assert says(ending, arguments=files).count("Job j") == 1
    says("add each host's file", arguments=files[:2])
