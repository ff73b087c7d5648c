"""What the adapter for PyTorch logs, and that it does the job no harm."""

import os
import shutil
import sys

import pytest

from harness import BUILD
from harness.adapters import calls, transfer
from harness.python import PACKAGE_HOME, TORCH_PYTHON, finish, import_muster, script, started
from harness.torch_jobs import MARKS, PROGRAM, line_of, torch_jobs
from harness.waiting import wait_until
from harness.watching import job_in_file, wait_for_job

import_muster()
pytestmark = MARKS

ALL_REDUCE = ("all_reduce float32", 3)
BARRIER = ("barrier", 0)


def log_of(rank):
    return [(group.name, calls(rank, group)) for group in rank.groups]


def sites_of(rank):
    sites = [rank.sites[site - 1] for site in rank.groups[0].sites]
    assert {site.file for site in sites} == {str(PROGRAM)}
    return [site.line for site in sites]


def ranks_at(daemon, name, last, size=2):
    """The job's ranks, once the newest call of a group in each is `last`."""

    def holds(job):
        there = [any(log[-1:] == [last] for _, log in log_of(rank)) for rank in job.ranks]
        return job.job == name and there == [True] * size

    return wait_for_job(daemon, holds, history=64).ranks


def check_every_call_and_group(daemon, jobs):
    jobs.start("all_calls")
    job = wait_for_job(
        daemon,
        lambda job: [log_of(rank)[-1:] for rank in job.ranks] == [[("world", [BARRIER])]] * 3,
        history=64,
    )
    world = [
        ALL_REDUCE,
        ("broadcast int64 from rank 1", 3),
        ("reduce float32 to rank 2", 3),
        ("all_gather float32", 6),
        ("gather float32 to rank 0", 2),
        ("scatter float32 from rank 0", 2),
        ("reduce_scatter float32", 6),
        ("all_to_all", 0),
    ]
    pair, ends = ("pair", [("broadcast float32 from rank 2", 1)]), ("ends", [BARRIER])
    rest = [("pg 3", [BARRIER]), ("world", [BARRIER])]
    for rank, own in zip(job.ranks, [[ends], [pair], [pair, ends]], strict=True):
        assert log_of(rank) == [("world", world), *own, *rest]
        assert [group.is_closed for group in rank.groups] == [True] * (len(own) + 2) + [False]
        assert not rank.notices
    groups = [group for rank in job.ranks for group in rank.groups]
    assert len({group.id for group in groups}) == 5
    members = {group.name: group.members for group in groups if group.members}
    assert members == {"pair": [1, 2], "ends": [0, 2]}
    assert transfer(job.ranks[1]) == ("send float32", 2, False)
    assert transfer(job.ranks[2]) == ("recv float32", 1, False)


def check_nothing_counts_twice(daemon, jobs):
    world = ("world", [ALL_REDUCE])
    for name, expected in {
        "debug_wrapper": [world],
        "own_backend": [world],
        "gloo_as_nccl": [world, ("mixed", [])],
        "gloo_as_old_nccl": [
            world,
            ("nccl", [("all_reduce float32", 1)]),
            ("mixed", [("all_reduce float32", 2)]),
        ],
    }.items():
        jobs.start(name, 2)
        for rank in ranks_at(daemon, name, ALL_REDUCE):
            assert (log_of(rank), rank.notices) == (expected, []), name


def check_call_sites(daemon, jobs):
    jobs.start("autograd_thread", 2)
    assert sites_of(ranks_at(daemon, "autograd_thread", ALL_REDUCE)[0]) == [line_of("waits")]
    jobs.start("compiled", 2)
    rank = ranks_at(daemon, "compiled", BARRIER)[0]
    assert len(sites_of(rank)) == 3 and sites_of(rank)[1] == line_of("graph break")


def test_what_is_logged(daemon, folder):
    with torch_jobs(folder) as jobs:
        check_every_call_and_group(daemon, jobs)
        check_nothing_counts_twice(daemon, jobs)
        check_call_sites(daemon, jobs)
        jobs.start("cannot_describe", 2)
        failed = wait_for_job(
            daemon, lambda job: job.job == "cannot_describe" and job.ranks[-1].notices
        )
        assert "could not be described" in failed.ranks[-1].notices[0]
        ranks = ranks_at(daemon, "cannot_describe", BARRIER)
        assert [rank.groups[0].entered for rank in ranks] == [2, 2]
        jobs.start("frees_tensors", 2)
        ranks_at(daemon, "frees_tensors", BARRIER)
        jobs.start("no_hooks", 2)
        wait_for_job(daemon, lambda job: job.job == "no_hooks" and job.ranks[0].notices)
        jobs.let_go("no_hooks")
        assert finish(jobs.process).count("so its gloo groups are not watched") == 1


def test_an_installed_adapter_loads_and_a_group_may_outlive_python(daemon, folder):
    if not shutil.which("meson"):
        pytest.skip("needs Meson")
    with started("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder) as install:
        finish(install)
    (installed,) = folder.glob("**/bin/muster")
    source = """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=0, world_size=1)
        dist.barrier()
        torch._C._distributed_c10d._set_process_group(dist.group.WORLD)  # C++ keeps it to the end.
        print(*{line.split()[-1] for line in open("/proc/self/maps") if "libmuster.so" in line})
    """
    command = [TORCH_PYTHON, script(folder, source), folder]
    with started(installed, "exec", "--", *command, PYTHONPATH="") as job:
        (library,) = finish(job).split()
    assert library.startswith(str(folder))
    (path,) = wait_until(lambda: list(daemon.state_dir.rglob("*.summary.incident")))
    assert log_of(job_in_file(path).ranks[0]) == [("world", [BARRIER])]


def test_the_folder_shadows_nothing_and_is_inert_without_muster_exec():
    source = """if True:
        import importlib.metadata, pkgutil, sys
        print(*(module.name for module in pkgutil.iter_modules(sys.argv[1:])))
        (entry,) = importlib.metadata.entry_points(group="torch.backends", name="muster")
        entry.load()()
        print(*(name for name in sys.modules if "muster" in name or name == "torch"))
    """
    for adapter in (BUILD / "adapters/python", PACKAGE_HOME / "muster/adapters/python"):
        with started(TORCH_PYTHON, "-c", source, adapter, PYTHONPATH=adapter) as process:
            assert finish(process) == "_muster_torch\n_muster_torch\n"


def test_the_packages_muster_exec_finds_its_adapters(daemon):
    with started(sys.executable, "-m", "muster", "exec", "--", "env") as process:
        found = dict(line.partition("=")[::2] for line in finish(process).splitlines())
    adapters = PACKAGE_HOME / "muster/adapters"
    assert found["PYTHONPATH"].endswith(f"{os.pathsep}{adapters}/python")
    assert found["NCCL_PROFILER_PLUGIN"] == f"{adapters}/libmuster-nccl.so"


def test_a_job_runs_on_without_a_daemon(folder):
    source = """
        import sys, torch.distributed as dist
        dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=0, world_size=1)
        dist.barrier()
        print("_muster_torch.groups" in sys.modules)
        dist.destroy_process_group()
    """
    exec_left = {"MUSTER_EXEC": "1 1 1", "PYTHONPATH": BUILD / "adapters/python"}
    with started(TORCH_PYTHON, script(folder, source), folder, **exec_left) as job:
        assert finish(job) == "True\n"
