"""<muster/mpi.h>, in a program that is compiled for Open MPI and for MPICH."""

import functools
import re

import pytest

from harness import ROOT
from harness.mpi import IN_PIECES, Mpi, lines_of

pytestmark = [pytest.mark.no_asan("MPI leaks"), pytest.mark.no_tsan("MPI has its own atomics")]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """jobs(name)(ranks, *arguments) gives each rank's line."""

    @functools.cache
    def of(name):
        mpi, job = Mpi(name), tmp_path_factory.mktemp(name) / "job"
        mpi.compile(ROOT / "tests/programs/mpi_barrier.c", job)

        def run(ranks, *arguments, wrapper=(), **env):
            return lines_of(mpi.run(ranks, *wrapper, job, *arguments, **env))

        return run

    return of


@pytest.fixture(params=["openmpi", "mpich"])
def run(request, jobs):
    return jobs(request.param)


def test_every_communicator_gets_a_barrier_of_its_own_ranks(daemon, run):
    assert run(4, "grid") == [
        "0/4,4=15 0/2,2=3 1/2,2=5 0/4,4=15",
        "1/4,4=15 1/2,2=3 1/2,2=10 1/4,4=15",
        "2/4,4=15 0/2,2=12 0/2,2=5 2/4,4=15",
        "3/4,4=15 1/2,2=12 0/2,2=10 3/4,4=15",
    ]


@pytest.mark.parametrize("daemons", [2, 1])
def test_communicators_span_hosts_in_any_way(start_hosts, jobs, daemons):
    """MPICH is told to take the even ranks for one host, and the odd ones for another."""
    sockets = [host.socket for host in start_hosts(daemons)]
    choose = '[ $((PMI_RANK % 2)) = 0 ] && s=$0 || s=$1; shift; MUSTER_SOCKET=$s exec "$@"'
    wrapper = ["sh", "-c", choose, sockets[0], sockets[-1]]
    assert jobs("mpich")(5, "grid", wrapper=wrapper, MPIR_CVAR_NUM_CLIQUES=2) == [
        "0/5,3=31 0/2,1=3 2/3,3=21 0/3,3=21",
        "1/5,2=31 1/2,1=3 1/2,2=10 0/2,2=10",
        "2/5,3=31 0/2,1=12 1/3,3=21 1/3,3=21",
        "3/5,2=31 1/2,1=12 0/2,2=10 1/2,2=10",
        "4/5,3=31 0/1,1=16 0/3,3=21 2/3,3=21",
    ]


def test_ranks_on_two_hosts_never_pass_as_two_jobs_for_want_of_a_store(daemon, jobs):
    lines = jobs("mpich")(2, "refuse", MPIR_CVAR_NUM_CLIQUES=2)
    assert len(lines) == 2
    for line in lines:
        assert re.match("MUSTER_E_UNSUPPORTED NULL .*store", line)


@pytest.mark.parametrize(
    ("env", "names"),
    [
        ({}, r"(openmpi|mpich)-\S+ MPI_COMM_WORLD"),
        ({"MUSTER_JOB": "run", "NAME": "halo"}, "run halo"),
        ({"MUSTER_JOB": "run", "NAME": "x" + 127 * "é"}, "run x" + 118 * "é"),
    ],
    ids=["unnamed", "named", "long"],
)
def test_all_ranks_have_the_names_of_rank_0(daemon, run, env, names):
    first, second = run(2, "names", **env)
    assert first == second and re.fullmatch(names + "@[0-9a-f]{16}", first)


@pytest.mark.parametrize("how", ["wait", "test", "mark", "test mark", "reset", "split"])
def test_a_large_send_to_a_waiting_rank_completes(daemon, run, how):
    assert run(2, "transfer", how, **IN_PIECES) == ["7", "7"]


@pytest.mark.parametrize(("level", "other"), [("funneled", "refrains"), ("multiple", "calls")])
def test_a_wait_calls_mpi_only_where_that_is_allowed(daemon, run, level, other):
    assert run(2, "threads", level) == 2 * [f"calls {other} refrains"]


@pytest.mark.parametrize(
    ("fault", "code", "cause", "guilty"),
    [
        ("null", "INVALID", "the communicator is MPI_COMM_NULL", None),
        ("inter", "INVALID", "this is an intercommunicator", None),
        ("ended", "INVALID", "MPI is not running", None),
        ("rank", "INVALID", "the communicator says who is who", 1),
        ("name", "INVALID", "the name is empty", 0),
        ("daemon", "NO_DAEMON", "cannot reach musterd", 1),
    ],
)
def test_all_ranks_get_the_error_of_one(daemon, run, fault, code, cause, guilty):
    lines = run(2, "refuse", fault)
    assert len(lines) == 2
    for rank, line in enumerate(lines):
        blame = "" if guilty in (None, rank) else f"rank {guilty} of the communicator cannot open: "
        assert line.startswith(f"MUSTER_E_{code} NULL {blame}{cause}")
