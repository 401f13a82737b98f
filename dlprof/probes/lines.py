"""A stack sampler that charges a worker's wall time to lines of the user's code.

It needs a short switch interval to see inside Python loops, which changes how the process's
threads share the GIL. So it runs only in a burst that the supervisor leaves out of the rate.
"""

import _thread
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from itertools import takewhile
from types import CodeType
from typing import Any

from dlprof.probes.collector import without_collecting
from dlprof.probes.guard import safely
from dlprof.probes.places import Place, Places, describe, stack_of
from dlprof.wire import events
from dlprof.wire.journal import Journal

PERIOD_S = 0.001
SWITCH_INTERVAL_S = 5e-5
ROUNDING_S = 5e-7  # Python cuts an interval down to whole microseconds
REPORT_EVERY_S = 0.1


class _SwitchInterval:
    """It is short only while a sampled batch is being made, so the training loop never meets it."""

    def __init__(self) -> None:
        self._usual: float | None = None
        self._short = 0.0  # as Python rounds it
        self._threads: set[int] = set()
        self._lock = threading.RLock()

    def shorten(self) -> None:
        with self._lock:
            self._threads.add(threading.get_ident())
            if self._usual is None:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(SWITCH_INTERVAL_S)
                self._short = sys.getswitchinterval()

    def restore(self) -> None:
        with self._lock:
            self._threads.discard(threading.get_ident())
            if self._usual is not None and not self._threads:
                usual, self._usual = self._usual, None
                if sys.getswitchinterval() == self._short:  # else the script has set its own
                    sys.setswitchinterval(usual + ROUNDING_S)

    def after_fork(self) -> None:
        self._threads, self._lock = set(), threading.RLock()
        self.restore()


switch_interval = _SwitchInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=switch_interval.after_fork)


class LineSampler:
    """Samples the thread that creates it, whenever `is_busy()`, for as long as `is_wanted()`."""

    def __init__(
        self,
        report: Callable[[Journal, list[events.SampledLine]], None],
        journal: Journal,
        boundary: CodeType,
        dataset: Any,
        is_wanted: Callable[[], bool],
        is_busy: Callable[[], bool],
    ) -> None:
        self.thread_id = threading.get_ident()
        self._report, self._journal, self._boundary = report, journal, boundary
        self._is_wanted, self._is_busy = is_wanted, is_busy
        self._places = Places(dataset)
        self._is_alive = False

    def start(self) -> None:
        """Not as a threading.Thread: a script may count those, or join them all."""
        self._is_alive = True
        _thread.start_new_thread(safely, (self._run,))

    def is_alive(self) -> bool:
        return self._is_alive

    def _run(self) -> None:
        try:
            while self._is_wanted():
                self._report(self._journal, describe(self._sample_for(REPORT_EVERY_S)))
        finally:
            self._is_alive = False

    def _sample_for(self, seconds: float) -> dict[Place, float]:
        jitter = random.Random()  # its own stream; the dataset's must not move
        places: dict[Place, float] = {}
        start = last = time.perf_counter()
        while last < start + seconds and self._is_wanted():
            time.sleep(PERIOD_S * jitter.uniform(0.5, 1.5))
            place = self._place() if self._is_busy() else None
            now = time.perf_counter()
            if place:  # weighted, since a call that holds the GIL delays the sample
                places[place] = places.get(place, 0.0) + now - last
            last = now
        return places

    def _place(self) -> Place | None:
        frames = stack_of(without_collecting(sys._current_frames).get(self.thread_id))
        inside = list(takewhile(lambda frame: frame.f_code is not self._boundary, frames))
        own = self._places.without_ours(inside) if len(inside) < len(frames) else []
        return self._places.place(own) if own else None
