"""Python's garbage collector: timing it, and keeping it out of the way of measurements."""

import gc
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import methodcaller
from time import perf_counter_ns
from typing import Any

# Python 3.12 freezes a few hundred objects of its own. More are the work of a gc.freeze().
FROZEN_BY_PYTHON = 10_000


class _Collector:
    """It leaves out a process's first full collection, which a short run takes for a habit."""

    nanoseconds = 0
    _began = 0
    _collected_in = 0  # the id of the process

    def __call__(self, phase: str, info: Any) -> None:
        now = perf_counter_ns()
        if phase == "stop" and info["generation"] == 2 and self._collected_in != os.getpid():
            self._collected_in = os.getpid()
        elif phase == "stop":
            self.nanoseconds += now - (self._began or now)
        self._began = now


collector = _Collector()


def watch_collector(undo: ExitStack) -> None:
    if collector not in gc.callbacks:
        gc.callbacks.append(collector)
        undo.callback(gc.callbacks.remove, collector)


def without_collecting(native: Callable[..., Any], *args: Any) -> Any:
    """No bytecode runs between the three calls, so no other thread finds the collector off."""
    if not gc.isenabled():
        return native(*args)
    calls = (gc.disable, partial(native, *args), gc.enable)
    return list(map(methodcaller("__call__"), calls))[1]


def postpone_full_collection() -> None:
    """Imports can leave one due, which the probes' few objects would then set off in each worker:
    a stall that happens once, in a rate that claims to be steady. Freezing starts the count
    towards it afresh, and touches no object. Code that keeps making objects still meets it."""
    is_near = 0 < gc.get_threshold()[2] <= gc.get_count()[2]
    if is_near and gc.get_freeze_count() < FROZEN_BY_PYTHON:
        gc.freeze()
        gc.unfreeze()
