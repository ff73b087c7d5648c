"""`muster wait`."""

import json
import os
import signal
import subprocess

import pytest

from harness import DEADLINE_S, MUSTER
from harness.cli import muster, read_line, read_rest
from harness.cluster import launcher_variables
from harness.incidents import wait_for_incidents


def test_a_script_meets_again_and_again_under_one_name(daemon, folder):
    script = f"""for step in $(seq 25); do
        echo $step >>{folder}/steps
        "{MUSTER}" wait step --label $step || exit
    done"""
    muster("run", "-n", 3, "sh", "-c", script, status=0)
    steps = list(map(int, (folder / "steps").read_text().split()))
    assert steps == sorted(list(range(1, 26)) * 3)


def test_it_meets_a_rank_of_the_library(open_ranks):
    (rank,) = open_ranks(1, ranks=2, job="mixed", name="step")
    wait = rank.send("wait")
    done = muster("wait", "step", "--job=mixed", "--rank=1", "-n2", "--json", status=0)
    found = json.loads(done.stdout)
    assert int(found["release"]) == int(wait.expect("OK").release) >= int(found["arrival"])


def test_a_timeout_gives_status_1_and_names_the_missing(daemon):
    done = muster("wait", "--rank=1", "-n3", "--timeout=50ms", status=1)
    assert "timed out" in done.stderr and "ranks 0,2 missing" in done.stderr


def test_errors_name_the_commands_options(daemon, monkeypatch):
    assert "give --rank and --ranks, or" in muster("wait").stderr
    for name, value in launcher_variables(0, 4, 0, 2).items():
        monkeypatch.setenv(name, str(value))
    # The library refuses the first, and the daemon the second.
    for job in ([], ["--job=job"]):
        assert "set --rank, --ranks and --job to meet only" in muster("wait", *job).stderr
    muster("wait", "--rank=0", "--ranks=1", "--job=job", status=0)


def test_labels_must_agree(open_ranks):
    (rank,) = open_ranks(1, ranks=2)
    wait = rank.send("wait", label="save")
    assert "save" in muster("wait", "--rank=1", "-n2", "--label=eval", status=1).stderr
    wait.expect("MISMATCH", "eval")


def test_a_waiter_that_is_ended_is_seen_as_dead(daemon, open_ranks):
    (rank,) = open_ranks(1, ranks=2)
    with subprocess.Popen([MUSTER, "wait", "--rank=1", "-n2"]) as waiter:
        daemon.wait_for_barrier(missing=[0])
        waiter.terminate()
        waiter.wait(DEADLINE_S)
    rank.ok("wait")
    rank.call("wait").expect("DIED", "rank 1")


def start_script(cleanup, rank, text):
    """$0 is `muster`. The script is as from a terminal, even if the tests run in the background."""
    place = {"MUSTER_RANK": str(rank), "MUSTER_RANKS": "2", "MUSTER_JOB": "nightly"}
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    script = subprocess.Popen(
        ["bash", "-c", text, MUSTER],
        env=os.environ | place,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **streams,
    )
    cleanup.enter_context(script)
    cleanup.callback(script.kill)
    return script


WAITS = ['"$0" wait step', 'timeout 600 "$0" wait step', 'out=$("$0" wait step; exit $?)']


@pytest.mark.parametrize("wait", [*WAITS, '{ "$0" wait step; true; } | cat'])
def test_a_wait_does_not_outlive_its_script(daemon, cleanup, wait):
    script = start_script(cleanup, 0, f"{wait}; echo passed")
    daemon.wait_for_barrier(missing=[1])
    script.terminate()
    assert "the script that ran 'muster wait' has ended" in read_rest(script.stdout)
    again = muster("wait", "step", "--job=nightly", "--rank=1", "-n2", "--timeout=50ms", status=1)
    assert "rank 0 missing" in again.stderr


def test_a_subshell_in_the_background_is_a_rank_of_its_own(daemon, cleanup):
    driver = start_script(cleanup, 0, '("$0" wait step && echo passed) & read line')
    daemon.wait_for_barrier(missing=[1])
    driver.stdin.close()
    driver.wait(DEADLINE_S)
    other = start_script(cleanup, 1, '"$0" wait step')
    assert (other.wait(DEADLINE_S), read_rest(driver.stdout)) == (0, "passed\n")


@pytest.mark.parametrize("wait", WAITS)
def test_an_abort_between_two_waits_fails_the_next(daemon, cleanup, wait):
    text = f"{wait} && echo between; read line; {wait}; exit"
    scripts = [start_script(cleanup, rank, text) for rank in range(2)]
    assert [read_line(script.stdout) for script in scripts] == ["between\n"] * 2
    muster("abort", "nightly", "--reason=bad input", status=0)
    for script in scripts:
        script.stdin.close()
        assert 'by an operator: "bad input"' in read_rest(script.stdout)
        assert script.wait(DEADLINE_S) == 1
    assert "bad input" in muster("why", "nightly", status=1).stdout
    again = [start_script(cleanup, rank, '"$0" wait step') for rank in range(2)]
    assert [script.wait(DEADLINE_S) for script in again] == [0, 0]


def test_a_script_that_has_seen_an_abort_starts_its_job_again(daemon, cleanup):
    both = '"$0" wait step --rank=1 & "$0" wait step && wait $!'
    driver = start_script(cleanup, 0, f'{both}; "$0" wait hung; {both}')
    daemon.wait_for_barrier(name="hung", missing=[1])
    muster("abort", "nightly", status=0)
    assert driver.wait(DEADLINE_S) == 0, read_rest(driver.stdout)


def test_a_break_shows_though_the_job_met_again_afterwards(daemon):
    text = '[ $MUSTER_RANK = 1 ] || "$0" wait step --timeout=50ms; "$0" wait cleanup --timeout=1m'
    muster("run", "-n", 2, "--", "sh", "-c", text, MUSTER, status=0)
    wait_for_incidents(daemon)
    assert "step timed out" in muster("why", status=1).stdout


def test_a_rank_that_came_too_late_is_blamed_and_not_the_punctual(daemon):
    for rank in (0, 1):
        muster("wait", "step", "--job=j", f"--rank={rank}", "-n2", "--timeout=50ms", status=1)
    wait_for_incidents(daemon, 2)
    text = muster("why", "j", status=1).stdout
    assert "rank 1 missing" in text and "rank 1 came too late" in text
    assert "rank 0 missing" not in text


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--timeout=10"], 2, "has no unit"),
        (["--timeout=0s"], 2, "from 1ms"),
        (["--rank=2", "-n2"], 2, "rank 2"),
        ([], 2, "muster run -n"),
        (["--rank=0", "-n1"], 3, "cannot reach musterd"),
    ],
)
def test_what_cannot_work_gives_its_status_and_cause(arguments, status, cause):
    assert cause in muster("wait", *arguments, status=status).stderr
