"""What the pipelines in this folder have in common."""

import itertools
import os
import tempfile
from pathlib import Path

from torch.utils.data import DataLoader


def generated(name, fill):
    """A folder of sample data, which `fill(folder)` writes the first time that it is asked for."""
    folder = Path(tempfile.gettempdir(), f"dlprof-reported-{os.getuid()}", name)
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        fill(unfinished)
        unfinished.rename(folder)
    return folder


class Pipeline:
    """A dataset, its loader and its loop. `fixed` selects the repaired twin."""

    step_s = 0.01
    harm = "speed"  # or "start", "memory" or "data"

    def __init__(self, fixed=False):
        self.fixed = fixed

    def loader(self):
        return DataLoader(self, batch_size=16, shuffle=True, num_workers=2)

    def batches(self, loader):
        for _epoch in itertools.count():
            yield from loader
