"""A script that needs its wrapper's folder and variables, and its launcher's."""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, IterableDataset


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


assert Path("beside_the_script").exists() and sys.prefix == os.environ["PREFIX"]
size = int(os.environ.get("FROM_THE_SHELL", 1)) * int(os.environ["LOCAL_WORLD_SIZE"])
init_device_mesh("cpu", (1,))
model = torch.nn.Linear(1, 1)
get_state_dict(model, torch.optim.Adam(model.parameters()))
train_loader = DataLoader(Endless(), size)
for _ in itertools.islice(train_loader, 50):
    time.sleep(0.002)
