"""The loader that `own_code.yaml` was written for. It has each thing that a fingerprint reads."""

import argparse
import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

OFFSET, NAMES = 3, {"cat": 0, "dog": 1}
labels = "a global that only shares its name with an attribute"
flags = argparse.Namespace(scale=2.0, lr=0.1)


@dataclass
class Clip:
    most: float

    def __call__(self, values):
        return values.clamp(max=self.most)


def shifted(amount):
    return lambda values: values + amount + OFFSET


def pad(samples, width=4):
    return torch.stack(samples).repeat(1, width)


class Numbers(Dataset):
    columns = (0, 1)

    def __init__(self, root):
        self.root, self.labels, self.table = root, list(range(100)), np.ones((100, 2), np.float32)
        self.transforms = [Clip(50.0), shifted(1), functools.partial(torch.mul, other=2)]

    def __len__(self):
        return len(self.labels)

    @property
    def scale(self):
        return flags.scale * NAMES["dog"]

    def __getitem__(self, index):
        values = torch.tensor(self.table[index, self.columns] * self.labels[index] * self.scale)
        for transform in self.transforms:
            values = transform(values)
        return values


dataset = ConcatDataset([Numbers("/data/a"), Subset(Numbers("/data/b"), range(20))])
loader = DataLoader(dataset, 8, collate_fn=functools.partial(pad, width=2), num_workers=1)
