"""`muster bench` and `muster demo`, with the real host workers and with mocks for the GPU's."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import BUILD, DEADLINE_S, MUSTER, MUSTERD, ROOT, wait_until
from harness.cli import muster, read_line

FLAG = {"suite": "kernel", "form": "flag", "role": "peer", "samples_ns": [1000]}
SLOW = {"suite": "kernel", "form": "slow", "role": "peer", "samples_ns": [9000]}
NAMESAKE = {"suite": "stream", "form": "flag", "role": "peer", "samples_ns": [7]}
OURS = {"suite": "kernel", "form": "muster peer", "role": "muster"}
OURS |= {"against": ["flag", "slow", "absent"], "samples_ns": [5000, 1000, 3000, 2000, 4000]}


class MockMachine:
    """A copy of the CLI in a tree whose GPU workers, and MPS, are tests/programs/mock_gpu.sh."""

    def __init__(self, root):
        self.root = root
        self.muster = root / "cli" / "muster"
        for real in (MUSTERD, BUILD / "client", BUILD / "cli/workers/muster-demo-host"):
            self._link(real.relative_to(BUILD), real)
        shutil.copy(MUSTER, self.muster)
        self.add("bin/nvidia-cuda-mps-control", "bench/gpu/muster-bench-cuda")
        self.say({"versions": {"Peer": "3.9"}}, NAMESAKE, OURS, FLAG, SLOW)
        self.set("cards", "1\n")
        self.set("calls")

    def _link(self, name, target):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).symlink_to(target)

    def add(self, *names):
        for name in names:
            self._link(name, ROOT / "tests/programs/mock_gpu.sh")

    def set(self, name, text=""):
        (self.root / name).write_text(text)

    def say(self, *lines):
        lines = [{"hardware": "Mock 100", "cards": 1}, *lines]
        self.set("output", "A peer's banner\n" + "".join(json.dumps(x) + "\n" for x in lines))

    def add_mpi(self):
        if not (BUILD / "bench/muster-bench-mpi.so").exists() or not shutil.which("mpirun"):
            pytest.skip("needs Open MPI")
        if " 4." not in subprocess.getoutput("mpirun --version"):
            pytest.skip("only Open MPI 4 starts ranks under MPS")
        if len(os.sched_getaffinity(0)) < 2:
            pytest.skip("needs two cores")
        for name in ("bench/muster-bench-mpi", "bench/muster-bench-mpi.so"):
            self._link(name, BUILD / name)

    def calls(self):
        return (self.root / "calls").read_text().splitlines()

    def bench(self, *arguments, status=0):
        return muster("bench", *arguments, program=self.muster, status=status)


@pytest.fixture(autouse=True)
def temp(folder, own_world, monkeypatch):
    """Where temporary files go. Every test must leave it empty."""
    path = folder / "temp"
    path.mkdir()
    monkeypatch.setenv("TMPDIR", str(path))
    yield path
    wait_until(lambda: not list(path.iterdir()), f"{path} to be empty")


@pytest.fixture
def machine(folder, monkeypatch):
    if Path("/tmp/nvidia-mps/control").exists():
        pytest.skip("this machine's own MPS changes what the commands do")
    for name in [name for name in os.environ if name.startswith("CUDA_MPS_")]:
        monkeypatch.delenv(name)
    root = folder / "mock"
    monkeypatch.setenv("MOCK", str(root))
    monkeypatch.setenv("PATH", f"{root}/bin:{os.environ['PATH']}")
    return MockMachine(root)


def host_results(*arguments):
    done = muster("bench", "--json", "--rounds", *arguments, status=0, timeout=5 * DEADLINE_S)
    return {result["form"]: result for result in json.loads(done.stdout)["results"]}


def test_the_host_suite_compares_muster_with_each_peer():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    results = host_results(2, "--only", "host,open", "--ranks", 2)
    has_mpi = (BUILD / "bench/muster-bench-mpi").exists() and shutil.which("mpirun")
    peers = {"pthread barrier"} | ({"MPI_Barrier"} if has_mpi else set())
    if has_mpi and b") 4.1" in subprocess.check_output(["mpirun", "--version"]):
        peers.add("MPI_Barrier, coll sm")
    own = {"muster", "muster with a label", "muster_any", "muster_sum", "muster_mark"}
    word_peers = {"MPI_Allreduce"} if "MPI_Barrier" in peers else set()
    assert set(results) == own | {"open and close"} | peers | word_peers
    assert {ratio["against"] for ratio in results["muster"]["ratios"]} == peers
    assert all(len(r["samples"]) == 2 and min(r["samples"]) > 0 for r in results.values())


@pytest.mark.no_asan("touches gigabytes")
@pytest.mark.no_tsan("touches gigabytes")
def test_the_suites_that_kill_and_hog_measure_and_clean_up():
    results = host_results(1, "--only", "crowded,death,idle,watch")
    assert [r["suite"] for r in results.values()] == (
        4 * ["crowded"] + 6 * ["death"] + 4 * ["idle"] + 4 * ["watch"]
    )
    assert results["muster, busy cores"]["ranks"] == min(256, 4 * len(os.sched_getaffinity(0)))
    assert all(r["median"] > 0 for r in results.values() if r["unit"] in ("ns", "MiB"))


def test_the_scale_suite_takes_more_ranks_than_cores():
    ranks = min(256, len(os.sched_getaffinity(0)) + 6)
    results = host_results(1, "--only", "scale", "--ranks", ranks)
    assert {(r["suite"], r["ranks"]) for r in results.values()} == {("scale", ranks)}
    assert [ratio["against"] for ratio in results["muster"]["ratios"]] == ["pthread barrier"]


def test_host_ranks_that_lack_cores_are_not_measured():
    ranks = len(os.sched_getaffinity(0)) + 1
    if ranks > 256:
        pytest.skip("has a core for every rank")
    done = muster("bench", "--only", "host", "--ranks", ranks, status=1)
    assert done.stdout.startswith(f"Not run: host at {ranks} ranks: each rank needs a core")


def test_figures_and_ratios(machine):
    report = json.loads(machine.bench("--only", "kernel,stream", "--ranks", 2, "--json").stdout)
    assert [result["suite"] for result in report["results"]] == 3 * ["kernel"] + ["stream"]
    ours = report["results"][0]
    assert (ours["median"], ours["p99"], ours["spread"]) == pytest.approx((3000, 4960, 2 / 3))
    assert ours["ratios"] == [
        {"against": "flag", "cost": 3},
        {"against": "slow", "cost": pytest.approx(1 / 3)},
    ]
    assert (ours["hardware"], ours["cards"], ours["ranks"], ours["mps"]) == ("Mock 100", 1, 2, True)

    table = machine.bench("--only", "kernel", "--ranks", 2).stdout
    assert re.split(r" {2,}", table.splitlines()[1]) == [
        *("kernel", "2", "1, MPS", "muster peer", "3.00 us", "4.96 us", "67%"),
        "3.00x the cost of flag; 3.00x as fast as slow",
    ]
    assert "GPU: Mock 100" in table
    assert report["versions"] == {"Peer": "3.9"}
    assert f"Versions: Muster {report['muster']}, Peer 3.9\n" in table
    assert "P99 is of batches" in table


def test_forms_with_more_ranks_than_processes_are_compared_at_their_own_size(machine):
    machine.say(
        OURS | {"ranks": 32},
        FLAG | {"ranks": 32},
        OURS | {"ranks": 64},
        FLAG | {"ranks": 64, "samples_ns": [1500]},
    )
    results = json.loads(machine.bench("--only", "gpu-scale", "--json").stdout)["results"]
    costs = [(r["ranks"], ratio["cost"]) for r in results for ratio in r["ratios"]]
    assert costs == [(32, 3), (64, 2)]
    assert "cuda 8 gpu-scale mps 12%" in machine.calls()


def test_mpirun_starts_the_gpu_ranks_only_for_jacobi(machine):
    machine.add_mpi()
    for suite in ("kernel", "jacobi"):
        machine.bench("--only", suite, "--ranks", 2)
    runs = [call for call in machine.calls() if call.startswith("cuda")]
    assert runs == ["cuda 2 kernel mps 50%", "cuda 2 jacobi mps 50% mpi"]


def test_mpirun_kills_no_rank_under_mps_and_a_failure_still_shows(machine):
    machine.add_mpi()
    machine.set("rank-1-dies")
    machine.set("rank-0-lingers")
    said = machine.bench("--only", "jacobi", "--ranks", 2, status=1).stdout
    assert "muster peer" in said and "failed with status 137" in said


def test_one_mps_serves_only_the_runs_that_share_a_card(machine):
    machine.set("cards", "2\n")
    machine.add("bench/gpu/muster-bench-peers")
    machine.bench("--only", "graph,shared,kernel")
    assert machine.calls() == [
        "cuda 2 shared",
        "cuda 4 shared",
        "peers 2 kernel,graph",
        "mps -d",
        "peers 4 kernel,graph mps 50%",
        "peers 8 kernel,graph mps 25%",
        "mps quit",
    ]


def test_suites_that_kill_run_only_if_named(machine):
    machine.bench("--ranks", 1, status=1)  # The mock machine has no host worker.
    assert machine.calls() == ["cuda 1 kernel,allreduce,stream,graph,grid,jacobi,gpu-open"]


@pytest.mark.parametrize(("failure", "tries"), [("does-not-load", []), ("cannot-run", ["peers"])])
def test_it_goes_on_without_the_peers_libraries(machine, failure, tries):
    machine.add("bench/gpu/muster-bench-peers")
    machine.set(f"muster-bench-peers-{failure}")
    machine.bench("--only", "kernel", "--ranks", "2,4")
    assert [call.split()[0] for call in machine.calls()] == ["mps", *tries, "cuda", "cuda", "mps"]


def test_amd_cards_need_no_mps(machine):
    machine.set("muster-bench-cuda-does-not-load")
    machine.add("bench/gpu/muster-bench-hip")
    machine.bench("--only", "kernel", "--ranks", 4)
    assert machine.calls() == ["hip 4 kernel"]


@pytest.mark.parametrize(
    ("failure", "said", "runs"),
    [
        ("muster-bench-cuda-cannot-run", "at 2 ranks: the card is too old", 2),
        ("rank-1-fails", "out of luck", 2),
        ("mps-fails", "no licence to share", 0),
    ],
)
def test_a_failure_is_reported_and_mps_is_quit(machine, failure, said, runs):
    machine.set(failure)
    done = machine.bench("--only", "kernel", "--ranks", "2,4", status=1)
    assert said in done.stdout + done.stderr
    assert [call.split()[0] for call in machine.calls()] == ["mps", *runs * ["cuda"], "mps"]
    assert machine.calls()[-1] == "mps quit"


def test_a_killed_rank_is_a_failure_that_keeps_the_results(machine):
    machine.set("rank-1-dies")
    assert "muster peer" in machine.bench("--only", "shared", "--ranks", 2, status=1).stdout


def test_no_card_starts_nothing(machine):
    machine.set("cards", "0\n")
    assert "no GPU" in machine.bench("--only", "kernel", status=1).stdout
    assert machine.calls() == []


def test_suites_that_kill_refuse_someone_elses_mps(machine, monkeypatch):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(machine.root))
    assert "MPS may be on" in machine.bench("--only", "gpu-death,shared", status=1).stdout
    assert machine.calls() == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_rank_is_killed_under_mps(machine, cleanup, number):
    machine.set("hold")
    command = [machine.muster, "bench", "--only", "kernel", "--ranks", "2,4"]
    bench = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    cleanup.enter_context(bench)
    cleanup.callback((machine.root / "hold").unlink, missing_ok=True)
    wait_until(lambda: machine.calls().count("held") == 2, "both ranks to run")
    os.killpg(bench.pid, number)
    assert "waiting for the ranks" in read_line(bench.stderr)
    (machine.root / "hold").unlink()
    bench.communicate(timeout=DEADLINE_S)
    assert machine.calls()[-3:] == ["released", "released", "mps quit"]
    assert bench.returncode in (128 + number, -number)


def test_the_demo_names_a_slow_rank_and_a_dead_one():
    slow, dead = muster("demo", "--host", status=0).stdout.split("\n2. ")
    assert re.search(r" waiting +host +3 +3/4 +2 ", slow)
    assert "names rank 2" in slow
    assert slow.count("passed all 4 steps") == 4
    assert len(re.findall(r"rank [023]: MUSTER_E_DIED: .*generation 3.*rank 1", dead)) == 3


@pytest.mark.parametrize(("under_mps", "gpu_acts"), [(False, ["2", "1"]), (True, ["2"])])
def test_the_demo_uses_the_gpu_but_kills_no_rank_under_mps(
    machine, monkeypatch, under_mps, gpu_acts
):
    machine.add("cli/workers/muster-demo-cuda")
    if under_mps:
        monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(machine.root))
    assert muster("demo", program=machine.muster, status=0).stdout.count("MUSTER_E_DIED") == 3
    assert machine.calls() == [f"muster-demo-cuda {rank}" for rank in gpu_acts]
