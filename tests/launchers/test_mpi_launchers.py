"""Jobs that Open MPI's and MPICH's own launchers start."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from harness import DEADLINE_S, MUSTER, PUPPET, wait_until
from harness.mpi import MPICH, MPIRUN
from harness.namespace import in_namespace

LAUNCHERS = {"openmpi": MPIRUN, "mpich": MPICH or shutil.which("mpiexec.hydra")}
PERMITS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
CLOSE_DESCRIPTORS = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
WRAPPERS = {
    "none": list,
    "pid namespace": lambda: in_namespace("true", "--pid", "--fork", "--mount-proc"),
    "closed descriptors": lambda: ["python3", "-c", CLOSE_DESCRIPTORS],
}


@pytest.fixture(params=LAUNCHERS)
def launcher(request):
    return LAUNCHERS[request.param] or pytest.skip(f"needs the launcher of {request.param}")


def start_job(stack, folder, value, *command):
    """Each rank adds the value. It waits first until the file `go` is there."""
    (folder / f"script{value}").write_text(f"open\ninfo\nsum value={value}\nclose\n")
    rank = f'''log=$(mktemp log{value}.XXXXXX); touch "ready.$log"
        until [ -e go ]; do sleep 0.01; done; exec "$0" <script{value} >"$log"'''
    job = subprocess.Popen(
        [*command, "sh", "-c", rank, PUPPET],
        cwd=folder,
        env=os.environ | PERMITS,
        stdin=subprocess.DEVNULL,
    )
    stack.enter_context(job)
    stack.callback(job.terminate)
    return job


def outcome(folder, value):
    """Each rank's number, size and sum."""
    logs = [list(map(json.loads, path.open())) for path in folder.glob(f"log{value}.*")]
    assert all(reply["code"] == "MUSTER_OK" for log in logs for reply in log), logs
    return sorted((log[1]["rank"], log[1]["ranks"], log[2]["out"]) for log in logs)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_two_jobs_at_once_each_meet_and_stay_apart(daemon, folder, launcher, wrapper):
    with ExitStack() as stack:
        jobs = []
        for value in (1, 100):  # One after the other, since Open MPI's starts can collide.
            jobs.append(start_job(stack, folder, value, launcher, "-n", "2", *WRAPPERS[wrapper]()))
            wait_until(lambda: len(list(folder.glob("ready.*"))) == 2 * len(jobs))
        (folder / "go").touch()
        assert [job.wait(DEADLINE_S) for job in jobs] == [0, 0]
    for value in (1, 100):
        assert outcome(folder, value) == [(0, 2, 2 * value), (1, 2, 2 * value)]


@pytest.mark.parametrize("is_inner", [False, True])
def test_the_inner_of_two_launchers_counts(daemon, folder, launcher, is_inner):
    (folder / "go").touch()
    outer, inner = ([MUSTER, "run"], [launcher]) if is_inner else ([launcher], [MUSTER, "run"])
    with ExitStack() as stack:
        job = start_job(stack, folder, 1, *outer, "-n", "1", *inner, "-n", "3")
        assert job.wait(DEADLINE_S) == 0
    assert outcome(folder, 1) == [(rank, 3, 3) for rank in range(3)]
