"""Compares Muster from Python with PyTorch's barriers, in interleaved rounds of one run.

muster run -n 2 -- python bench/python/waits.py [--rounds N] [--gpu]

With --gpu, ranks that share a card need MPS.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import muster
import muster.torch

GLOO = "dist.barrier, Gloo"
SYMMETRIC = "symmetric memory's barrier"
GPU_TIMEOUT_S = 20
GRAPH_CALLS = 200

Form = tuple[Callable[[], object], int]  # One call, and how many make a batch.


def batch_ns(call: Callable[[], object], count: int, finish: Callable[[], None]) -> float:
    for _ in range(count // 10):  # Wakes all ranks, and brings them into step.
        call()
    finish()
    started = time.perf_counter_ns()
    for _ in range(count):
        call()
    finish()
    return (time.perf_counter_ns() - started) / count


def medians_ns(
    barrier: muster.Barrier, forms: dict[str, Form], rounds: int, finish: Callable[[], None]
) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in forms}
    for _ in range(rounds + 1):  # The first round only warms up.
        for name, (call, calls) in forms.items():
            barrier.wait(name)
            samples[name].append(batch_ns(call, calls, finish))
    return {name: statistics.median(taken[1:]) for name, taken in samples.items()}


def print_medians(medians: dict[str, float], peer: str) -> None:
    for name, median in medians.items():
        has_ratio = name != peer and "mark" not in name
        ratio = f"{medians[peer] / median:8.2f} times as fast" if has_ratio else ""
        print(f"{name:28}{median / 1000:10.3f} us{ratio}", flush=True)


def join_gloo(barrier: muster.Barrier) -> None:
    path = Path(tempfile.gettempdir(), f"muster-bench-{barrier.broadcast(time.time_ns())}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", path.as_uri(), rank=barrier.rank, world_size=barrier.ranks)


def stream_forms(barrier: muster.Barrier) -> dict[str, Callable[[], object]]:
    """Each is a lambda, so that all pay for one call of Python."""
    os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    import torch.distributed._symmetric_memory as symmetric

    memory = symmetric.rendezvous(symmetric.empty(1024, device="cuda"), dist.group.WORLD)
    timeout_ms = 1000 * GPU_TIMEOUT_S
    return {
        SYMMETRIC: lambda: memory.barrier(0, timeout_ms),
        'stream="current"': lambda: barrier.wait(stream="current"),
        "stream=current_stream()": lambda: barrier.wait(stream=torch.cuda.current_stream()),
    }


def captured(call: Callable[[], object]) -> Callable[[], object]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(GRAPH_CALLS):
            call()
    replay: Callable[[], object] = graph.replay
    return replay


def measure_streams(host: muster.Barrier, rounds: int) -> None:
    torch.cuda.set_device(host.rank % torch.cuda.device_count())
    torch.cuda.set_stream(torch.cuda.Stream())
    barrier = muster.Barrier("bench-gpu", timeout=GPU_TIMEOUT_S, device="cuda", recover=True)
    barrier.wait()
    calls = stream_forms(barrier)

    def finish() -> None:
        torch.cuda.current_stream().synchronize()
        barrier.check()

    plain = medians_ns(host, {name: (call, 1000) for name, call in calls.items()}, rounds, finish)
    graphs = {name: (captured(call), 10) for name, call in calls.items()}
    replayed = medians_ns(host, graphs, rounds, finish)
    if host.rank == 0:
        print("On a stream")
        print_medians(plain, SYMMETRIC)
        print("In a graph")
        print_medians({name: ns / GRAPH_CALLS for name, ns in replayed.items()}, SYMMETRIC)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--gpu", action="store_true", help="add waits on a PyTorch stream")
    options = parser.parse_args()

    barrier = muster.Barrier("bench", timeout=60)
    join_gloo(barrier)
    group = dist.new_group(backend="muster")
    cores = sorted(os.sched_getaffinity(0))
    if barrier.ranks <= len(cores):  # As `muster bench` does. Gloo's own threads stay free.
        os.sched_setaffinity(0, [cores[barrier.rank]])
    count = 10000 if barrier.ranks <= len(cores) else 1000
    forms: dict[str, Form] = {
        GLOO: (dist.barrier, 100),
        "dist.barrier, muster": (partial(dist.barrier, group), count // 4),
        "barrier.wait()": (barrier.wait, count),
        "barrier.wait(label)": (partial(barrier.wait, "step"), count),
        "barrier.any(vote)": (partial(barrier.any, False), count),
        "barrier.mark(label)": (partial(barrier.mark, "step"), 2000),
        "muster.mark(label)": (partial(muster.mark, "step"), 2000),
    }
    medians = medians_ns(barrier, forms, options.rounds, lambda: None)
    if barrier.rank == 0:
        print(f"{barrier.ranks} ranks on {len(cores)} threads, PyTorch {torch.__version__}")
        print_medians(medians, GLOO)
    if options.gpu:
        os.sched_setaffinity(0, cores)  # The driver's threads would share the rank's core.
        measure_streams(barrier, options.rounds)
    barrier.wait("done")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
