"""`muster wait`."""

import json
import subprocess

import pytest

from harness import DEADLINE_S, MUSTER
from harness.cli import muster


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
