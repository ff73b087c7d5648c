"""Jobs of a user with no root, on a real Slurm with two nodes and nothing of Muster set up."""

import json
import os
import re
import shlex
import shutil
from contextlib import ExitStack

import pytest

from harness import wait_until
from harness.build import MUSTER, program
from harness.cli import read_line
from harness.cluster import STORE_PROGRAM
from harness.guides import steps_of
from harness.slurm import PROGRAMS, USERS, Slurm

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not STORE_PROGRAM or not all(map(shutil.which, PROGRAMS)),
    reason="needs root, a store, and the packages slurmctld, slurmd, slurm-client and munge",
)

# Waits twice. Before the second wait, the last rank waits for a file.
SCRIPT = f"""
{MUSTER} wait first && echo "$SLURM_JOB_ID"
while [ "$SLURM_PROCID" = 3 ] && [ ! -e "go$SLURM_JOB_ID" ]; do sleep 0.05; done
{MUSTER} wait second
"""
SRUN = ["srun", "--nodes=2", "--ntasks=4", "--ntasks-per-node=2", MUSTER, "exec"]


@pytest.fixture
def slurm(can_span_hosts):
    with ExitStack() as stack:
        made = Slurm(stack)
        yield made
        made.cancel_all()


def start_job(slurm, srun=SRUN):
    process = slurm.start(*srun, "--no-watch", "--", "sh", "-ec", SCRIPT)
    number = read_line(process.stdout).strip()
    assert number, process.communicate()
    return process, number


def test_a_job_splits_and_leaves_nothing_behind(slurm):
    process = slurm.start(*SRUN, "--no-watch", "--", program("puppet"))
    output, errors = process.communicate(
        "open\nsplit colour=0\nsum h=1 value=5\nclose h=1\nclose\n"
    )
    assert (process.returncode, errors) == (0, "")
    assert [reply["out"] for reply in map(json.loads, output.splitlines()) if "out" in reply] == [
        20
    ] * 4
    assert not any((slurm.home / USERS[0] / ".local/state/muster/stores").iterdir())


def test_the_login_node_explains_and_aborts_only_the_users_job(slurm):
    process, number = start_job(slurm)
    wait_until(
        lambda: re.search(r"(?s)second.*rank 3: never", slurm.run(MUSTER, "why", number).stdout)
    )
    assert f"slurm-{number}-0" in slurm.run(MUSTER, "status").stdout
    assert "slurm-" not in slurm.run(MUSTER, "status", user=USERS[1]).stdout
    assert slurm.run(MUSTER, "abort", number, user=USERS[1]).returncode != 0
    assert slurm.run(MUSTER, "abort", number, "--reason=enough").returncode == 0
    assert "enough" in read_line(process.stderr)
    slurm.cancel_all()
    assert "enough" in slurm.run(MUSTER, "why", number).stdout


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_job_outlives_another_on_its_nodes(slurm, nodes):
    srun = SRUN if nodes == 2 else ["srun", "--nodelist=node1", "--ntasks=4", MUSTER, "exec"]
    for process, number in [start_job(slurm, srun), start_job(slurm, srun)]:
        (slurm.home / USERS[0] / f"go{number}").touch()
        assert (process.communicate()[1], process.returncode) == ("", 0)
        wait_until(lambda number=number: not slurm.run("squeue", "-hj", number).stdout)


def test_the_guides_batch_script_and_commands(slurm):
    lines = [step.command for step in steps_of("docs/guides/mpi-slurm.md")]
    home = slurm.home / USERS[0]
    (home / "job.sh").write_text("\n".join(lines[3:6]).replace("muster", str(MUSTER)) + "\n")
    (home / "solver").write_text(f"#!/bin/sh\n{SCRIPT}")
    (home / "solver").chmod(0o755)
    number = slurm.run("sbatch", "--parsable", "job.sh").stdout.strip()
    status, why, history, abort = (
        [MUSTER, *shlex.split(line.replace("4711", number), comments=True)[1:]]
        for line in lines[-4:]
    )
    wait_until(lambda: re.search(r"(?s)second.*rank 3: never", slurm.run(*why).stdout))
    assert all("second" in slurm.run(*command).stdout for command in (status, history))
    on_node = ["srun", "--jobid", number, "--overlap", MUSTER, "why"]
    assert "rank 3: never" in slurm.run(*on_node).stdout
    assert slurm.run(*abort).returncode == 0
    wait_until(lambda: "bad input" in (home / f"slurm-{number}.out").read_text())
