"""Pipelines whose truth is known, for the benchmarks to measure."""

import hashlib
import itertools
import time
import weakref
from collections import Counter

import numpy as np
import torch

import dlprof
from dlprof.datasets.coco import SerializedRecords
from dlprof.datasets.synthetic import Synthetic


class SlowFirstStep(Synthetic):
    """The consumer's first batch takes three seconds, in which the workers fill their queues."""

    is_first = True

    def dlprof_on_device(self, batch):
        time.sleep(3 * self.is_first)
        self.is_first = False
        return batch


def endless():
    return itertools.repeat(torch.zeros(8, 2))


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


class Short:
    def __call__(self, sample):
        spin(0.001)
        return sample


class Long:
    def __call__(self, sample):
        spin(0.003)
        return sample


class KnownStages:
    SHARES = (("load", 0.4), ("Short", 0.1), ("Long", 0.3), ("other", 0.2))

    def __init__(self):
        from torchvision.transforms import v2

        self.transform = v2.Compose([Short(), Long()])

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        with dlprof.stage("load"):
            spin(0.004)
        spin(0.002)
        return self.transform(index)


def increment(number):
    return number + 1


def count_up(sample):
    for number in range(10_000):
        abs(increment(number))
    return sample


class PythonHeavy:
    """A loop of small calls, in the chosen place, beside a transform of a fixed length."""

    def __init__(self, place):
        self.place = place
        self.transforms = [count_up, Short()] if place == "in a transform" else [Short()]

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if self.place == "in a helper":
            count_up(index)
        elif self.place == "in __getitem__":
            for number in range(10_000):
                abs(increment(number))
        for transform in self.transforms:
            index = transform(index)
        return index

    def true_shares(self, samples=500):
        began = time.perf_counter()
        for index in range(samples):
            self[index]
        short = 0.001 * samples / (time.perf_counter() - began)
        return {"Short": short, "count_up" if len(self.transforms) > 1 else "other": 1 - short}


NUMBERS = np.random.default_rng(0).random(30_000)
WORDS = list(map(str, NUMBERS[:1500]))


def sort_words(_sample):
    return len(sorted(WORDS))


def exponentiate(_sample):
    return len(np.exp(NUMBERS))


class SharesTheGil(PythonHeavy):
    """Two short transforms, of which only the second releases the GIL."""

    def __init__(self):
        self.place, self.transforms = None, [sort_words, exponentiate]

    def true_shares(self, samples=2000):
        seconds = Counter()
        for transform in self.transforms * samples:
            began = time.perf_counter()
            transform(0)
            seconds[transform.__name__] += time.perf_counter() - began
        return {name: each / seconds.total() for name, each in seconds.items()}


class Planted:
    """One slow line of the chosen kind, among three lesser ones of other kinds."""

    def __init__(self, kind):
        self.kind = kind
        self.array, self.bytes = np.random.default_rng(0).random(300_000), bytes(6_000_000)
        self.seconds = Counter()

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        began = time.perf_counter()
        if self.kind == "python_loop":
            for _ in itertools.repeat(None, 900_000): pass  # fmt: skip # noqa: E701 # planted
        elif self.kind == "numpy_operator":
            self.array % 0.001  # planted
        elif self.kind == "native_call":
            hashlib.md5(self.bytes)  # planted
        else:
            time.sleep(0.006)  # planted
        planted = time.perf_counter() - began
        spin(planted * 0.3)
        time.sleep(planted * 0.3)
        np.sort(self.array[:20_000])
        self.seconds.update(planted=planted, whole=time.perf_counter() - began)
        return torch.tensor([self.seconds["planted"], self.seconds["whole"]])


class SlowToReceive:
    """Unpickling it takes the main process 5 ms."""

    def __reduce__(self):
        return time.sleep, (0.005,)


class CostlyHandover(Synthetic):
    def __getitem__(self, index):
        super().__getitem__(index)
        return SlowToReceive()

    dlprof_collate = list


class MillionRecords:
    def __init__(self, serialize):
        def record(number):
            box = {"bbox": [number + 0.5, 1.5, 2.5, 3.5], "category_id": number % 80, "iscrowd": 0}
            return {
                "file_name": f"{number:012}.jpg",
                "height": 480,
                "width": 640,
                "annotations": [box],
            }

        records = map(record, range(1_000_000))
        self.records = SerializedRecords(records) if serialize else list(records)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]["annotations"][0]["bbox"][0]


def load_with_pread(path, device):
    from safetensors.torch import load_file

    return load_file(path, device, backend="pread")


def load_with_fastsafetensors(path, device):
    from fastsafetensors import SafeTensorsFileLoader, SingleGroup

    loader = SafeTensorsFileLoader(SingleGroup(), device, nogds=True)
    loader.add_filenames({0: [path]})
    buffers = loader.copy_files_to_device()
    tensors = Owning({name: buffers.get_tensor(name) for name in loader.get_keys()})
    weakref.finalize(tensors, lambda: (buffers.close(), loader.close()))
    return tensors


class Owning(dict):
    """A dict that can have a finalizer."""
