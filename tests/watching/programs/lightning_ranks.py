"""Left to itself, Lightning runs this again for its second device."""

import os
import sys
from pathlib import Path

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


Path(sys.argv[1], str(os.getpid())).touch()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.zeros(32, 1), 4))
