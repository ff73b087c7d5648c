"""Real PyTorch jobs with planted faults, as `muster why` and `muster history` tell of them."""

import json
import shutil
from pathlib import Path

import pytest

from harness import MUSTER
from harness.cli import muster, read_line
from harness.python import TORCH_PYTHON, finish, has_module, import_muster, started
from harness.torch_jobs import MARKS, PROGRAM, line_of, torch_jobs
from harness.waiting import wait_until

import_muster()
pytestmark = MARKS

HAS_STACKS = Path(TORCH_PYTHON).with_name("py-spy").exists() or shutil.which("py-spy")


def diagnosis(name, holds):
    def ask():
        jobs = json.loads(muster("why", "--json", name).stdout or "{}").get("jobs", [])
        return next(filter(holds, jobs), None)

    try:
        return wait_until(ask, f"the diagnosis of {name}")
    finally:
        print(muster("why", name).stdout)


def waits_of(job):
    return sorted(
        (wait["group"]["name"], wait["waiting"], [each["rank"] for each in wait["missing"]])
        for wait in job["waits"]
    )


def hang(name, culprit, waits):
    """The diagnosis, once the job has got to its hang."""

    def holds(job):
        is_paused = f"{PROGRAM}:{line_of('pause')}" in str(job["ranks"][culprit]["place"])
        return waits_of(job) == waits and (is_paused or not HAS_STACKS)

    job = diagnosis(name, holds)
    assert job["culprits"] == [culprit] and job["is_fully_watched"]
    return job


def frames_of(job, rank):
    stacks = (s for s in job["stacks"] if s["kind"] == "python" and rank in s["ranks"])
    return "\n".join(frame for stack in stacks for frame in stack["frames"])


def check_hangs(jobs):
    for name, label, comment in [
        ("hang_before_backward", "all_reduce float32", "backward"),
        ("hang_in_fsdp", "reduce_scatter float32", "backward"),
        *[("hang_in_accelerate", "all_reduce float32", "accelerate")] * has_module("accelerate"),
        ("hang_in_loader", "all_reduce float32", "backward"),
    ]:
        jobs.start(name)
        job = hang(name, 1, [("world", [0, 2], [1])])
        (wait,) = job["waits"]
        assert (wait["file"], wait["line"]) == (str(PROGRAM), line_of(comment)), name
        assert wait["label"] == label and wait["missing"][0]["state"] == "not_entered"
    assert not HAS_STACKS or f"{PROGRAM}:{line_of('loader')}" in frames_of(job, 1)

    jobs.start("hang_in_mesh", 4)
    hang("hang_in_mesh", 3, [("column", [0], [2]), ("column", [1], [3]), ("row", [2], [3])])


def check_mismatches(jobs):
    right = ([0, 2], "all_reduce float32", 3, line_of("metric"))
    for name, wrong in {
        "skip": ([1], "all_reduce float32", 10, line_of("backward")),
        "other_call": ([1], "broadcast float32 from rank 0", 3, line_of("other call")),
        "other_size": ([1], "all_reduce float32", 5, line_of("other size")),
    }.items():
        jobs.start(name)

        def has_all(job):
            # Gloo may let the majority go on, and the state then follows once they stand still.
            sides = job["mismatch"]["sides"] if job["state"] == "mismatch" else []
            return sum(len(side["ranks"]) for side in sides) == 3

        job = diagnosis(name, has_all)
        sides = job["mismatch"]["sides"]
        assert [(s["ranks"], s["label"], s["count"], s["line"]) for s in sides] == [right, wrong]
        assert job["culprits"] == [1]


def test_hangs_and_mismatches_name_the_rank_and_the_line(daemon, folder):
    with torch_jobs(folder) as jobs:
        check_hangs(jobs)
        check_mismatches(jobs)
        jobs.start("raises_and_cleans_up")
        job = diagnosis("raises_and_cleans_up", lambda job: all(r["how"] for r in job["ranks"]))
        assert job["culprits"] == [1] and "ValueError" in job["ranks"][1]["how"]


def torchrun(folder, job, *options):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [TORCH_PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    with started(MUSTER, "exec", "--", *launcher, *options, PROGRAM, folder, job) as process:
        log = finish(process, 1)
    (job,) = json.loads(muster("why", "--json").stdout)["jobs"]
    print(muster("why").stdout)
    assert job["culprits"] == [1] and job["first_to_go"] == 1
    assert log.count("rank 1 went first") == 1, log
    return job["ranks"][1]["how"]


def test_the_rank_that_raised_under_torchrun_went_first(daemon, folder):
    assert "ValueError: bad batch" in torchrun(folder, "raises")


def test_the_rank_that_was_killed_under_torchrun_went_first(daemon, folder):
    how = torchrun(folder, "is_killed", "--run-path", "--start-method=fork")
    assert not how or "signal 9" in how  # Only a new kernel tells others than the parent.


def verdict(name, count):
    """Once the job has made that many collectives."""

    def ask():
        told = json.loads(muster("history", "--json", name).stdout or "{}")
        is_through = any(barrier["count"] >= count for barrier in told.get("barriers", []))
        return is_through and told["jobs"][0]

    job = wait_until(ask, f"the history of {name}")
    print(job["text"])
    assert job["is_judged"]
    return job["stragglers"]


@pytest.mark.daemon_config({"warn_after": "1s"})
def test_a_slow_rank_is_named_and_a_healthy_or_late_job_is_left_alone(daemon, folder):
    with torch_jobs(folder) as jobs:
        jobs.start("slow_backward")
        wait_until(lambda: read_line(jobs.process.stdout) == "[(2,)]\n", "muster.stragglers()")
        (slow,) = verdict("slow_backward", 60)
        assert slow["ranks"] == [2] and slow["late_ns"] == pytest.approx(50e6, rel=0.5)
        assert slow["cost_ns"] == pytest.approx(30 * 50e6, rel=0.5)

        jobs.start("healthy")
        # A busy machine can really hold up one rank for a while, which then is rightly named.
        wait_until(lambda: verdict("healthy", 120) == [], "a verdict that names nobody")

        jobs.start("works_alone")
        assert hang("works_alone", 0, [("world", [1, 2], [0])])["state"] in ("waiting", "late")
        told = "Job works_alone is stuck because of rank 0"
        wait_until(lambda: told in read_line(jobs.process.stdout), "the diagnosis in the log")
        jobs.let_go("works_alone")
        assert told not in finish(jobs.process)


def test_a_slow_host_is_named_with_the_jobs_ranks(start_hosts, folder):
    first, second = start_hosts(2)
    with (
        torch_jobs(folder, MUSTER_SOCKET=first.socket) as quick,
        torch_jobs(folder, MUSTER_SOCKET=second.socket) as slow,
    ):
        quick.start("slow_host", 4, [0, 1])
        slow.start("slow_host", 4, [2, 3])
        (found,) = verdict("slow_host", 40)
    assert (found["host"], found["ranks"], found["is_whole_host"]) == ("host1", [2, 3], True)
    assert found["late_ns"] == pytest.approx(100e6, rel=0.5)
