"""Two ranks through mp.spawn. Only they iterate a loader."""

import sys

import torch
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler


def train(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    loader = DataLoader(range(64), 4, sampler=DistributedSampler(range(64)))
    for batch in loader:
        distributed.all_reduce(batch)
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1],), nprocs=2)
