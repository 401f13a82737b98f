"""Samples that are slow to make, and the same every time."""

import sys
import time

import torch
from torch.utils.data import DataLoader


class Costly(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.full((4,), index)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


unused_loader = DataLoader(Stream(), 4)  # which has no length
train_loader = DataLoader(Costly(), 4, shuffle=True, num_workers=1)
if "--build" in sys.argv:
    val_loader = DataLoader(Costly(), 4, num_workers=1)
while True:
    for _ in train_loader:
        time.sleep(0.002)
    if "--evaluate" in sys.argv:
        val_loader = DataLoader(Costly(), 4, num_workers=1)
        with torch.no_grad():
            for _ in val_loader:
                time.sleep(0.001)
