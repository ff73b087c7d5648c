"""A PyTorch job that never calls Muster, in which rank 2 has trouble loading its data.

muster exec -- torchrun --standalone --nproc-per-node 4 examples/faulty.py [--slow] [--hang]
"""

import argparse
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--slow", action="store_true", help="rank 2 takes 30 ms longer in each step")
parser.add_argument("--hang", action="store_true", help="rank 2 hangs in the last step")
options = parser.parse_args()
STEPS = 100


def load_batch(step: int) -> torch.Tensor:
    is_faulty = dist.get_rank() == 2
    if is_faulty and options.hang and step == STEPS - 1:
        time.sleep(3600)
    time.sleep(0.04 if is_faulty and options.slow else 0.01)
    return torch.ones(1024)


dist.init_process_group("gloo")
for step in range(STEPS):
    gradients = load_batch(step)
    dist.all_reduce(gradients)
dist.destroy_process_group()
