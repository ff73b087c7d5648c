"""A small data-parallel training run that knows who is late, and survives a killed rank.

    torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/train.py [OPTION...]

With --slow-rank 1, `muster history` and `muster top` name rank 1. With --kill-rank 1, the others
raise and name it, and torchrun's second attempt goes on from the last checkpoint.
"""

import argparse
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import muster

FEATURES = 16
BATCH = 32
SAVE_EVERY = 5


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--gpu", action="store_true", help="train on the cards, shared if too few")
    parser.add_argument("--timeout", type=float, default=60, help="seconds, for each wait")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to and to resume from")
    parser.add_argument("--slow-rank", type=int, help="this rank is 50 ms late at every step")
    parser.add_argument("--kill-rank", type=int, help="this rank dies half way, in attempt 0")
    return parser.parse_args()


def say(text: str) -> None:
    print(f"rank {os.environ['RANK']}: {text}\n", end="", flush=True)


def batches(rank: int, count: int) -> Any:
    """The loader forks a worker. That inherits no seat, and its exit is no rank's death."""
    inputs = torch.randn(count * BATCH, FEATURES, generator=torch.Generator().manual_seed(rank))
    data = torch.utils.data.TensorDataset(inputs, inputs.sum(dim=1, keepdim=True))
    return torch.utils.data.DataLoader(data, BATCH, num_workers=1, multiprocessing_context="fork")


def save(path: Path, step: int, model: Any) -> None:
    draft = path.with_suffix(".draft")
    torch.save({"step": step, "model": model.state_dict()}, draft)
    draft.replace(path)


def train(options: argparse.Namespace, barrier: muster.Barrier, device: Any, attempt: int) -> None:
    # When a rank dies, torchrun ends the others. They first get to say what they saw.
    asked_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.set())

    model, done = torch.nn.Linear(FEATURES, 1).to(device), 0
    if options.checkpoint and options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        done = saved["step"]
        say(f"resumes after step {done}")
    if done >= options.steps:
        return
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1)

    for step, (inputs, wanted) in enumerate(batches(barrier.rank, options.steps - done), done + 1):
        loss = torch.nn.functional.mse_loss(parallel(inputs.to(device)), wanted.to(device))
        if barrier.rank == options.slow_rank:
            time.sleep(0.05)
        if barrier.rank == options.kill_rank and attempt == 0 and step == options.steps // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        muster.mark("step")  # Before the gradients are summed, which hides who was late.
        if options.gpu:
            barrier.wait("forward", stream=torch.cuda.current_stream())
        if barrier.any(asked_to_stop.is_set()):  # All ranks stop at the same step.
            sys.exit(f"stopped before step {step}")

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if options.checkpoint and barrier.rank == 0 and step % SAVE_EVERY == 0:
            save(options.checkpoint, step, model)
    barrier.wait("finished")
    say(f"finished step {step} with loss {loss.item():.6f}")


def main() -> None:
    options = parse_options()
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    device = torch.device("cpu")
    if options.gpu:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)

    # torchrun's store outlives an attempt, and holds the addresses of the last one's ranks.
    store, rank, ranks = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt{attempt}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)

    gpu = device if options.gpu else None
    with muster.Barrier("train", timeout=options.timeout, device=gpu) as barrier:
        try:
            train(options, barrier, device, attempt)
        except muster.BrokenError as error:
            say(f"lost ranks {list(error.missing)}: {error}")
            sys.exit(1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
