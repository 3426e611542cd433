"""A plain Lightning script for 2 nodes of 2 ranks, which knows nothing of hpcdl."""

import socket

import lightning
import torch


class Summer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def training_step(self, inputs):
        return torch.nn.functional.mse_loss(self.linear(inputs), inputs.sum(1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Summer()
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", num_nodes=2, devices=2, max_epochs=1, barebones=True
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(6400, 4), batch_size=16))
weight = model.linear.weight.mean().item()
print(f"trained {weight:.2f} as one of {trainer.world_size} on {socket.gethostname()}")
