"""An accelerate job that never calls Muster, in which rank 1 is slow.

muster exec -- accelerate launch --multi_gpu --num_processes 2 examples/with_accelerate.py
"""

import time

import accelerate
import torch

accelerator = accelerate.Accelerator(cpu=not torch.cuda.is_available())
layer = torch.nn.Linear(16, 1)
model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
for _ in range(100):
    time.sleep(0.04 if accelerator.process_index == 1 else 0.01)
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(16, device=accelerator.device)).square().mean())
    optimizer.step()
accelerator.end_training()
