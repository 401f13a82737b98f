"""`dlprof.monitor`: a loader's waiting as a live metric, for the training's own logs.

Nothing is wrapped. Hooks in torch's classes time the iterators, whoever makes them.
"""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import psutil

from dlprof.errors import ConfigError
from dlprof.instrument.core.guard import safely
from dlprof.instrument.core.hooks import Call
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.dataloader import hooks, internals
from dlprof.instrument.dataloader.hooks import Layer
from dlprof.instrument.loaders.adapters import adapter_for
from dlprof.instrument.objects.batches import count_samples

MEMORY_EVERY_S = 1.0


@dataclass(slots=True)
class _Sums:
    batches: int = 0
    samples: int = 0
    waiting_s: float = 0.0
    stepping_s: float = 0.0
    longest_s: float = 0.0
    queued: int = 0
    queue_looks: int = 0


class Monitor:
    """Sums one loader's waits and steps between calls of `metrics()`."""

    def __init__(self, loader: Any, prefix: str) -> None:
        self._prefix, self._sums = prefix, _Sums()
        inner = adapter_for(loader).data_loader(loader)
        self._iterable = loader if inner is None else None
        self._loader = None if inner is None else weakref.ref(inner)
        self._batch_size = getattr(loader if inner is None else inner, "batch_size", None)
        self._is_iterated = False  # the loader itself, and not a framework's copy of it
        self._iterator: Callable[[], Any] = lambda: None
        self._asked = self._arrived = 0.0  # the start of a wait, and of a step, that is going on
        self._starting_s = 0.0  # in iter(), which is part of the first wait
        self._memory: dict[str, float] = {}
        self._memory_read = -MEMORY_EVERY_S

    def metrics(self) -> dict[str, float]:
        """Return the figures since the last call. A figure with no data yet is left out."""
        now, sums, self._sums = perf_counter(), self._sums, _Sums()
        if self._arrived:  # the step so far
            sums.stepping_s, self._arrived = sums.stepping_s + now - self._arrived, now
        found: dict[str, float] = {"batches": sums.batches}
        waiting_now_s = now - asked if (asked := self._asked) else 0.0  # seen from another thread
        if sums.batches or waiting_now_s:
            found["longest_stall_s"] = max(sums.longest_s, waiting_now_s)
        if sums.batches and (whole_s := sums.waiting_s + sums.stepping_s):
            found["samples_per_s"] = sums.samples / whole_s
            found["wait_share"] = sums.waiting_s / whole_s
        if sums.queue_looks:
            found["queued_batches"] = sums.queued / sums.queue_looks
        if now > self._memory_read + MEMORY_EVERY_S:
            self._memory, self._memory_read = _memory_of(self._iterator()), now
        return {self._prefix + name: value for name, value in (found | self._memory).items()}

    def __iter__(self) -> Iterator[Any]:
        """Yield the batches of a loader that is no DataLoader. Iterate this in its place."""
        if self._loader is not None:
            raise ConfigError(
                "A DataLoader is monitored as it is. Iterate it, and not its monitor."
            )
        return self._batches_of(self._iterable)

    def _batches_of(self, iterable: Any) -> Iterator[Any]:
        began, iterator = perf_counter(), iter(iterable)
        self._begin(began)
        while True:
            self._ask(iterator)
            try:
                batch = [next(iterator)]
            except StopIteration:
                return
            finally:
                asked, self._asked = self._asked, 0.0
            safely(self._got, batch[0], asked)
            yield batch.pop()  # so that it is freed when it would have been

    def _begin(self, began: float) -> None:
        """Begin an epoch. Time between epochs, such as validation, is neither step nor wait."""
        self._arrived, self._starting_s = 0.0, perf_counter() - began

    def _ask(self, iterator: Any) -> None:
        sums, now = self._sums, perf_counter()
        if self._arrived:
            sums.stepping_s += now - self._arrived
        self._asked, self._arrived = now, 0.0
        if self._loader is not None and internals.workers_of(iterator):
            if self._iterator() is not iterator:
                self._iterator = weakref.ref(iterator)
            if (queued := internals.queued_batches(iterator)) is not None:
                sums.queued, sums.queue_looks = sums.queued + queued, sums.queue_looks + 1

    def _got(self, batch: Any, asked: float) -> None:
        sums = self._sums
        now = self._arrived = perf_counter()
        waited_s, self._starting_s = now - asked + self._starting_s, 0.0
        sums.batches += 1
        sums.waiting_s += waited_s
        sums.longest_s = max(sums.longest_s, waited_s)
        sums.samples += _samples_in(batch, self._batch_size)


def _samples_in(batch: Any, expected: int | None) -> int:
    """Count a batch's samples. Walk its structure only if it is not of the expected size."""
    first = next(iter(batch.values()), None) if type(batch) is dict else batch
    first = first[0] if type(first) in (list, tuple) and first else first
    shape = getattr(first, "shape", None)
    is_usual = expected and shape and shape[0] == expected
    return expected if expected and is_usual else count_samples(batch, expected)


def _memory_of(iterator: Any) -> dict[str, float]:
    """Return the RSS of this process and of the largest worker. Each includes shared pages, since a
    scan to separate them would hold up the training."""
    found = {"main_rss_bytes": float(psutil.Process().memory_info().rss)}
    for worker in internals.workers_of(iterator):
        with suppress(psutil.Error, ValueError, AttributeError):
            if size := psutil.Process(worker.pid).memory_info().rss:
                found["worker_rss_bytes"] = max(size, found.get("worker_rss_bytes", 0))
    return found


# By the id of their dataset, which a framework's copy of a loader has too.
_monitors: dict[int, list[tuple[Callable[[], Any], "weakref.ref[Monitor]"]]] = {}
_by_iterator: SideTable["weakref.ref[Monitor] | None"] = SideTable()
os.register_at_fork(after_in_child=_monitors.clear)


def monitor(loader: Any, prefix: str = "data/") -> Monitor:
    """Monitor `loader` for as long as the result is kept. Log its `metrics()` now and then."""
    if not hasattr(loader, "__iter__"):
        raise ConfigError(f"dlprof.monitor needs a loader, and got a {type(loader).__name__}.")
    created = Monitor(loader, prefix)
    if created._loader is not None:
        dataset = created._loader().dataset  # type: ignore[union-attr]
        for key in [key for key, own in _monitors.items() if not any(m() for _, m in own)]:
            del _monitors[key]
        _monitors.setdefault(id(dataset), []).append((_reference_to(dataset), weakref.ref(created)))
        hooks.ITER.subscribe(Layer.MONITOR, _time_iter)
        hooks.NEXT.subscribe(Layer.MONITOR, _time_next)
    return created


def _reference_to(dataset: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(dataset)
    except TypeError:  # such as a list
        return lambda: dataset


def _monitor_of(dataset: Any, loader: Any = None) -> Monitor | None:
    """Find the monitor of `loader`. The monitor of another loader of the same dataset will do,
    unless that loader has itself been iterated."""
    listed = reversed(_monitors.get(id(dataset), ()))
    found: list[Monitor] = [each for held, own in listed if held() is dataset and (each := own())]
    for each in found:
        if loader is not None and each._loader and each._loader() is loader:
            each._is_iterated = True
            return each
    return next((each for each in found if not each._is_iterated), None)


def _note_iterator(loader: Any, iterator: Any, began: float) -> None:
    if id(loader.dataset) in _monitors:
        found = _monitor_of(loader.dataset, loader)
        _by_iterator.put(iterator, weakref.ref(found) if found else None)
        if found:
            found._begin(began)


def _begin_wait(iterator: Any) -> Monitor | None:
    if id(iterator) in _by_iterator:
        found = held() if (held := _by_iterator[id(iterator)]) else None
    else:  # it may be older than its monitor, as under Lightning
        dataset = internals.dataset_of(iterator)
        found = _monitor_of(dataset) if id(dataset) in _monitors else None
        if found:
            _by_iterator.put(iterator, weakref.ref(found))
    if found:
        found._ask(iterator)
    return found


def _time_iter(proceed: Call, loader: Any) -> Any:
    began = perf_counter()
    iterator = proceed(loader)
    safely(_note_iterator, loader, iterator, began)
    return iterator


def _time_next(proceed: Call, iterator: Any) -> Any:
    if not (found := safely(_begin_wait, iterator)):
        return proceed(iterator)
    try:
        batch = proceed(iterator)
    finally:
        asked, found._asked = found._asked, 0.0
    safely(found._got, batch, asked)
    return batch
