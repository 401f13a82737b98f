"""`torchrun ranks.py FOLDER`: trains plainly and then with a plan, and compares what it got."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import dlprof
from dlprof.fixes import plan
from dlprof.fixes.settings import Workers
from dlprof.fixes.state.fingerprint import PipelineWalker


class Labelled(Dataset):
    def __init__(self):
        self.labels = np.zeros(64, np.float32)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.tensor([index / 64]), self.labels[index], np.random.random()


def train(fixes):
    torch.manual_seed(0)
    np.random.seed(rank := distributed.get_rank())
    loader = DataLoader(data := Labelled(), 4, sampler=DistributedSampler(data))
    if fixes:
        entry = plan.PlanEntry("loader", fixes, PipelineWalker(loader).fingerprint())
        (file := Path(sys.argv[1], f"{rank}.yaml")).write_text(plan.as_text([entry], ""))
        dlprof.apply(loader, file)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer, draws = torch.optim.SGD(model.parameters(), 0.01), []
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for step, (x, y, drawn) in enumerate(loader):
            (model(x)[:, 0] - y).square().mean().backward()
            optimizer.step()
            draws.append(drawn)
            if (epoch, step, rank) == (1, 3, 1):
                data.labels += 1
    gathered = [torch.cat(draws) for _ in range(2)]
    distributed.all_gather(gathered, torch.cat(draws))
    return model.module.weight.item(), len(torch.cat(gathered).unique())


distributed.init_process_group("gloo")
assert train([]) == train([Workers(2)])
distributed.destroy_process_group()
