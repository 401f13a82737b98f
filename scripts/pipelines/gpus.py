"""A GPU to train on, or an imitation of one that `torch.cuda`'s events can time."""

import time
from collections import deque
from types import SimpleNamespace

import torch


class Unseen:
    """One stream: a launch returns at once unless the queue is full, and a sync waits."""

    QUEUED = 12  # launches, each of a whole step

    def __init__(self, now=time.perf_counter, sleep=time.sleep):
        self.now, self._sleep, self._ends = now, sleep, deque([0.0], maxlen=self.QUEUED)

    @property
    def free_at(self):
        return max(self.now(), self._ends[-1])

    def launch(self, seconds):
        if len(self._ends) == self.QUEUED:
            self._sleep(max(0.0, self._ends[0] - self.now()))
        self._ends.append(self.free_at + seconds)

    def sync(self):
        self._sleep(max(0.0, self._ends[-1] - self.now()))


class Imitation(Unseen):
    """It takes the place of the parts of `torch.cuda` that a watch uses, and is as strict."""

    def install(self, patch=setattr):
        gpu, default = self, SimpleNamespace(device_index=0)
        self.stream, self.reserved, self.events = default, [1 << 20], 0

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing
                gpu.events += 1

            def record(self, stream):
                assert stream is gpu.stream is default
                self.at = gpu.free_at

            def query(self):
                assert gpu.stream is default, "that would spoil a graph's capture"
                return gpu.now() >= self.at

            def elapsed_time(self, later):
                if not (self.query() and later.query()):
                    raise RuntimeError("Both events must be completed")
                return (later.at - self.at) * 1000

        for name, value in {
            "Event": Event,
            "is_initialized": lambda: True,
            "device_count": lambda: len(self.reserved),
            "current_device": lambda: 0,
            "memory_reserved": lambda index: self.reserved[index],
            "default_stream": lambda _: default,
            "current_stream": lambda: self.stream,
        }.items():
            patch(torch.cuda, name, value)
        return self

    def use_a_side_stream(self):
        self.stream = SimpleNamespace(device_index=0, is_side=True)


class Real:
    CYCLES = 100_000_000

    def __init__(self):
        self._model = torch.zeros(1024, device="cuda")
        for _ in range(2):  # the first also loads the kernel
            began = time.perf_counter()
            torch.cuda._sleep(self.CYCLES)
            self.sync()
        self._cycles_per_s = self.CYCLES / (time.perf_counter() - began)

    def launch(self, seconds):
        """In many kernels, as a model's step is, so that CUDA's queue holds only some steps."""
        for _ in range(80):
            torch.cuda._sleep(round(seconds * self._cycles_per_s / 80))

    def sync(self):
        torch.cuda.synchronize()

    def use_a_side_stream(self):
        torch.cuda.set_stream(torch.cuda.Stream())


def best():
    return Real() if torch.cuda.is_available() else Imitation().install()
