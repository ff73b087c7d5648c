"""The snippets in the README and docs/ that need a card. Without one they are only compiled."""

import dataclasses
import os
import re
import shlex
import signal

import pytest

from harness import BUILD, DEADLINE_S, ROOT
from harness.cli import muster
from harness.docs import INCLUDES, compile_cleanly, snippets
from harness.gpu import CUDA_LIBRARIES, IS_EMULATED, NVCC, VENDOR, build_for_card, only_real
from harness.guides import Terminal, step_of, steps_of
from harness.python import TORCH_PYTHON, import_muster, needs, run_ranks

IN_CUDA = [snippet for snippet in snippets("c", "c++") if snippet.needs_card]
IN_PYTHON = [snippet for snippet in snippets("python") if snippet.needs_card]

CUDA_CONTEXT = """
#include <muster/hold.h>
#include <muster/launch.h>
#include <muster/words.h>

__device__ void work(int) {}
__device__ void relax(float *cells, uint64_t cell, uint64_t) { cells[cell % 256] = 1; }
__global__ void produce(float *data) { data[threadIdx.x] = 1; }
__global__ void consume(float *data) { data[threadIdx.x] += 1; }

muster_options options = MUSTER_OPTIONS_INIT;
muster_barrier *b;
muster_code code;
muster_device d;
cudaStream_t stream;
float *data, *cells;
int device = 0, grid = 1, block = 256, blocks = 2, steps = 3;

void check(const char *place)
{
    cudaError_t error = cudaDeviceSynchronize();
    if (error || (error = cudaGetLastError()) || code || muster_check(b)) {
        printf("%s: %s; %s\\n", place, cudaGetErrorString(error), muster_last_error());
        exit(1);
    }
}

SNIPPETS

int main()
{
    cudaStreamCreateWithFlags(&stream, 0);
    cudaMalloc((void **)&data, 256 * sizeof *data);
    cells = data;
    options.timeout_ms = 20000;
    options.name = "of the context";
    if (!(code = muster_gpu_open(&options, device, &b)))
        code = muster_gpu_device(b, &d);
    check("the context");
    options.name = "of a snippet";
    CALLS
    puts("all ran");
}
"""

PYTHON_CONTEXT = """
import cupy, muster, torch
barrier = context = muster.Barrier("context", device=0)
barrier.wait()
graph = torch.cuda.CUDAGraph()
SNIPPET
if barrier is not context:
    graph.replay()
torch.cuda.synchronize()
barrier.check()
assert barrier.metrics("explicit").count + barrier.metrics("block").count > 1
"""


def as_namespace(snippet):
    """Kernels come first, and then the host's lines. A kernel that those leave out is launched."""
    kernels = re.match(r"(?s)(__global__.*\n}\n)?", snippet.text)[0]
    host = dataclasses.replace(
        snippet, line=snippet.line + kernels.count("\n"), text=snippet.text[len(kernels) :]
    )
    names = re.findall(r"void (\w+)\(muster_device d\)", kernels)
    launches = "".join(f"{n}<<<1, 256, 0, stream>>>(d);\n" for n in names if n not in host.text)
    body = f'{host.located}{launches}check("{snippet}");\n'
    if "MUSTER_GPU_BY_RANK" in body:  # The other snippets need device 0.
        body = f"muster_barrier *b; muster_device d; int device;\n{body}"
        body += "muster_close(b); cudaSetDevice(0);\n"
    return (
        f"namespace at{IN_CUDA.index(snippet)} {{\n"
        f"{dataclasses.replace(snippet, text=kernels).located}"
        f"void run() {{\n{body}}}\n}}\n"
    )


def write_cuda(folder):
    """One program has them all, since nvcc is slow to start."""
    calls = "".join(f"at{index}::run();" for index in range(len(IN_CUDA)))
    source = CUDA_CONTEXT.replace("SNIPPETS", "".join(map(as_namespace, IN_CUDA)))
    (folder / "job.cu").write_text(source.replace("CALLS", calls))
    return folder / "job.cu"


def test_cuda_compiles_and_links(folder):
    if not NVCC or not (BUILD / "gpu/libmuster-cuda.so").exists():
        pytest.skip("needs nvcc, and a build with CUDA")
    assert IN_CUDA
    flags = ["-std=c++17", "-arch=compute_75", "-Werror=all-warnings", *CUDA_LIBRARIES]
    compile_cleanly(NVCC, write_cuda(folder), "-o", folder / "job", *flags)


@pytest.mark.parametrize("snippet", IN_PYTHON, ids=str)
def test_python_compiles(snippet):
    compile(snippet.within(PYTHON_CONTEXT), str(snippet), "exec")


@pytest.mark.gpu
@pytest.mark.skipif(VENDOR == "hip", reason="the snippets are for NVIDIA")
@pytest.mark.no_asan("the program is built without it")
@pytest.mark.no_tsan("the program is built without it")
def test_cuda_runs_as_two_ranks(daemon, folder):
    build_for_card(write_cuda(folder), folder / "job", INCLUDES)
    done = muster("run", "-n", 2, "--", folder / "job", status=0, timeout=4 * DEADLINE_S)
    assert done.stdout == "all ran\n" * 2


@pytest.mark.gpu
@pytest.mark.skipif(VENDOR == "hip", reason="the guide is for NVIDIA")
@pytest.mark.no_asan("the program is built without it")
@pytest.mark.no_tsan("the program is built without it")
def test_put_a_barrier_in_my_kernel(cleanup, folder):
    build, run, crash = steps_of("docs/guides/kernel.md")
    assert crash == step_of("README.md", "--crash")
    terminal = Terminal(cleanup, folder, f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if IS_EMULATED or not NVCC:
        build_for_card(ROOT / "examples/kernel.cu", folder / "kernel", INCLUDES)
    else:  # test_install.py tests the real answer of pkg-config.
        terminal.define(f"pkg-config() {{ echo {shlex.join([*INCLUDES, *CUDA_LIBRARIES])}; }}")
        terminal.run(build)
    assert terminal.run(run).count("step 2") == 2
    terminal.run(crash, status=128 + signal.SIGKILL)


@pytest.mark.gpu
@only_real("PyTorch and CuPy need the vendor's driver")
@needs("torch")
@needs("cupy")
@pytest.mark.parametrize("snippet", IN_PYTHON, ids=str)
def test_python_runs_as_two_ranks(daemon, folder, snippet):
    import_muster()
    run_ranks(folder, 2, snippet.within(PYTHON_CONTEXT), TORCH_PYTHON)
