"""Spin explores every interleaving of the model in tests/model/, and catches planted bugs."""

import re
import shutil
import subprocess

import pytest

from harness import ROOT

pytestmark = pytest.mark.skipif(
    not (shutil.which("spin") and shutil.which("gcc")), reason="needs spin and gcc"
)

SCENARIOS = {
    "two_hosts": "RANKS=2 GENERATIONS=3 FAULTS=2 SKEW=0",
    "skewed_clocks": "RANKS=2 GENERATIONS=3 FAULTS=1",
    "host_and_agent": "RANKS=2 GENERATIONS=3 FAULTS=2 AGENTS=2 SKEW=0",
    "two_agents": "RANKS=2 GENERATIONS=3 FAULTS=2 AGENTS=3 SKEW=0",
    "three_ranks": "RANKS=3 GENERATIONS=2 FAULTS=1 SKEW=0",
    "three_ranks_once": "RANKS=3 GENERATIONS=1 FAULTS=1 SKEW=0",
    "daemon_restarts": "RANKS=2 GENERATIONS=2 FAULTS=3 LATE_OPENS=1 SKEW=0",
}

# The bug, where to plant it, and the assertions of which one must fail.
BUGS = [
    ("THRESHOLD_INCLUSIVE", "two_hosts", "no_early_pass"),
    ("DEAD_COUNT_AS_ARRIVED", "two_hosts", "no_early_pass"),
    ("THRESHOLD_IS_OWN_STAMP", "skewed_clocks", "no_early_pass arrivals_follow_release"),
    ("ONE_SLOT", "two_hosts", "one_release"),
    ("STAMP_IGNORES_RELEASE", "skewed_clocks", "arrivals_follow_release"),
    ("STORE_FOR_SWAP", "two_hosts", "one_verdict"),
    ("SWAP_BEFORE_PROPOSAL", "two_hosts", "one_verdict no_later_pass"),
    ("NO_LAST_POLL", "two_hosts", "blame_is_just"),
    ("GONE_IS_READ_AFTER_ARRIVALS", "three_ranks_once", "blame_is_just"),
    ("ABORT_SETS_FAILURE_INFO", "two_agents", "no_later_pass"),
    ("FAILED_RANK_ARRIVES_AGAIN", "two_agents", "no_later_pass one_release"),
    ("NAMED_SEAT_GIVES_CAUSE", "two_agents", "blame_is_just"),
    ("AGENT_NEVER_CHECKS", "two_agents", "break_is_noticed"),
    ("ONLY_SEAT_0_EVER_CHECKS", "two_agents", "break_is_noticed"),
    ("OPEN_IS_NOT_HELD", "daemon_restarts", "one_segment"),
]


def search(folder, defines, optimize):
    """Spin's report on a full search."""
    shutil.copytree(ROOT / "tests" / "model", folder, dirs_exist_ok=True)
    for command in (
        ["spin", "-a", *(f"-D{define}" for define in defines.split()), "barrier.pml"],
        ["gcc", optimize, "-w", "-DSAFETY", "-DMEMLIM=2048", "-o", "pan", "pan.c"],
        ["./pan", "-n", "-w22"],
    ):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "three_ranks_once"])
def test_the_promises_hold_in_every_interleaving(tmp_path, scenario):
    report = search(tmp_path, SCENARIOS[scenario], "-O1")
    print(report)
    assert "errors: 0" in report
    assert not re.search("not completed|too small|MEMLIM", report)


@pytest.mark.parametrize(("bug", "scenario", "assertions"), BUGS, ids=[bug[0] for bug in BUGS])
def test_the_model_catches_a_planted_bug(tmp_path, bug, scenario, assertions):
    report = search(tmp_path, f"{SCENARIOS[scenario]} BUG_{bug}", "-O0")
    violated = re.search(r"assertion violated (\w+)", report)
    assert violated and violated[1] in assertions.split(), report
