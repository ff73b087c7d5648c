"""A Lightning job that watches itself, and prints after each epoch whether a rank is slow.

python examples/with_lightning.py
"""

import time

import lightning
import torch

import muster


class Model(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(0.04 if self.global_rank == 1 else 0.01)  # Rank 1 is slow.
        return self.layer(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_epoch_end(self) -> None:
        if self.trainer.is_global_zero:
            print(muster.stragglers().text)


muster.watch()  # Before the Trainer starts the other ranks.
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(200, 16)))
