"""Datasets and loaders written as users write them. Trials import this from the tests' folder."""

import ctypes
import gc
import json
import mmap
import os
import random
import signal
import sys
import threading
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import dlprof


class Faulty(Dataset):
    """Sample `at` goes wrong in the chosen way."""

    def __init__(self, how, at=37):
        self.how, self.at = how, at
        self.files = [f"/data/clip_{n}.mp4" for n in range(400)]

    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.001)
        return self.go_wrong() if index == self.at else torch.zeros(2)

    def go_wrong(self):
        match self.how:
            case "raise":
                raise KeyError("[bold]no such label[/bold]")
            case "unpicklable":
                return threading.Lock()
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "segfault":
                ctypes.string_at(0)
            case "exit":
                sys.exit(3)
            case "idle":
                threading.Event().wait()
            case "spin":
                sum(range(10**15))  # in C, and holding the GIL
        return torch.zeros(2)


class SlowStartAndExit(Dataset):
    def __init__(self, seconds):
        self.seconds = seconds
        time.sleep(seconds)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 0:  # a process waits for its threads before it ends
            threading.Thread(target=time.sleep, args=[self.seconds]).start()
        return index


class Epochs(Dataset):
    def __init__(self, log):
        self.log = log

    def set_epoch(self, epoch):
        note(self.log, "dataset", epoch)

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.zeros(7), index


class EpochSampler:
    def __init__(self, dataset, log):
        self.length, self.log = len(dataset), log

    def set_epoch(self, epoch):
        note(self.log, "sampler", epoch)

    def __iter__(self):
        return iter(range(self.length))


class EpochBatches:
    """Batches of 1, 2, 3, ... samples."""

    def __init__(self, sampler, log):
        self.sampler, self.log = sampler, log

    def set_epoch(self, epoch):
        note(self.log, "batch_sampler", epoch)

    def __iter__(self):
        rest, size = list(self.sampler), 1
        while rest:
            yield rest[:size]
            rest, size = rest[size:], size + 1


def note(log, *values):
    with open(log, "a") as file:
        print(json.dumps(values), file=file)


def as_list(samples):
    return samples


def time_major(samples):
    return torch.stack([tokens for tokens, _ in samples], dim=1)


class Stream(IterableDataset):
    def __init__(self, length=50):
        self.length = length

    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id if info else 0, self.length, info.num_workers if info else 1):
            yield noisy(index)


class Unsharded(IterableDataset):
    def __iter__(self):
        for index in range(64):
            time.sleep(0.005)
            yield torch.full([4], index)


class Noisy(Dataset):
    """Draws on every global random stream, through a transform list."""

    def __init__(self):
        self.transform = Steps([jitter, jitter])

    def __len__(self):
        return 48

    def __getitem__(self, index):
        with dlprof.stage("draw"):
            sample = noisy(index)
        return self.transform(sample)


class NoisyBatches(Noisy):
    def __getitems__(self, indices):
        assert type(indices) is list
        return [self[index] + len(indices) for index in indices]


class Steps:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, value):
        for transform in self.transforms:
            value = transform(value)
        return value


def noisy(index):
    return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


def jitter(sample):
    return sample + torch.rand(4)


class Staged(Dataset):
    """12 ms marked, 2 ms in a transform and 2 ms unmarked. Sample 13 takes 200 ms more."""

    def __init__(self):
        self.transform = Steps([Nap(0.002)])
        self.paths = [f"/data/{n}.png" for n in range(len(self))]

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        with dlprof.stage("load"):
            time.sleep(0.212 if index == 13 else 0.012)  # the hot line
        time.sleep(0.002)
        return self.transform(torch.zeros(8))


@dataclass
class Nap:
    seconds: float

    def __call__(self, value):
        time.sleep(self.seconds)
        return value


def own_data(batch_size):
    return DataLoader(range(40), batch_size=batch_size)


def one_shot(dataset):
    return ({"x": torch.zeros(5, 2), "y": torch.zeros(5)} for _ in range(6))


class Logged(Dataset):
    """Notes which rank read which sample, and what it drew."""

    def __init__(self, log):
        self.log, self.split = log, random.random()

    def __len__(self):
        return 64

    def __getitem__(self, index):
        note(self.log, int(os.environ["RANK"]), index, self.split, random.random())
        time.sleep(0.002 * (1 + 4 * int(os.environ["RANK"])))
        return index


class FaultyRank(Faulty):
    def __getitem__(self, index):
        if os.environ["RANK"] == "1" and index >= self.at:
            self.go_wrong()
        return torch.zeros(3, 8, 8), 0


class UnevenStream(IterableDataset):
    def __iter__(self):
        return iter([(torch.zeros(3, 8, 8), 0)] * (8 + 4 * int(os.environ["RANK"])))


class OnlyRankZero(IterableDataset):
    def __iter__(self):
        return iter(range(500 if os.environ["RANK"] == "0" else 0))


class NeedsItsTransform(Dataset):
    def __init__(self):
        self.transform = torch.tensor

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return self.transform(index).float()


def load_pt(path, device, offset=0):
    return {name: tensor + offset for name, tensor in torch.load(path, map_location=device).items()}


class Private(Dataset):
    """Behind a password. It logs the samples that are read."""

    def __init__(self, url, log, label="a"):
        assert url.endswith("hunter22@host/data"), url
        self.log, self.label = log, label

    def __len__(self):
        return 24

    def __getitem__(self, index):
        note(self.log, index)
        return index


class Leaky(Dataset):
    def __init__(self):
        self.files = []

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        time.sleep(0.02)
        self.files.append(os.open(os.devnull, os.O_RDONLY))
        return index


class FillsTheDisk(Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        if index == 100:
            os.system(f"cat /dev/zero > {self.folder}/filler 2> /dev/null")
        time.sleep(0.001)
        return index


class CollectionDue(Dataset):
    """Each process that gets one is a few objects from a full collection. Samples count those."""

    def __init__(self, frozen=False):
        gc.collect()
        gc.disable()
        if frozen:
            gc.freeze()
        self.frozen, self.kept = frozen, [[] for _ in range(len(gc.get_objects()) // 3)]
        for _ in range(gc.get_threshold()[2] + 1):
            gc.collect(1)
        self.before = gc.get_stats()[2]["collections"]

    def __reduce__(self):
        return CollectionDue, (self.frozen,)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        gc.enable()
        self.kept += [[] for _ in range(3000)]
        return gc.get_stats()[2]["collections"] - self.before


class Pins(Dataset):
    """The main process takes pinned memory as the first batch is asked for. Without a GPU it maps
    the same kind of memory itself."""

    def __init__(self, megabytes):
        self.size, self.held = megabytes << 20, None

    def __len__(self):
        return 100_000

    def set_epoch(self, _epoch):
        if torch.cuda.is_available():
            self.held = torch.ones(self.size, dtype=torch.uint8, pin_memory=True)
        else:
            self.held = mmap.mmap(-1, self.size)
            self.held[::4096] = bytes(self.size // 4096)

    def __getitem__(self, index):
        return torch.ones(1 << 18)


class Placed(list):
    """Writes down where its rank was put."""

    def __init__(self, folder):
        super().__init__(range(64))
        place = os.environ["LOCAL_RANK"], os.environ["CUDA_VISIBLE_DEVICES"]
        with open(f"{folder}/place-{os.environ['RANK']}", "w") as file:
            print(*place, sorted(os.sched_getaffinity(0)), end="", file=file)
