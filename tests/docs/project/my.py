"""The user's module that the manual's commands name."""

import time

import torch
from torch.utils.data import DataLoader


class Data:
    def __init__(self, split="train"):
        self.length = {"train": 4000, "small": 64}[split]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.rand(3, 8, 8), index % 10


class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 10))


def pad(samples):
    return torch.nn.utils.rnn.pad_sequence([image for image, _ in samples], batch_first=True)


def make_loader(dataset):
    return DataLoader(dataset, batch_size=8)
