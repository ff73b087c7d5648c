"""muster.watch(), muster.stragglers() and muster.mark(), none of which may raise into a job."""

import json
import shutil
import sys

from harness.adapters import calls
from harness.cli import muster as cli
from harness.python import (
    PACKAGE_HOME,
    TORCH_PYTHON,
    finish,
    import_muster,
    needs,
    script,
    started,
)
from harness.waiting import wait_until
from harness.watching import job_in_file

muster = import_muster()


def jobs_on_disk(daemon, kind):
    paths = wait_until(lambda: list(daemon.state_dir.rglob(f"*.{kind}.incident")), kind)
    return [job_in_file(path) for path in paths]


@needs("torch")
def test_watch_works_after_init_and_for_workers(daemon, folder):
    source = """
        import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp, muster

        def join(rank, name):
            dist.init_process_group("gloo", f"file://{sys.argv[1]}/{name}", rank=rank, world_size=2)

        def watch_late(rank):
            join(rank, "late")
            dist.barrier()
            assert muster.watch() and muster.watch() and "MUSTER_WATCHES_NCCL" not in os.environ
            dist.all_reduce(torch.ones(3))

        def fail(rank):
            join(rank, "early")
            dist.barrier()
            if rank:
                raise ValueError("batch")
            dist.barrier()

        mp.start_processes(watch_late, nprocs=2, start_method="fork")
        assert muster.watch() and os.environ["NCCL_PROFILER_PLUGIN"].endswith("libmuster-nccl.so")
        try:
            mp.start_processes(fail, nprocs=2, start_method="fork")
        except mp.ProcessRaisedException:
            print("raised")
    """
    with started(TORCH_PYTHON, script(folder, source), folder) as process:
        assert "raised" in finish(process)
    (late,) = jobs_on_disk(daemon, "summary")
    assert [calls(r, r.groups[0]) for r in late.ranks] == [[("all_reduce float32", 3)]] * 2
    failed = wait_until(lambda: [j for j in jobs_on_disk(daemon, "ending") if j.ended_ns])
    assert failed[0].ranks[1].how == '"ValueError: batch"'


@needs("torch")
def test_watch_before_the_import_of_torch_and_a_mark_in_a_loader(daemon, folder):
    source = """
        import sys, muster
        assert muster.watch()
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=0, world_size=1)
        dist.barrier()
        loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: muster.mark())
        print(list(loader), muster.mark() > 0, list(loader))
    """
    job = {"MUSTER_RANK": 0, "MUSTER_RANKS": 1, "MUSTER_JOB": "job"}
    with started(TORCH_PYTHON, script(folder, source), folder, **job) as process:
        assert finish(process) == "[0] True [0]\n"
    (rank,) = next(job for job in jobs_on_disk(daemon, "summary") if job).ranks
    assert calls(rank, rank.groups[0]) == [("barrier", 0)]


def test_watch_says_why_it_cannot_start(folder):
    shutil.copytree(PACKAGE_HOME / "muster", folder / "muster")
    (folder / "muster/bin/muster").unlink()
    source = "import muster; print(muster.watch())"
    with started(sys.executable, "-Werror", "-c", source, PYTHONPATH=folder) as process:
        warning, result = finish(process).splitlines()
    assert "watches nothing" in warning and "bin/muster" in warning and result == "False"


def test_stragglers_tells_of_a_failure_in_its_text(daemon):
    for job, phrase in [(None, "no job"), ("-absent", "-absent")]:
        verdict = muster.stragglers(job)
        assert not verdict.is_judged and not verdict.found and phrase in str(verdict)


def marks(source, **env):
    with started(sys.executable, "-Werror", "-c", f"import muster, os\n{source}", **env) as process:
        return finish(process).splitlines()


def test_a_mark_without_a_daemon_warns_once():
    job = {"MUSTER_RANK": 0, "MUSTER_RANKS": 1}
    warning, stamps = marks("print(muster.mark(), muster.mark())", **job)
    assert "recorded nothing" in warning and "no-daemon.sock" in warning and stamps == "0 0"


def test_a_mark_without_a_launcher_warns_once(daemon):
    warning, stamps = marks("print(muster.mark(), muster.mark())")
    assert "recorded nothing" in warning and "torchrun" in warning and stamps == "0 0"


def test_a_bad_label_and_a_forked_child_record_nothing(open_ranks):
    open_ranks(1, ranks=2, name="marks", job="job")
    source = """if True:
        print(muster.mark() > 0, muster.mark("x" * 200), muster.mark(5), flush=True)
        if os.fork() == 0:
            os._exit(muster.mark() != 0)
        print(os.wait()[1], muster.mark() > 0)
    """
    warning, *printed = marks(source, MUSTER_RANK=1, MUSTER_RANKS=2, MUSTER_JOB="job")
    assert "200 bytes" in warning and printed == ["True 0 0", "0 True"]
    (barrier,) = json.loads(cli("history", "--json", status=0).stdout)["barriers"]
    assert barrier["marks"]["count"] == 2
