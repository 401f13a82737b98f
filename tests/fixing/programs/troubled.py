"""A script on which three fixes each go wrong in a way of their own."""

import os
import sys
import time
from importlib import import_module
from pathlib import Path

import torch
from torch.utils.data import DataLoader

sys.path.append(str(Path(__file__).parents[3] / "scripts" / "pipelines"))
traps = import_module("traps")


class Touchy(traps.Photos):
    def __getitem__(self, index):
        image = self.image(index)
        is_lazy = hasattr(image, "_source")
        pixels = self.transform(image)
        is_timed = torch.utils.data.get_worker_info().num_workers > 1  # the survey has one
        if is_timed and is_lazy and image._source.deferral.may_reduce:
            time.sleep(1000)
        if is_timed and is_lazy:
            os.abort()
        return pixels, len(vars(pixels))


train_loader = DataLoader(Touchy(sys.argv[1]), 4, shuffle=True, num_workers=2)
while True:
    for _ in train_loader:
        time.sleep(0.0005)
