"""An `ImageFolder` of a million files gets 2 workers from a plan, against 2 written by hand, in
30 pairs of 250 steps of 20 ms."""

import os
import time
from itertools import islice
from statistics import fmean, stdev

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import dlprof
from dlprof.fixes import plan
from dlprof.fixes.notices import ledger
from dlprof.fixes.settings import Workers
from dlprof.fixes.state.fingerprint import PipelineWalker

from harness import finish, folder, verdict

FILES, IMAGES, BATCH, STEP_S = 1_000_000, 1000, 32, 0.02
PAIRS, T_95, WARM_UP, STEPS = 30, 2.05, 20, 250
TARGET = 0.02


def million_files():
    """Each is a link to one of a thousand small JPEGs."""
    (root := folder()).mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (IMAGES, 32, 32, 3), np.uint8)
    for label, image in enumerate(pixels):
        (root / str(label)).mkdir()
        Image.fromarray(image).save(first := f"{root}/{label}/0.jpg")
        for number in range(1, FILES // IMAGES):
            os.link(first, f"{root}/{label}/{number}.jpg")
    steps = [transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return datasets.ImageFolder(root, transforms.Compose(steps))


def timed(loader):
    """Return the seconds until the first batch, and those of a later step."""
    began, batches = time.perf_counter(), iter(loader)
    next(batches)
    first_s = time.perf_counter() - began
    for count in (WARM_UP, STEPS):
        began = time.perf_counter()
        for _ in islice(batches, count):
            time.sleep(STEP_S)
    assert batches._num_workers == 2
    return first_s, (time.perf_counter() - began) / STEPS


def main():
    torch.set_num_threads(1)
    dataset = million_files()
    fixed = DataLoader(dataset, BATCH, shuffle=True)
    entry = plan.PlanEntry("loader", [Workers(2)], PipelineWalker(fixed).fingerprint())
    (file := folder().with_suffix(".yaml")).write_text(plan.as_text([entry], ""))
    dlprof.apply(fixed, file)
    by_hand = DataLoader(torch.utils.data.ConcatDataset([dataset]), BATCH, True, num_workers=2)
    costs, starts = [], []
    for pair in range(PAIRS):
        took = {each: timed(each) for each in (by_hand, fixed)[:: (-1) ** pair]}
        starts.append(took[fixed][0] - took[by_hand][0])
        costs.append((took[fixed][1] - took[by_hand][1] + starts[-1] / len(fixed)) / STEP_S)
    cost, margin = fmean(costs), T_95 * stdev(costs) / PAIRS**0.5
    verdict(
        cost < TARGET and ledger.audited > 0,
        f"{cost:.1%} (± {margin:.1%}) of a step, with {ledger.audited} samples audited. That "
        f"includes {fmean(starts):.2f} s at the start of an epoch",
        f"{TARGET:.0%}",
    )


if __name__ == "__main__":
    main()
    finish()
