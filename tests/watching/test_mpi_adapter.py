"""The MPI adapter, in real programs under real launchers."""

import re
import shutil
import subprocess
import sys

import pytest

from harness import BUILD, DEADLINE_S, MUSTER, ROOT, wait_until
from harness.adapters import MPI_ADAPTER, calls, counters, transfer
from harness.build import program
from harness.cli import muster
from harness.mpi import MPIRUN, QUIET, Mpi
from harness.python import finish, started
from harness.watching import wait_for_job

JOB, MODULE, TOOL = map(program, ("mpi_job", "mpi_job_module.so", "mpi_tool.so"))
FOUR_RANKS = [MPIRUN, "--allow-run-as-root", "--oversubscribe", "-n", 4]
SUM = ("MPI_Allreduce bytes", 4)

pytestmark = [
    pytest.mark.skipif(not (MPIRUN and JOB.exists()), reason="needs Open MPI"),
    pytest.mark.skipif(
        not (MPI_ADAPTER.exists() and b"ompi_mpi_comm_world" in MPI_ADAPTER.read_bytes()),
        reason="needs the adapter for Open MPI",
    ),
    pytest.mark.no_asan("it preloads into MPI"),
    pytest.mark.no_tsan("it preloads into MPI"),
]


def run(*command, preload=(MPI_ADAPTER,), status=0, launcher=FOUR_RANKS, **env):
    preloaded = ["env", "LD_PRELOAD=" + ":".join(map(str, preload))]
    with started(*launcher, *preloaded, *command, **QUIET, **env) as process:
        return finish(process, status)


def ended_ranks(daemon):
    job = wait_for_job(daemon, lambda job: job.ended_ns, with_ended=True)
    assert [rank.rank for rank in job.ranks] == [0, 1, 2, 3]
    return job.ranks


def named(rank, name):
    (group,) = (group for group in rank.groups if group.name == name)
    return group


def compile_with(compiler, source, output, *flags):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    command = [compiler, "-g", *flags, ROOT / "tests/programs" / source, "-o", output]
    subprocess.run(command, check=True, timeout=4 * DEADLINE_S, cwd=output.parent)
    return output


def test_all_members_of_a_communicator_log_the_same(daemon):
    run(JOB, MPI_JOB="tour")
    ranks = ended_ranks(daemon)
    views = {}
    for rank in ranks:
        for group in rank.groups:
            view = (group.name, group.size, group.is_closed, calls(rank, group))
            views.setdefault(group.id, {})[rank.rank] = view
            assert group.members in ([], [*range(4)]) or rank.rank in group.members
    found = []
    for members in views.values():
        name, size, is_closed, log = first = next(iter(members.values()))
        assert list(members.values()) == [first] * size
        found.append((name, list(members), is_closed, log))
    world = [(f"MPI_{name} bytes", 8) for name in ("Bcast", "Gather", "Scatter")]
    world += [("MPI_Allgather bytes", 4), ("MPI_Gatherv", 0), ("MPI_Iallreduce bytes", 12)]
    world += [(f"MPI_{name}", 0) for name in ("Comm_dup", "Comm_idup", "Comm_split", "Comm_split")]
    row = [("MPI_Comm_dup", 0), ("MPI_Intercomm_create", 0)]
    everyone = [0, 1, 2, 3]
    assert sorted(found) == [
        ("Comm_create_group 1 of MPI_COMM_WORLD", [0, 3], False, [SUM]),
        ("Comm_create_group 2 of MPI_COMM_WORLD", [0, 3], False, [SUM]),
        ("Comm_dup 1 of MPI_COMM_WORLD", everyone, False, [SUM] * 20),
        ("Comm_dup 1 of row", [0, 1], True, []),
        ("Comm_dup 1 of row", [2, 3], True, []),
        ("Comm_idup 2 of MPI_COMM_WORLD", everyone, False, [SUM] * 20),
        ("Comm_split 4 of MPI_COMM_WORLD", [1, 2, 3], False, []),
        ("MPI_COMM_WORLD", everyone, False, [*world, ("MPI_Finalize", 0)]),
        ("row", [0, 1], False, row),
        ("row", [2, 3], False, row),
    ]
    assert sorted(named(rank, "row").members for rank in ranks) == [[], [], [0, 1], [2, 3]]
    for rank in ranks:
        assert transfer(rank) == ("MPI_Sendrecv", rank.rank ^ 1, False)
        assert (*counters(rank.groups[0]), rank.groups[0].unseen_end) == (11, 11, 11, 8)
        assert ["intercommunicators" in notice for notice in rank.notices] == [True]


@pytest.mark.parametrize("preload", [(TOOL, MPI_ADAPTER), (MPI_ADAPTER, TOOL)])
def test_another_tool_and_the_adapter_each_see_a_call_once(daemon, preload):
    assert run(JOB, preload=preload).count("the tool saw 2") == 4
    assert all(calls(rank, named(rank, "row")) == [SUM, SUM] for rank in ended_ranks(daemon))


def test_an_mpi_that_python_loads_for_one_module_is_watched(daemon):
    run(
        sys.executable,
        "-c",
        "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).main())",
        MODULE,
    )
    assert all(calls(rank, named(rank, "row")) == [SUM, SUM] for rank in ended_ranks(daemon))


def test_calls_go_on_being_logged_after_an_error_handler_has_thrown(daemon, folder):
    (folder / "throws.cc").write_text("""
        #define OMPI_SKIP_MPICXX
        #include <mpi.h>
        static void handler(MPI_Comm *, int *, ...) { throw 1; }
        int main() {
            MPI_Errhandler throws;
            int value = 0;
            MPI_Init(0, 0);
            MPI_Comm_create_errhandler(handler, &throws);
            MPI_Comm_set_errhandler(MPI_COMM_WORLD, throws);
            try { MPI_Send(&value, 1, MPI_INT, 99, 0, MPI_COMM_WORLD); } catch (int) {}
            try { MPI_Bcast(&value, 1, MPI_INT, 99, MPI_COMM_WORLD); } catch (int) {}
            return MPI_Finalize();
        }
    """)
    run(compile_with("mpicxx", folder / "throws.cc", folder / "throws"))
    for rank in ended_ranks(daemon):
        assert calls(rank, rank.groups[0]) == [("MPI_Bcast bytes", 4), ("MPI_Finalize", 0)]
        assert not rank.transfer.is_under_way
    assert b"libgcc_s" not in MPI_ADAPTER.read_bytes()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize(("without", "count"), [([], 4), (["env", "-u", "LD_PRELOAD"], 0)])
def test_the_tracer_is_named_before_mpi_starts_and_never_after(daemon, folder, without, count):
    load = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).main(); ctypes.CDLL(sys.argv[2])"
    traced = [*without, "strace", "-e", "trace=prctl", "-A", "-o", folder / "calls"]
    program = [sys.executable, "-c", load, MODULE, BUILD / "client/libmuster.so"]
    with started(MUSTER, "exec", "--", *FOUR_RANKS, *traced, *program, **QUIET) as job:
        finish(job)
    assert len(re.findall(r"PR_SET_PTRACER, \d", (folder / "calls").read_text())) == count


def test_an_abort_is_a_failure(daemon):
    run(JOB, MPI_JOB="abort", status=42)
    ranks = ended_ranks(daemon)
    assert [bool(rank.failed_ns) for rank in ranks] == [False, False, False, True]
    assert "MPI_Abort with error code 42" in ranks[3].how


def test_without_a_daemon_the_job_runs_on():
    assert run(JOB, MPI_JOB="tour") == ""


def test_another_mpi_runs_unharmed_with_a_notice(daemon, folder):
    mpich = Mpi("mpich")
    job = compile_with("cc", "mpi_job.c", folder / "job", "-Wl,--no-as-needed", *mpich.flags)
    run(job, launcher=[*mpich.launcher, "-n", 4], MPI_JOB="tour")
    for rank in ended_ranks(daemon):
        assert rank.groups == [] and "another MPI" in rank.notices[0]


@pytest.mark.parametrize("flags", [[], ["-fsanitize=address"]])
def test_a_program_with_a_serial_stand_in_for_mpi_runs_unharmed(folder, flags):
    (folder / "serial.c").write_text("int MPI_Init(int *a, char ***b) { return 7; }")
    (folder / "main.c").write_text(
        "int MPI_Init(int *, char ***); int main() { return MPI_Init(0, 0); }"
    )
    library = compile_with("cc", folder / "serial.c", folder / "serial.so", "-shared", "-fPIC")
    main = compile_with(
        "cc", folder / "main.c", folder / "main", *flags, "-Wl,--no-as-needed", library
    )
    assert run(main, launcher=[], status=7, ASAN_OPTIONS="detect_leaks=0") == ""


@pytest.mark.parametrize("wraps", ["launcher", "rank"])
@pytest.mark.parametrize("language", ["c", "fortran"])
def test_a_rank_that_never_comes_to_its_row_is_named_with_its_stack(
    daemon, folder, language, wraps
):
    job, log = JOB, [SUM, SUM]
    if language == "fortran":
        job = compile_with("mpif90", "mpi_job.f90", folder / "job")
        log = [("MPI_Allreduce bytes", size) for size in (8, 16, 24)]
    watch = [MUSTER, "exec", "--"]
    command = [*watch, *FOUR_RANKS] if wraps == "launcher" else [*FOUR_RANKS, *watch]

    def hangs(seen):
        entered = [sum(group.entered for group in rank.groups) for rank in seen.ranks]
        return entered == [len(log) + more for more in (2, 2, 1, 0)]

    with started(*command, job, MPI_JOB="hang", **QUIET):
        waiter = wait_for_job(daemon, hangs).ranks[2]
        assert calls(waiter, named(waiter, "row")) == log
        wanted = "solve_forever" if shutil.which("eu-stack") else "because of"
        text = wait_until(lambda: wanted in (said := muster("why").stdout) and said)
    assert "because of rank 3" in text
    assert re.search(r'rank 2 has waited .* in MPI_Allreduce .* "row" \(ranks 2,3\)', text)


def test_a_program_keeps_its_own_version_of_libmuster(folder):
    (folder / "own.map").write_text("MUSTER_PRIVATE_0.0.1 { global: muster_private_own; };")
    (folder / "own.c").write_text("int muster_private_own(void) { return 7; }")
    (folder / "module.c").write_text(
        "int muster_private_own(void); int main() { return muster_private_own(); }"
    )
    shared, soname = ["-shared", "-fPIC"], "libmuster.so.0"
    versioned = f"-Wl,-soname,{soname},--version-script=own.map"
    own = compile_with("cc", folder / "own.c", folder / soname, *shared, versioned)
    linked = [f"-Wl,--no-as-needed,-rpath,{folder}", own]
    main = compile_with("cc", folder / "module.c", folder / "main", *linked)
    module = compile_with("cc", folder / "module.c", folder / "module.so", *shared, *linked)
    load = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).main())"
    assert run(sys.executable, "-c", load, module, launcher=[], status=7) == ""
    assert run(main, launcher=[], status=7) == ""
    assert run(JOB, MPI_JOB="tour", LD_LIBRARY_PATH=folder) == ""
