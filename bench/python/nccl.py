"""What the NCCL adapter costs a PyTorch job of two ranks: python bench/python/nccl.py BUILD

Jobs with no plugin, with enqueue events and with kernel events are all started, and then take
turns. Each kind runs twice, which shows how much equal jobs differ. With one card, both ranks share
it and talk through sockets.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

KINDS = {"no plugin": None, "enqueue events": "0", "kernel events": "1"}
TASKS = ["all_reduce of 1 KiB", "all_reduce of 64 MiB", "DDP step", "20 of 1 KiB in a graph"]
SAMPLE_S = 0.1

Job = list["subprocess.Popen[str]"]


def serve(meeting: str) -> None:
    """One rank. For each line "TASK COUNT", it prints a run's seconds: all, and the host's."""
    import torch
    import torch.distributed as dist

    rank, cards = int(os.environ["RANK"]), torch.cuda.device_count()
    if cards == 1:
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(device := torch.device("cuda", rank % cards))
    dist.init_process_group("nccl", f"file://{meeting}", rank=rank, world_size=2, device_id=device)
    small, large = torch.zeros(256, device=device), torch.zeros(1 << 24, device=device)
    layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).to(device)
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    batch = torch.ones(16384, 1024, device=device)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()

    graphed = dist.new_group()  # Its own communicator, so that kernel events stay right.
    dist.all_reduce(small, group=graphed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(20):
            dist.all_reduce(small, group=graphed)
    runs: list[Callable[[], object]]
    runs = [lambda: dist.all_reduce(small), lambda: dist.all_reduce(large), step, graph.replay]
    has_plugin = "libmuster-nccl" in Path("/proc/self/maps").read_text()
    if has_plugin != ("NCCL_PROFILER_PLUGIN" in os.environ):
        sys.exit("NCCL did not load the plugin; it needs version 2.27 or later")
    for line in sys.stdin:
        task, count = map(int, line.split())
        start = time.perf_counter()
        for _ in range(count):
            runs[task]()
        enqueued = time.perf_counter()
        torch.cuda.synchronize()
        print((time.perf_counter() - start) / count, (enqueued - start) / count, flush=True)
    os._exit(0)


def start_job(stack: ExitStack, build: Path, meeting: Path, kernels: str | None) -> Job:
    env = {**os.environ, "WORLD_SIZE": "2", "MUSTER_JOB": meeting.name, "OMP_NUM_THREADS": "1"}
    env.pop("NCCL_DEBUG", None)
    if kernels is not None:
        env["NCCL_PROFILER_PLUGIN"] = str(build / "adapters/libmuster-nccl.so")
        env["MUSTER_NCCL_KERNELS"] = kernels
    command = [sys.executable, __file__, str(build), "--serve", str(meeting)]
    pipe = subprocess.PIPE
    return [
        stack.enter_context(
            subprocess.Popen(command, env={**env, "RANK": rank}, stdin=pipe, stdout=pipe, text=True)
        )
        for rank in "01"
    ]


def sample(job: Job, task: int, count: int) -> list[float]:
    for rank in job:
        print(task, count, file=rank.stdin, flush=True)
    answers = [rank.stdout.readline() for rank in job if rank.stdout]
    if not all(answers):
        sys.exit("a rank has ended")
    return [float(word) for word in answers[0].split()]


def measure(jobs: list[tuple[str, Job]], task: int, rounds: int) -> None:
    warm = [sample(job, task, 2) for _ in range(2) for _, job in jobs]
    count = max(2, round(SAMPLE_S / warm[-1][0]))
    samples: list[list[list[float]]] = [[] for _ in jobs]
    for first in range(rounds):
        for turn in range(len(jobs)):
            index = (first + turn) % len(jobs)
            samples[index].append(sample(jobs[index][1], task, count))
    print(f"{TASKS[task]}, in µs: median (quartiles), and the host's part. {rounds} x {count} runs")
    for (kind, _), taken in zip(jobs, samples, strict=True):
        low, median, high = statistics.quantiles(each[0] * 1e6 for each in taken)
        host = statistics.median(each[1] * 1e6 for each in taken)
        print(f"  {kind:15} {median:10.1f} ({low:.1f} to {high:.1f}) {host:10.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=lambda text: Path(text).resolve())
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        socket = folder / "muster.sock"
        os.environ["MUSTER_SOCKET"] = str(socket)
        command = [options.build / "daemon/musterd", "--state-dir", folder / "state"]
        daemon = stack.enter_context(subprocess.Popen(command))
        stack.callback(daemon.terminate)
        while not socket.exists():
            if daemon.poll() is not None:
                sys.exit("musterd did not start")
            time.sleep(0.01)
        jobs = [
            (kind, start_job(stack, options.build, folder / f"job-{copy}-{kernels}", kernels))
            for kind, kernels in KINDS.items()
            for copy in range(2)
        ]
        for task in range(len(TASKS)):
            measure(jobs, task, options.rounds)


if __name__ == "__main__":
    main()
