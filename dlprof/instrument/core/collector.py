"""Times Python's garbage collector, and keeps it from disturbing measurements."""

import gc
import os
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import methodcaller
from time import perf_counter_ns
from typing import Any

from dlprof.instrument.core.side_table import native_callback, readings

# Python 3.12 freezes a few hundred objects of its own. More are the work of a gc.freeze().
FROZEN_BY_PYTHON = 10_000


class _Collector:
    """Times collections, except the first full one, which would seem to recur in a short run."""

    def __init__(self) -> None:
        self.moments: deque[tuple[int, int]] = deque(maxlen=4096)  # numbered, four a collection
        note = native_callback(map(self.moments.append, enumerate(readings(perf_counter_ns))))
        # gc calls it before and after a collection, and min() notes a time for both arguments.
        self.callback: Any = partial(min, key=note)
        self.forget()

    def forget(self) -> None:
        self._full_collections: int | None = gc.get_stats()[2]["collections"]

    def nanoseconds_since(self, moment: int) -> int:
        lasted, end = [], None
        for number, time in reversed(self.moments.copy()):
            if time < moment:
                break
            if number % 4 == 3:
                end = time
            elif number % 4 == 0 and end:
                lasted.append(end - time)
        if self._full_collections not in (None, gc.get_stats()[2]["collections"]):
            self._full_collections = None
            return sum(lasted) - max(lasted, default=0)
        return sum(lasted)


collector = _Collector()
os.register_at_fork(after_in_child=collector.forget)


def watch_collector(undo: ExitStack) -> None:
    if collector.callback not in gc.callbacks:
        collector.forget()
        gc.callbacks.append(collector.callback)
        undo.callback(gc.callbacks.remove, collector.callback)


def without_collecting(native: Callable[..., Any], *args: Any) -> Any:
    """Call a native function with the collector off. No other thread can see that it is off, since
    no bytecode runs in between."""
    if not gc.isenabled():
        return native(*args)
    calls = (gc.disable, partial(native, *args), gc.enable)
    return list(map(methodcaller("__call__"), calls))[1]


def postpone_full_collection() -> None:
    """Put off a full collection that imports have left due.

    The probes' few objects would trigger it in each worker, and that one stall would skew the rate.
    Freezing resets the count and touches no object. Code that keeps allocating still triggers it.
    """
    is_near = 0 < gc.get_threshold()[2] <= gc.get_count()[2]
    if is_near and gc.get_freeze_count() < FROZEN_BY_PYTHON:
        gc.freeze()
        gc.unfreeze()
