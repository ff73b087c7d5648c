"""Stacks of real processes, by py-spy and eu-stack."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BUILD, wait_until
from harness.build import MUSTER, MUSTERD
from harness.cli import is_gone, muster, read_line
from harness.python import TORCH_PYTHON
from harness.watching import wait_for_job, watch

PY_SPY = shutil.which("py-spy") or shutil.which("py-spy", path=Path(TORCH_PYTHON).parent)
EXEC = [MUSTER, "exec", "--no-watch", "--"]
needs_eu_stack = pytest.mark.skipif(not shutil.which("eu-stack"), reason="needs elfutils")

# It names itself a rank, as an adapter would. Its part is the rank's number.
PROGRAM = """\
import ctypes, os, signal, sys, threading
library = ctypes.CDLL("libmuster.so")
library.muster_group_open.restype = ctypes.c_void_p
assert library.muster_collectives_watch(-1, 0) == 0
group = ctypes.c_void_p(library.muster_group_open(ctypes.c_uint64(1), b"world", 6, None))
def wait():
    library.muster_collective_enter(group, b"all_reduce", ctypes.c_uint64(0), 0, None, 0)
    os.write(1, b"ready\\n"); threading.Event().wait()
def load(secret="hunter2"):
    os.write(1, b"ready\\n"); threading.Event().wait()
def hold_the_gil():
    os.write(1, b"ready\\n"); ctypes.PyDLL(None).pause()
def stop():
    os.write(1, b"ready\\n"); os.kill(os.getpid(), signal.SIGSTOP)
def recurse(depth=400):
    recurse(depth - 1) if depth else load()
[wait, load, load, hold_the_gil, stop, recurse][int(os.environ["MUSTER_RANK"])]()
"""


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def job_now(**run):
    return json.loads(muster("why", "--json", **run).stdout)["jobs"][0]


@needs_eu_stack
@pytest.mark.skipif(not PY_SPY, reason="needs py-spy")
@pytest.mark.no_asan("Python loads the library")
@pytest.mark.no_tsan("Python loads the library")
def test_an_unprivileged_user_gets_each_ranks_own_line(folder, cleanup):
    home = folder / "home"
    tools = home / "environment"
    tools.mkdir(parents=True)
    for path in (MUSTER, MUSTERD, *(BUILD / "client").glob("libmuster.so*")):
        if path.is_file():
            shutil.copy(path, home)
    shutil.copy(PY_SPY, tools)  # Not on the PATH, but beside Python.
    (tools / "python").symlink_to(shutil.which("python3", path=os.defpath) or sys.executable)
    (home / "train.py").write_text(PROGRAM)
    env = {"PATH": os.defpath, "HOME": home, "LD_LIBRARY_PATH": home}
    user = {"env": {**env, "MUSTER_SOCKET": home / "muster.sock"}, "cwd": home}
    if os.geteuid() == 0:
        os.chown(home, 12345, 12345)
        user |= {"user": 12345, "group": 12345, "extra_groups": []}
    own = home / "muster"
    command = [own, "exec", "--", own, "run", "-n", "6", "--", tools / "python", "train.py"]
    job = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, **user))
    cleanup.callback(job.kill)
    assert [read_line(job.stdout) for _ in range(6)] == ["ready\n"] * 6

    load = ("load", 10)
    lines = [("wait", 8), load, load, ("hold_the_gil", 12), ("stop", 14), load]
    places = [f"{name} ({home}/train.py:{line})" for name, line in lines]

    def complete():
        found = job_now(program=own, **user)
        natives = [each["ranks"] for each in found["stacks"] if each["kind"] == "native"]
        has_places = [rank["place"] for rank in found["ranks"]] == places
        return has_places and sum(map(len, natives)) == 6 and found

    found = wait_until(complete)
    assert found["culprits"] == [1, 2, 3, 4, 5] and found["stack_errors"] == []
    pythons = [each for each in found["stacks"] if each["kind"] == "python"]
    assert [each["ranks"] for each in pythons] == [[0], [1, 2], [3], [4], [5]]
    assert "threading.py" in pythons[1]["frames"][0] and pythons[4]["frames"][-1].endswith(" more")
    assert "hunter2" not in json.dumps(found)
    stopped = found["ranks"][4]
    wait_until(lambda: state_of(stopped["pid"]) == "T")
    assert [rank["rank"] for rank in found["ranks"] if rank["state"] == "stopped"] == [4]
    text = muster("why", program=own, **user).stdout
    assert f"  ranks 1,2 are in {places[1]}:\n" in text and f"rank 0 is in {places[0]}\n" in text
    assert "Native stack of rank" in muster("why", "--all", program=own, **user).stdout
    job.kill()
    wait_until(lambda: all(is_gone(rank["pid"]) for rank in found["ranks"]))


@pytest.fixture
def stuck(daemon, spawn):
    """stuck(**env) gives a rank that waits, and one under `muster exec` that has not entered."""

    def start(**env):
        waiter = watch(spawn(env={"MUSTER_JOB": "j"}), 0, 2)
        absent = watch(spawn(prefix=EXEC, env={"MUSTER_JOB": "j", **env}), 1, 2)
        waiter.ok("enter")
        wait_for_job(daemon, lambda job: min(rank.still_ms for rank in job.ranks) > 350)
        return waiter, absent

    return start


@needs_eu_stack
def test_stacks_are_taken_before_a_sigterm_and_stay_in_the_incident(daemon, stuck):
    waiter, absent = stuck()
    assert absent.kill(signal.SIGTERM) == -signal.SIGTERM
    waiter.kill()
    wait_until(lambda: list(daemon.state_dir.rglob("*.incident")))
    daemon.kill(signal.SIGTERM)
    assert "puppet" in job_now()["ranks"][1]["place"]
    assert "rank 1 was in " in absent.stderr()


def test_a_missing_tool_is_named_with_its_package(stuck, folder):
    stuck(PATH=folder)
    text = muster("why").stdout
    assert "because of rank 1" in text and "rank 1: eu-stack is not installed; install" in text


def test_a_tool_that_hangs_holds_nothing_back_and_leaves_no_rank_stopped(daemon, stuck, folder):
    """The stand-in stops the rank, as eu-stack does while it attaches."""
    tool = folder / "eu-stack"
    said = folder / "said"
    tool.write_text(
        "#!/bin/sh\nfor pid; do :; done\nkill -STOP $pid\n"
        f'echo $$ "[$DEBUGINFOD_URLS]" > {said}\nexec sleep 600\n'
    )
    tool.chmod(0o755)
    _, absent = stuck(PATH=f"{folder}:{os.defpath}", DEBUGINFOD_URLS="file:///nowhere")
    assert absent.kill(signal.SIGTERM) == -signal.SIGTERM
    pid, urls = said.read_text().split()
    assert "eu-stack had not finished" in absent.stderr()
    assert urls == "[]" and is_gone(int(pid))
