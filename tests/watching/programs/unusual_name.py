"""Batches from a method that dlprof cannot guess, for as many steps as the argument says."""

import sys
import time

import torch


class Replay:
    def draw(self):
        return torch.stack([self.read_row() for _ in range(4)])

    def read_row(self):
        time.sleep(0.01)
        return torch.zeros(8)


def train_step(batch):
    model(batch).sum().backward()
    time.sleep(0.05)


model, replay = torch.nn.Linear(8, 1), Replay()
for _ in range(int(sys.argv[1])):
    train_step(replay.draw())
