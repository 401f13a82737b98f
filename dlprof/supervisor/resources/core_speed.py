"""Measures how fast the busy cores are running.

On a shared or warm machine, their speed changes by tens of percent from one second to the next,
with the load on neighbouring cores and with the clock frequency.
"""

import os
import random
import time
import zlib
from contextlib import suppress
from statistics import fmean

import numpy as np
import psutil

# Neighbours slow kinds of work unequally, so there are three. Together they take about 0.2 ms.
TERMS = 1000
TEXT = bytes(random.Random(0).choices(range(16), k=2000))
ANGLES = np.arange(4000, dtype=np.float32)


class CoreSpeed:
    """Times a fixed task on the busy cores, and reports their speed in tasks a second."""

    def __init__(self) -> None:
        self._readings: list[tuple[float, float]] = []  # when, and tasks a second
        self._busy_s = _busy_seconds()
        self._chance = random.Random(0)

    def read(self, now_s: float) -> None:
        """Time the task on a random core, favouring busy ones. Only Linux can choose a core."""
        if not hasattr(os, "sched_setaffinity"):
            return
        before, self._busy_s = self._busy_s, _busy_seconds()
        allowed = os.sched_getaffinity(0)
        cores = sorted(allowed & before.keys() & self._busy_s.keys())
        weights = [(self._busy_s[core] - before[core]) ** 2 for core in cores]
        if not any(weights):
            return
        with suppress(OSError):  # a core may be taken away at any time
            os.sched_setaffinity(0, self._chance.choices(cores, weights))
            try:
                _time_the_task()  # warms the core's caches
                if took_s := _time_the_task():
                    self._readings.append((now_s, 1 / took_s))
            finally:
                os.sched_setaffinity(0, allowed)

    def between(self, start_s: float, end_s: float) -> float | None:
        speeds = [speed for time_s, speed in self._readings if start_s <= time_s <= end_s]
        return fmean(speeds) if speeds else None


def _busy_seconds() -> dict[int, float]:
    return {core: t.user + t.nice + t.system for core, t in enumerate(psutil.cpu_times(True))}


def _time_the_task() -> float:
    began, total = time.thread_time(), 0
    for term in range(TERMS):
        total += term * term % 7
    zlib.compress(TEXT, 1)
    for _ in range(8):
        np.sin(ANGLES)
    return time.thread_time() - began
