"""A peek, a loader for each shard, loaders in a dict, and a second loader inside the step."""

import time

from torch.utils.data import DataLoader


def make(batch_size):
    return DataLoader(range(32), batch_size)


loader = make(2)
next(iter(loader))
loader = make(16)
list(loader)

for length in (3, 4, 5):
    shard = DataLoader(range(length))
    list(shard)

phases = {name: DataLoader(range(length)) for name, length in (("train", 20), ("val", 6))}
unlabelled = DataLoader(range(100))
extra = iter(unlabelled)
for _ in phases["train"]:
    next(extra), next(extra)
    time.sleep(0.01)
list(phases["val"])
