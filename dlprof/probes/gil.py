"""How soon threads must give up the GIL, and how much of the time it is taken."""

import os
import random
import sys
import threading
import time

from dlprof.system.procfs import ThreadCounter

SWITCH_INTERVAL_S = 5e-5
ROUNDING_S = 5e-7  # Python cuts an interval down to whole microseconds
# Threads that compete for the GIL would spend much of their time on switching as often as that.
CONTENDED, CONTENDED_INTERVAL_S = 0.5, 5e-4
NAP_S = 0.001
# A thread that finds the GIL and a core free wakes sooner than this after its time.
LATE_S = 0.0003


class _SwitchInterval:
    """It is short only while sampled batches are being made."""

    def __init__(self) -> None:
        self._usual: float | None = None
        self._short = 0.0  # as Python rounds it
        self._threads: set[int] = set()
        self._lock = threading.RLock()

    def shorten(self, seconds: float = SWITCH_INTERVAL_S) -> None:
        with self._lock:
            self._threads.add(threading.get_ident())
            if self._usual is None:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(seconds)
                self._short = sys.getswitchinterval()

    def restore(self) -> None:
        with self._lock:
            self._threads.discard(threading.get_ident())
            if self._usual is not None and not self._threads:
                usual, self._usual = self._usual, None
                if sys.getswitchinterval() == self._short:  # else it is the script's
                    sys.setswitchinterval(usual + ROUNDING_S)

    def after_fork(self) -> None:
        self._threads, self._lock = set(), threading.RLock()
        self.restore()


switch_interval = _SwitchInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=switch_interval.after_fork)


def interval_for(gil_share: float) -> float:
    return CONTENDED_INTERVAL_S if gil_share > CONTENDED else SWITCH_INTERVAL_S


def held_share(seconds: float) -> float:
    """A thread that wakes late, and did not wait for a core, has waited for the GIL."""
    jitter, schedule = random.Random(), ThreadCounter("schedstat")
    naps = held = 0
    deadline, queued_s = time.perf_counter() + seconds, _queued_s(schedule)
    while (began := time.perf_counter()) < deadline:
        time.sleep(nap := NAP_S * jitter.uniform(0.5, 1.5))
        late_s, before = time.perf_counter() - began - nap, queued_s
        queued_s = _queued_s(schedule)
        naps += 1
        held += late_s - (queued_s - before) > LATE_S
    return held / max(1, naps)


def _queued_s(schedule: ThreadCounter) -> float:
    counters = schedule.read()
    return int(counters[1]) / 1e9 if counters else 0.0
