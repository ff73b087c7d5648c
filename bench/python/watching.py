"""Measures what the adapter for PyTorch adds to a collective, and to a step of DDP with Gloo.

muster exec -- torchrun --standalone --nproc-per-node 2 bench/python/watching.py [--seconds N]

The adapter's hook is on for every other batch, so a busy machine slows both forms alike.
"""

import argparse
import importlib
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

WIDTH, LAYERS, BATCH = 256, 4, 512


def switch_for(group: Any) -> Callable[[bool], None]:
    """Gives what turns the group's hook on and off."""
    adapter = importlib.import_module("_muster_torch.groups")
    _, log = adapter._hooked[group.group_name]

    def switch(is_on: bool) -> None:
        if is_on:
            group.register_pre_hook(adapter._HOOK_ID, log.on_call)
        else:
            group.unregister_pre_hook(adapter._HOOK_ID)

    return switch


def compare(name: str, measure: Callable[[], float], group: Any, seconds: float) -> None:
    """measure() gives nanoseconds. Prints the median difference within pairs of its results."""
    switch, order, votes = switch_for(group), random.Random(1), dist.new_group()
    plain, added = [], []
    deadline, is_over = time.monotonic() + seconds, torch.zeros(1)
    while not is_over:
        for _ in range(20):
            taken = {}
            for is_on in order.sample([False, True], 2):
                switch(is_on)
                taken[is_on] = measure()
            plain.append(taken[False])
            added.append(taken[True] - taken[False])
        is_over.fill_(time.monotonic() > deadline)
        dist.all_reduce(is_over, group=votes)
    added.sort()
    middle, reach = len(added) // 2, int(len(added) ** 0.5)  # The median's 95% interval.
    low, median, high = (added[middle + at] / 1000 for at in (-reach, 0, reach))
    base = statistics.median(plain) / 1000
    if dist.get_rank() == 0:
        print(
            f"{name:28}{base:9.1f} us {median:+7.1f} us ({low:+.1f} to {high:+.1f}) "
            f"{median / base:+8.2%}  {len(added)} pairs"
        )


def issue_ns(group: Any) -> float:
    """The caller's processor time for one call, without the wait for the others."""
    tensor = torch.ones(1)
    started = time.thread_time_ns()
    works = [dist.all_reduce(tensor, group=group, async_op=True) for _ in range(20)]
    taken = time.thread_time_ns() - started
    for work in works:
        work.wait()
    return taken / len(works)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=25, help="for the steps of DDP")
    options = parser.parse_args()
    if "MUSTER_EXEC" not in os.environ:
        sys.exit("nothing is watched; start this with 'muster exec -- torchrun ...'")

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    world = dist.group.WORLD
    layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(BATCH, WIDTH)

    def step_ns(clock: Callable[[], int] = time.perf_counter_ns) -> float:
        started = clock()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        return clock() - started

    if dist.get_rank() == 0:
        cores = len(os.sched_getaffinity(0))
        print(f"{dist.get_world_size()} ranks on {cores} threads, PyTorch {torch.__version__}")
        print(f"{'':28}{'unwatched':>12}  watching adds (95% interval)")
    compare("issuing an all_reduce", lambda: issue_ns(world), world, 2)
    compare("a step of DDP", step_ns, world, options.seconds)
    # Waiting for a core does not count in this one, so it is the sharper on a busy machine.
    compare("its thread's processor time", lambda: step_ns(time.thread_time_ns), world, 10)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
