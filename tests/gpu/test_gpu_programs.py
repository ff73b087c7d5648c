"""The examples and the GPU commands, run as users run them."""

import os
import re
import shutil
import subprocess

import pytest

from harness import BUILD, DEADLINE_S, MUSTER, ROOT
from harness.docs import INCLUDES
from harness.gpu import NVCC, VENDOR, card_count, many, puppet_of
from harness.mpi import IN_PIECES, Mpi, lines_of


def example(name, vendor=VENDOR):
    return str(BUILD / "examples" / f"{name}-{vendor}")


def output_of(*command, **env):
    done = subprocess.run(
        command,
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        timeout=2 * DEADLINE_S,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run(ranks, *command, **env):
    return output_of(MUSTER, "run", "-n", str(ranks), "--", *command, **env)


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
@pytest.mark.parametrize("name", ["stream", "kernel", "allreduce", "jacobi"])
def test_without_a_card_the_error_says_so(vendor, name):
    if not puppet_of(vendor).exists() or card_count(vendor):
        pytest.skip(f"{vendor} is not built, or has a card")
    command = [MUSTER, "run", "-n", "1", "--", example(name, vendor)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S, check=False)
    assert done.returncode == 1
    assert f"{vendor.upper()} device" in done.stderr and "without a GPU" in done.stderr


@pytest.mark.parametrize(
    "path", ["gpu/libmuster-hip.so", "cli/workers/muster-demo-hip", "cli/workers/muster-doctor-hip"]
)
def test_no_version_of_rocm_is_linked(path):
    if not (BUILD / path).exists():
        pytest.skip("hip is not built")
    linked = output_of("readelf", "--dynamic", BUILD / path)
    assert "libmuster.so" in linked and "amdhip" not in linked


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["stream", "kernel"])
def test_the_smallest_programs(name):
    assert sorted(run(2, example(name)).splitlines()) == [f"step {i // 2}" for i in range(6)]


@pytest.mark.gpu
def test_the_all_reduce_gives_the_right_sums():
    assert run(3, example("allreduce"), "20") == "20 all-reduces by 3 ranks: 0 wrong sums\n"


def test_two_waits_add_little_to_an_all_reduce(folder):
    """With hand-written flags this kernel has 32 registers and 536 instructions."""
    if not NVCC or "release 13.0" not in output_of(NVCC, "--version"):
        pytest.skip("the limits are for CUDA 13.0")
    cubin, source = folder / "allreduce.cubin", ROOT / "bench/gpu/allreduce.cu"
    command = [NVCC, "-std=c++17", "-arch=sm_90", "-cubin", "-res-usage", f"-I{ROOT}", *INCLUDES]
    said = subprocess.run([*command, source, "-o", cubin], capture_output=True, text=True).stderr
    stack, registers = re.search(r"(?s)with_muster.*?(\d+) bytes stack.*?Used (\d+)", said).groups()
    sections = output_of("readelf", "--sections", "--wide", cubin)
    size = re.search(r" \.text\S*with_muster\S* +PROGBITS +\w+ \w+ (\w+)", sections)[1]
    assert int(stack) == 0 and int(registers) <= 40 and int(size, 16) // 16 <= 1300


@pytest.mark.gpu
def test_jacobi_gives_the_one_rank_result_bit_for_bit():
    size = ("301", "60")
    alone = run(1, example("jacobi"), "stream", *size)
    assert "digest" in alone
    assert run(3, example("jacobi"), "stream", *size) == alone
    assert run(2, example("jacobi"), "persistent", *size) == alone
    assert run(3, example("jacobi"), "no-barrier", *size) != alone


@pytest.mark.gpu
def test_jacobi_under_mpirun_and_mps(mps, daemon):
    if not shutil.which("mpirun"):
        pytest.skip("Open MPI is not installed")
    mpirun = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "4")
    size = ("512", str(many(2000)))
    alone = run(1, example("jacobi"), "stream", *size, **mps)
    for way in ("stream", "persistent"):
        assert output_of(*mpirun, example("jacobi"), way, *size, **mps) == alone


@pytest.mark.gpu
def test_the_demo_uses_the_card_and_names_both_ranks():
    said = output_of(MUSTER, "demo")
    assert "on GPU streams" in said and said.count("MUSTER_E_DIED") == 3


@pytest.mark.gpu
@pytest.mark.no_asan("MPI leaks")
@pytest.mark.no_tsan("MPI has its own atomics")
def test_gpu_ranks_of_a_communicator_meet_and_drive_mpi(daemon, folder):
    mpi, job = Mpi("openmpi"), folder / "job"
    library = [f"-L{BUILD}/gpu", f"-Wl,-rpath,{BUILD}/gpu", f"-lmuster-{VENDOR}"]
    mpi.compile(ROOT / "tests/programs/mpi_barrier.c", job, "-DON_GPU", *library)
    assert lines_of(mpi.run(2, job, "grid")) == [
        "0/2,2=3 0/2,2=3 0/1,1=1 0/2,2=3",
        "1/2,2=3 1/2,2=3 0/1,1=2 1/2,2=3",
    ]
    for how in ("wait", "reset", "split"):
        assert lines_of(mpi.run(2, job, "transfer", how, **IN_PIECES)) == ["7", "7"]
