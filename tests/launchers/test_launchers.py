"""Rank, size and job come from the innermost launcher when the options leave them unset."""

import os
import re

import pytest

from harness import ROOT, results, wait_all
from harness.cli import muster
from harness.cluster import launcher_variables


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


def torch(rank, ranks, host_rank, host_ranks, attempt=0):
    return launcher_variables(rank, ranks, host_rank, host_ranks) | {"MASTER_PORT": 29500 + attempt}


def deepspeed(rank, ranks, host_rank, host_ranks, attempt=0):
    return {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": host_rank,
        "LOCAL_SIZE": host_ranks,
        "MASTER_PORT": 29500 + attempt,
    }


def kubeflow(rank, ranks, *_):
    """One rank in each pod."""
    return {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "PET_NNODES": ranks,
        "PET_NODE_RANK": rank,
        "MASTER_ADDR": "train-master-0",
        "MASTER_PORT": 23456,
    }


def lightning(rank, ranks, *_, node=0):
    return {
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "NODE_RANK": node,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 41234,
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


LAUNCHERS = [torchrun, deepspeed, torch, openmpi, mpich, slurm]


@pytest.fixture
def seat(daemon, spawn):
    """seat(env, **options) gives the (rank, ranks) that an open comes to."""

    def open_under(env, **options):
        puppet = spawn(env=env)
        puppet.ok("open", **options)
        info = puppet.ok("info")
        return info.rank, info.ranks

    return open_under


@pytest.mark.parametrize("launcher", [*LAUNCHERS, lightning, muster_run])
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
    + [(slurm, lightning), (openmpi, deepspeed)]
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


def test_the_manuals_table_has_the_variables_that_are_tested():
    table = (
        (ROOT / "docs/reference/library.md").read_text().split("## Launchers")[1].split("###")[0]
    )
    for launcher in [*LAUNCHERS, kubeflow, lightning, muster_run]:
        rank_and_size = list(launcher(0, 1, 0, 1))[:2]
        assert re.search(r"\| `{}`, `{}` \|".format(*rank_and_size), table), launcher


def test_lightnings_ranks_are_not_the_one_task_of_their_slurm_step(seat):
    step = slurm(0, 1, 0, 1)
    assert [seat(step | lightning(rank, 2)) for rank in range(2)] == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        (slurm(0, 1, 0, 1) | {"WORLD_SIZE": 2}, ["SLURM_STEP_NUM_TASKS is 1", "WORLD_SIZE is 2"]),
        (muster_run(0, 1) | torchrun(0, 2, 0, 2), ["MUSTER_RANKS is 1", "WORLD_SIZE is 2"]),
        (openmpi(1, 2, 1, 2) | {"RANK": 0, "WORLD_SIZE": 1}, ["WORLD_SIZE is 1", "_SIZE is 2"]),
        (slurm(0, 2, 0, 2) | {"MUSTER_RANKS": 1}, ["MUSTER_RANKS is 1", "_TASKS is 2"]),
        (slurm(1, 2, 1, 2) | {"RANK": 0, "WORLD_SIZE": 2}, ["RANK is 0", "SLURM_PROCID is 1"]),
    ],
)
def test_stale_variables_are_refused_by_name(daemon, spawn, variables, names):
    spawn(env=variables).call("open").expect("INVALID", *names, "unset")
    assert daemon.barriers() == []


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"RANK": 2, "WORLD_SIZE": 4, "MASTER_ADDR": "node0", "MASTER_PORT": 1}, "MASTER_ADDR"),
        (lightning(0, 4, node=1), "NODE_RANK"),
        (slurm(2, 4, 0, 2) | muster_run(0, 3), "SLURM_STEP_NUM_TASKS"),
    ],
)
def test_a_job_that_may_span_hosts_is_refused_by_name(daemon, spawn, variables, name):
    spawn(env=variables).call("open").expect("UNSUPPORTED", name, "MUSTER_HOST_RANKS")


def srun_with(*names):
    """A wrapper copies Slurm's rank and size into these."""
    return lambda *place: slurm(*place) | dict(zip(names, place[:2], strict=True))


def by_hand(rank, ranks, host_rank, host_ranks):
    place = {"MUSTER_HOST_RANK": host_rank, "MUSTER_HOST_RANKS": host_ranks}
    return muster_run(rank, ranks) | place


@pytest.mark.parametrize(
    ("launcher", "host_ranks"),
    [
        (srun_with("RANK", "WORLD_SIZE"), 2),
        (srun_with("MUSTER_RANK", "MUSTER_RANKS"), 2),
        (lambda *place: deepspeed(*place) | {"MUSTER_JOB": "run 7"}, 2),
        (lambda *place: kubeflow(*place) | {"MUSTER_JOB": "run 7"}, 1),
        (by_hand, 2),
        (lambda *place: slurm(*place) | {"LOCAL_RANK": place[2], "WORLD_SIZE": place[1]}, 2),
    ],
)
def test_two_hosts_make_one_barrier(start_hosts, spawn, launcher, host_ranks):
    ranks = []
    for host in start_hosts(2):
        for host_rank in range(host_ranks):
            place = launcher(len(ranks), 2 * host_ranks, host_rank, host_ranks)
            ranks.append(spawn(env=place | {"MUSTER_SOCKET": host.socket}))
            ranks[-1].ok("open")
    sums = results(rank.send("sum", value=1) for rank in ranks)
    assert [reply.expect("OK").out for reply in sums] == [len(ranks)] * len(ranks)


@pytest.mark.parametrize("launcher", [deepspeed, kubeflow, torch, mpich])
def test_a_job_across_hosts_that_has_no_name_of_its_own_is_refused(start_hosts, spawn, launcher):
    start_hosts(1)
    spawn(env=launcher(2, 4, 0, 2)).call("open").expect("UNSUPPORTED", "set MUSTER_JOB")


@pytest.mark.parametrize(
    ("launcher", "node"), [(deepspeed, "CROSS_RANK"), (openmpi, "PMIX_HOSTNAME")]
)
def test_two_nodes_of_one_job_may_share_a_daemon(start_hosts, spawn, launcher, node):
    (host,) = start_hosts(1)
    ranks = []
    for rank in range(4):
        place = launcher(rank, 4, rank % 2, 2) | {node: rank // 2, "MUSTER_JOB": "run 7"}
        ranks.append(spawn(env=place))
        ranks[-1].ok("open")
        ranks[-1].ok("open", h=1, name="local", this_host=1)
    sums = results(rank.send("sum", value=index) for index, rank in enumerate(ranks))
    local = results(rank.send("sum", h=1, value=index) for index, rank in enumerate(ranks))
    assert [reply.expect("OK").out for reply in sums + local] == [6] * 4 + [1, 1, 5, 5]


def under_muster_run(ranks, **inherited):
    """The variables that it gives its first rank."""
    env = os.environ | {name: str(value) for name, value in inherited.items()}
    lines = muster("run", "-n", ranks, "--", "env", env=env, status=0).stdout.splitlines()
    given = dict(line.split("=", 1) for line in lines if line.startswith("MUSTER_"))
    return inherited | given | {"MUSTER_RANK": 0}


def assert_two_jobs(spawn, start):
    """start(job, rank) gives the variables and the options for the jobs 1 and 100."""
    ranks = {}
    for job, rank in [(1, 0), (100, 1), (1, 1), (100, 0)]:
        variables, options = start(job, rank)
        ranks[job, rank] = spawn(env=variables)
        ranks[job, rank].ok("open", **options)
    sums = results(puppet.send("sum", value=job) for (job, _), puppet in ranks.items())
    assert [reply.expect("OK").out for reply in sums] == [2, 200, 2, 200]


@pytest.mark.parametrize("gives_numbers", [False, True])
def test_the_tasks_of_a_job_array_stay_apart_under_one_name(daemon, spawn, gives_numbers):
    def start(job, rank):
        variables = slurm(rank, 2, rank, 2) | {"SLURM_JOB_ID": job, "MUSTER_JOB": "sweep"}
        return variables, {"rank": rank, "ranks": 2} if gives_numbers else {}

    assert_two_jobs(spawn, start)


@pytest.mark.parametrize("name", [{}, {"MUSTER_JOB": "sweep"}])
def test_a_schedulers_jobs_stay_apart_on_a_port_that_neither_binds(daemon, spawn, name):
    assert_two_jobs(
        spawn, lambda job, rank: (torch(rank, 2, rank, 2) | {"SLURM_JOB_ID": job} | name, {})
    )


@pytest.mark.parametrize("outer", [slurm, openmpi, under_muster_run])
def test_each_of_a_launchers_ranks_may_start_a_job_on_a_port_of_its_own(daemon, spawn, outer):
    if outer is under_muster_run:
        first = under_muster_run(2)
        tasks = {1: first, 100: first | {"MUSTER_RANK": 1}}
    else:
        tasks = {1: outer(0, 2, 0, 2), 100: outer(1, 2, 1, 2)}
    assert_two_jobs(
        spawn, lambda job, rank: (tasks[job] | {"MASTER_PORT": job}, {"rank": rank, "ranks": 2})
    )


def test_a_launch_id_keeps_jobs_of_one_name_apart(daemon, spawn):
    assert_two_jobs(
        spawn, lambda job, rank: ({}, {"job": "j", "rank": rank, "ranks": 2, "launch_id": job})
    )


@pytest.mark.parametrize("name", [{}, {"MUSTER_JOB": "mine"}])
def test_ranks_of_one_host_may_spell_the_master_in_their_own_ways(daemon, spawn, name):
    addresses = enumerate(["localhost", "trainer0"])
    ranks = [spawn(env=torch(r, 2, r, 2) | {"MASTER_ADDR": at} | name) for r, at in addresses]
    for rank in ranks:
        rank.ok("open")
    wait_all(ranks)


def test_one_ranks_own_port_does_not_split_a_job(daemon, spawn):
    first = under_muster_run(2)
    second = first | {"MUSTER_RANK": 1, "WORLD_SIZE": 2, "MASTER_PORT": 5}
    ranks = [spawn(env=variables) for variables in (first, second)]
    for rank in ranks:
        rank.ok("open")
    wait_all(ranks)


def test_ranks_that_are_given_beside_stale_variables_meet(daemon, spawn):
    shell = slurm(0, 2, 0, 2) | {"WORLD_SIZE": 2, "MASTER_PORT": 5}
    ranks = [spawn(env=shell | {"RANK": rank}) for rank in range(2)]
    for rank, puppet in enumerate(ranks):
        puppet.ok("open", rank=rank)
    wait_all(ranks)


def test_a_launcher_in_muster_run_shows_though_its_numbers_were_inherited(seat):
    outer = under_muster_run(1, RANK=0, WORLD_SIZE=2)
    assert seat(outer, name="alone") == (0, 1)
    assert seat(outer | deepspeed(0, 2, 0, 2)) == (0, 2)


def test_a_wrappers_local_rank_is_no_launcher(seat):
    assert seat(under_muster_run(2, WORLD_SIZE=8) | {"LOCAL_RANK": 0}) == (0, 2)
