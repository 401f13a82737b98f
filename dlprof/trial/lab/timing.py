"""Times a loader against an imitation of its script's step."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

import psutil

from dlprof.fixes.base import Fix
from dlprof.fixes.fixed_loader import make_fixed_loader
from dlprof.instrument.objects.generators import reseed
from dlprof.storage.store import LIMIT_VARIABLE
from dlprof.wire import lab

FEWEST_CACHED = 4  # batches


def timed(
    loader: Any,
    fixes: list[Fix],
    beat: Callable[[], None],
    seconds: float,
    step_s: float,
    busy_s: float,
    whole_epochs: bool,
    cached_share: float | None,
    is_first: bool,
) -> lab.Timing:
    """`busy_s` of a step need a core. Workers deliver in rounds, so whole rounds are timed, from
    the end of the first. With a `cached_share`, it is a later epoch that is timed."""
    batches = None if cached_share is None else _cached(loader, fixes, beat, cached_share)
    twin, started = make_fixed_loader(loader, fixes), time.perf_counter()
    if batches:
        endless = cycle(batches)
        vars(twin)["batch_sampler"] = list(islice(endless, len(twin))) if whole_epochs else endless
    period = len(twin) if whole_epochs else max(1, twin.num_workers)
    began = cpu_before_s = 0.0
    for count, _ in enumerate(_endless(twin), 1):
        beat()
        if count % period == 0:
            now = time.perf_counter()
            if began and now > began + seconds:
                rate = (count - period) / (now - began)
                if (is_first or (batches and not twin.persistent_workers)) and not whole_epochs:
                    rate = len(loader) / (began - started + len(loader) / rate)  # with its start
                busy = (_cpu_s() - cpu_before_s) / (now - began)
                return {"batches_per_s": rate, "busy_cores": busy, "worker_bytes": _worker_bytes()}
            if not began:
                cpu_before_s, began = _cpu_s(), now
        _step(step_s, busy_s)
    raise ValueError("the loader gave no batch")


def _cached(loader: Any, fixes: list[Fix], beat: Callable[[], None], share: float) -> list[Any]:
    """The same few batches each time. That share of each is now in the cache, which is full."""
    reseed(0)
    twin = make_fixed_loader(loader, fixes)
    count = max(FEWEST_CACHED, twin.num_workers)
    batches = list(map(list, islice(loader.batch_sampler, count)))
    vars(twin)["batch_sampler"] = [each[: math.ceil(share * len(each))] for each in batches]
    vars(twin)["persistent_workers"] = False
    for _ in twin:
        beat()
    os.environ[LIMIT_VARIABLE] = "1"
    return batches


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
