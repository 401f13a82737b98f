"""Times a loader against an imitation of its script's step."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import psutil

from dlprof.fixes.base import Fix
from dlprof.fixes.runtime.twin import twin_of
from dlprof.wire import lab


def timed(
    loader: Any,
    fixes: list[Fix],
    beat: Callable[[], None],
    seconds: float,
    step_s: float,
    busy_s: float,
    whole_epochs: bool,
) -> lab.Timing:
    """`busy_s` of a step need a core. Workers deliver in rounds, so whole rounds are timed, from
    the end of the first."""
    twin = twin_of(loader, fixes)
    period = len(twin) if whole_epochs else max(1, twin.num_workers)
    began = cpu_before_s = 0.0
    for count, _ in enumerate(_endless(twin), 1):
        beat()
        if count % period == 0:
            now = time.perf_counter()
            if began and now > began + seconds:
                rate = (count - period) / (now - began)
                busy = (_cpu_s() - cpu_before_s) / (now - began)
                return {"batches_per_s": rate, "busy_cores": busy, "worker_bytes": _worker_bytes()}
            if not began:
                cpu_before_s, began = _cpu_s(), now
        _step(step_s, busy_s)
    raise ValueError("the loader gave no batch")


def _endless(loader: Any) -> Iterator[Any]:
    has_batches = True
    while has_batches:
        has_batches = False
        for batch in loader:
            has_batches = True
            yield batch


def _step(step_s: float, busy_s: float) -> None:
    end = time.thread_time() + busy_s
    while time.thread_time() < end:
        pass
    if step_s > busy_s:
        time.sleep(step_s - busy_s)


def _cpu_s() -> float:
    """With that of the workers, living or not."""
    total = sum(os.times()[:4])
    for worker in multiprocessing.active_children():
        with suppress(psutil.Error):
            total += sum(psutil.Process(worker.pid).cpu_times()[:2])
    return total


def _worker_bytes() -> int:
    total = 0
    for worker in psutil.Process().children():
        with suppress(psutil.Error):
            total += worker.memory_full_info().uss
    return total
