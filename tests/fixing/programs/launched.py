"""`launched.py KIND EVIDENCE`: one slow loader, trained on in the ways that people launch jobs.

Each process that trains adds a line to EVIDENCE/starts. At every step, ranks check that they are
served by the same number of workers, and so have switched together.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

KIND, EVIDENCE = sys.argv[1], Path(sys.argv[2])
WAIT_S = float(os.environ.get("WAIT_S", 0.001))


def sample(index):
    time.sleep(WAIT_S)
    return {"x": torch.full((2,), index / 4096), "parts": [torch.ones(1) for _ in range(12)]}


class Slow(Dataset):
    def __len__(self):
        return 4096

    def __getitem__(self, index):
        return sample(index)


class Endless(IterableDataset):
    def __iter__(self):
        return map(sample, itertools.count())


def note_start():
    with (EVIDENCE / "starts").open("a") as file:
        print(os.getpid(), file=file)


def train(loader, model):
    note_start()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in itertools.count():
        for batch in loader:
            optimizer.zero_grad()
            model(batch["x"]).mean().backward()
            optimizer.step()
            if distributed.is_initialized():
                check_ranks_agree()


def check_ranks_agree():
    own = torch.tensor(len(torch.multiprocessing.active_children()))
    distributed.all_reduce(total := own.clone())
    assert total == 2 * own


def train_as_a_rank(rank=None, store=None):
    if store:
        distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    else:
        assert os.environ["LOCAL_WORLD_SIZE"] == "2"
        distributed.device_mesh.init_device_mesh("cpu", (2,))
    sampler = DistributedSampler(Slow())
    train_loader = DataLoader(
        Slow(), 4, sampler=sampler, num_workers=1, multiprocessing_context="fork"
    )
    train(train_loader, torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)))


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch["x"]).mean()

        def validation_step(self, batch):
            self.layer(batch["x"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    note_start()
    training = DataLoader(torch.utils.data.Subset(Slow(), range(512)), 4, True, num_workers=1)
    validation = DataLoader(torch.utils.data.Subset(Slow(), range(16)), 4, num_workers=1)
    trainer = lightning.Trainer(max_epochs=10**6, accelerator="cpu", enable_progress_bar=False)
    trainer.fit(Model(), training, validation)


def with_the_trainer():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, parts):
            return {"loss": super().forward(x).mean()}

    note_start()
    arguments = TrainingArguments(
        "out", max_steps=10**8, dataloader_num_workers=1, use_cpu=True, save_strategy="no"
    )
    collate = torch.utils.data.default_collate
    Trainer(Model(2, 1), arguments, collate, Slow()).train()


if __name__ == "__main__":
    if KIND == "torchrun":
        train_as_a_rank()
    elif KIND == "mp.spawn":
        torch.multiprocessing.spawn(train_as_a_rank, [EVIDENCE / "store"], nprocs=2)
    elif KIND == "lightning":
        with_lightning()
    elif KIND == "trainer":
        with_the_trainer()
    else:
        assert KIND != "wrapped" or os.environ["SET_BY_THE_WRAPPER"]
        train_loader = DataLoader(Endless() if KIND == "stream" else Slow(), 4, num_workers=1)
        train(train_loader, torch.nn.Linear(2, 1))
