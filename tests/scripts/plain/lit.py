"""Lightning with a rank on each node, with no word of hpcdl."""

import os

import lightning
import torch
from witness import STEPS, seen


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 1)

    def training_step(self, numbers):
        seen(numbers.tolist())
        return self.linear(numbers[:, None] / STEPS).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    num_nodes=int(os.environ["WORLD_SIZE"]),
    devices=1,
    max_epochs=1,
    log_every_n_steps=1,
)
trainer.fit(Model(), torch.utils.data.DataLoader(range(2 * STEPS), shuffle=True))
