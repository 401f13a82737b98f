"""A loader that no fix can speed up, though several seem to fit.

Its samples come from a device that serves one request at a time, with an uneven delay.
"""

import fcntl
import random
import time

import torch
from torch.utils.data import DataLoader, Dataset


class OneAtATime(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        with open(__file__, "rb") as device:
            fcntl.flock(device, fcntl.LOCK_EX)
            time.sleep(random.Random(index).expovariate(1 / 0.004))
        return torch.zeros(4), torch.ones(2), index


train_loader = DataLoader(OneAtATime(), 8, shuffle=True, num_workers=2)
while True:
    for _ in train_loader:
        time.sleep(0.005)
