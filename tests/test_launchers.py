"""Rank, size and job come from the innermost launcher when the options leave them unset."""

import json
import shutil
import subprocess

import pytest

from harness import DEADLINE_S, PUPPET, wait_all


def torchrun(rank, ranks, host_rank, host_ranks, attempt=0):
    return {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": host_rank,
        "LOCAL_WORLD_SIZE": host_ranks,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "MASTER_PORT": 29500,
    }


def openmpi(rank, ranks, host_rank, host_ranks, attempt=0):
    return {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": ranks,
        "OMPI_COMM_WORLD_LOCAL_RANK": host_rank,
        "OMPI_COMM_WORLD_LOCAL_SIZE": host_ranks,
        "PMIX_NAMESPACE": 4711 + attempt,
    }


def mpich(rank, ranks, host_rank, host_ranks, attempt=0):
    return {
        "PMI_RANK": rank,
        "PMI_SIZE": ranks,
        "MPI_LOCALRANKID": host_rank,
        "MPI_LOCALNRANKS": host_ranks,
        "PMI_PORT": f"node:{4000 + attempt}",
    }


def slurm(rank, ranks, host_rank, host_ranks, attempt=0):
    elsewhere = ranks - host_ranks
    return {
        "SLURM_PROCID": rank,
        "SLURM_STEP_NUM_TASKS": ranks,
        "SLURM_LOCALID": host_rank,
        "SLURM_NODEID": int(elsewhere > 0),
        "SLURM_STEP_TASKS_PER_NODE": f"{elsewhere},{host_ranks}" if elsewhere else host_ranks,
        "SLURM_JOB_ID": 77,
        "SLURM_STEP_ID": 0,
        "SLURM_RESTART_COUNT": attempt,
    }


def muster_run(rank, ranks, *_):
    return {"MUSTER_RANK": rank, "MUSTER_RANKS": ranks, "MUSTER_JOB": "mine"}


LAUNCHERS = [torchrun, openmpi, mpich, slurm]


@pytest.fixture
def seat(daemon, spawn):
    """seat(env, **options) gives the (rank, ranks) that an open comes to."""

    def open_under(env, **options):
        puppet = spawn(env=env)
        puppet.ok("open", **options)
        info = puppet.ok("info")
        return info.rank, info.ranks

    return open_under


@pytest.mark.parametrize("launcher", [*LAUNCHERS, muster_run])
def test_a_launchers_ranks_meet_with_no_options(daemon, spawn, launcher):
    ranks = [spawn(env=launcher(rank, 3, rank, 3)) for rank in range(3)]
    for rank, puppet in enumerate(ranks):
        puppet.ok("open", no_options=1)
        assert puppet.ok("info").rank == rank
    wait_all(ranks)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_another_attempt_is_another_job(daemon, seat, launcher):
    for attempt in (0, 1):
        assert seat(launcher(0, 2, 0, 2, attempt)) == (0, 2)
    assert len({barrier["job"] for barrier in daemon.barriers()}) == 2


@pytest.mark.parametrize(
    ("outer", "inner"),
    [(slurm, torchrun), (slurm, openmpi), (slurm, mpich), (openmpi, torchrun), (mpich, torchrun)]
    + [(launcher, muster_run) for launcher in LAUNCHERS],
)
def test_the_innermost_launcher_wins(seat, outer, inner):
    assert seat(outer(5, 8, 1, 4) | inner(2, 3, 2, 3)) == (2, 3)


def test_options_beat_variables(daemon, seat):
    assert seat(muster_run(0, 2), rank=4, ranks=5, job="given") == (4, 5)
    assert seat(torchrun(0, 2, 0, 2), rank=1) == (1, 2)
    assert daemon.barriers(job="given")


def test_a_slurm_batch_script_is_no_launcher(daemon, spawn):
    batch = {"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_JOB_ID": 77}
    spawn(env=batch).call("open").expect("INVALID", "srun")


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("options", [{}, {"rank": 5, "ranks": 8}, {"rank": 1, "ranks": 4}])
def test_a_job_that_spans_hosts_is_refused(daemon, spawn, launcher, options):
    refused = spawn(env=launcher(5, 8, 1, 4)).call("open", **options)
    refused.expect("UNSUPPORTED", "spans hosts", "this_host")
    assert daemon.barriers() == []


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_this_host_meets_only_the_ranks_here(seat, launcher):
    assert seat(launcher(5, 8, 1, 4), this_host=1) == (1, 4)


def test_a_barrier_of_its_own_job_and_size_is_not_the_launchers(seat):
    assert seat(torchrun(5, 8, 1, 4), job="loaders", rank=0, ranks=2) == (0, 2)


@pytest.mark.parametrize(("node", "host_ranks"), [(0, 2), (2, 2), (3, 1), (4, 3), (5, 3)])
def test_slurms_folded_task_counts_are_read(seat, node, host_ranks):
    counts = {"SLURM_STEP_TASKS_PER_NODE": "2(x3),1,3(x2)", "SLURM_NODEID": node}
    assert seat(slurm(0, 13, 0, 1) | counts, this_host=1) == (0, host_ranks)


@pytest.mark.parametrize(
    ("launcher", "variable", "text"),
    [(muster_run, "MUSTER_RANK", text) for text in ("one", "1x", "-1", "4294967296", "1\n")]
    + [(torchrun, "WORLD_SIZE", "2.0"), (openmpi, "OMPI_COMM_WORLD_LOCAL_SIZE", "?")]
    + [(slurm, "SLURM_STEP_TASKS_PER_NODE", text) for text in ("2(x", "2(x0)", "x")],
)
def test_a_garbled_variable_is_named(daemon, spawn, launcher, variable, text):
    spawn(env=launcher(0, 2, 0, 2) | {variable: text}).call("open").expect("INVALID", variable)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_ranks_meet_under_a_real_mpirun(daemon, folder):
    (folder / "script").write_text("open\ninfo\nwait\nclose\n")
    permits = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    jobs = set()
    for launch in ("first", "second"):
        rank = f'exec "$0" < script > {launch}.$$'
        command = ["mpirun", "-n", "3", "sh", "-c", rank, PUPPET]
        subprocess.run(
            command, cwd=folder, env=daemon.env | permits, timeout=DEADLINE_S, check=True
        )
        logs = [path.read_text().splitlines() for path in folder.glob(f"{launch}.*")]
        infos, waits = ([json.loads(log[line]) for log in logs] for line in (1, 2))
        assert sorted((info["rank"], info["ranks"]) for info in infos) == [(0, 3), (1, 3), (2, 3)]
        assert {(wait["code"], wait["release"]) for wait in waits} == {
            ("MUSTER_OK", max(wait["arrival"] for wait in waits))
        }
        jobs |= {info["job"] for info in infos}
    assert len(jobs) == 2
