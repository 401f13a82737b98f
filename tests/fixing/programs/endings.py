"""`endings.py CASE`: scripts that end, fail or interfere while fixes are tried on them."""

import itertools
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose

multiprocessing.set_start_method("fork", force=True)  # it has no main guard
CASE, WATCHED_STEPS = sys.argv[1], 40
SIZE = 4 * (WATCHED_STEPS + 10) if CASE == "counts_its_batches" else 512


class Tracking:
    def __init__(self):
        self.seen, self.generator = 0, np.random.default_rng(0)

    def __call__(self, value):
        self.seen += 1
        return value + self.generator.random()


class Pairs(Dataset):
    def __init__(self):
        self.labels = np.zeros(SIZE)
        self.transform = Compose([Tracking()] if CASE == "repeats_its_draws" else [float])

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        if CASE == "has_a_bad_sample" and index == 4 * (WATCHED_STEPS + 10):
            raise OSError("its own fault")
        time.sleep(0.0002)
        return torch.full((2,), self.transform(index)), self.labels[index]


class Resumable:
    """Only the script sets it back."""

    position = 0

    def __len__(self):
        return SIZE

    def __iter__(self):
        for self.position in range(self.position + 1, SIZE + 1):  # noqa: B020
            yield self.position - 1


def in_fours(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x.view(4, 4), y


def wait_for_the_search():
    """Keep the step at which the search begins from depending on the machine's speed."""
    from dlprof.instrument.script.hooks import watched_process
    from dlprof.wire import questions, shared

    orders = shared.open_board(Path(os.environ[questions.VARIABLE]))
    while not (orders[questions.PAUSE_IN] or orders[questions.IS_OVER]):
        if watched_process()._shared.session.board[shared.STOPPED]:
            watched_process().stop()
        time.sleep(0.05)


workers = {"relabels": 0, "repeats_its_draws": 2}.get(CASE, 1)
sampler = Resumable() if CASE == "keeps_its_position" else None
collate = in_fours if CASE == "needs_whole_batches" else None
size = 8 if collate else 4
dataset = Pairs()
train_loader = DataLoader(dataset, size, sampler=sampler, num_workers=workers, collate_fn=collate)
if CASE == "gathers_statistics":
    loader = DataLoader(dataset, 1)
    mean = sum(x.mean() for _ in range(4) for x, _ in loader)
steps = itertools.count(1)
while True:
    if sampler:
        sampler.position = 0
    for nth, (x, y) in enumerate(train_loader):
        step = next(steps)
        if step == WATCHED_STEPS and os.environ.get("WAITS_FOR_THE_SEARCH"):
            wait_for_the_search()
        if CASE == "relabels":
            dataset.labels += 1
        if CASE == "ends" and step == WATCHED_STEPS + 20:
            sys.exit()
        if step == {"fails_at_once": 1, "fails_later": WATCHED_STEPS + 20}.get(CASE):
            raise ValueError("its own fault")
        assert CASE != "minds_the_fix" or (x.is_shared() and y.is_shared())
        assert CASE != "counts_its_batches" or nth < len(train_loader)
        time.sleep(0.001)
