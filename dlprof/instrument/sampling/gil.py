"""Shortens the GIL's switch interval for sampling, and measures how often the GIL is held."""

import os
import sys
import threading

from dlprof.system.procfs import ThreadCounter

SWITCH_INTERVAL_S = 5e-5
ROUNDING_S = 5e-7  # Python cuts an interval down to whole microseconds
# Threads that compete for the GIL would spend much of their time on switching as often as that.
CONTENDED, CONTENDED_INTERVAL_S = 0.5, 5e-4
# A thread that finds the GIL and a core free wakes sooner than this after its time.
LATE_S = 0.0003


class _SwitchInterval:
    """Keeps the GIL's switch interval short only while sampled batches are being made."""

    def __init__(self) -> None:
        self._usual: float | None = None
        self._short = 0.0  # as Python rounds it
        self._users: set[object] = set()
        self._lock = threading.RLock()

    def shorten(self, seconds: float = SWITCH_INTERVAL_S, user: object = None) -> None:
        """Shorten the interval until every `user` (by default the thread) has restored it."""
        with self._lock:
            self._users.add(user or threading.get_ident())
            if self._usual is None:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(seconds)
                self._short = sys.getswitchinterval()

    def restore(self, user: object = None) -> None:
        with self._lock:
            self._users.discard(user or threading.get_ident())
            if self._usual is not None and not self._users:
                usual, self._usual = self._usual, None
                if sys.getswitchinterval() == self._short:  # else the script has set its own
                    sys.setswitchinterval(usual + ROUNDING_S)

    def after_fork(self) -> None:
        self._users, self._lock = set(), threading.RLock()
        self.restore()


switch_interval = _SwitchInterval()
os.register_at_fork(after_in_child=switch_interval.after_fork)


def interval_for(gil_share: float) -> float:
    return CONTENDED_INTERVAL_S if gil_share > CONTENDED else SWITCH_INTERVAL_S


class GilMeter:
    """Estimates how much of the time the GIL is held, from how late the sampler wakes.

    A thread that wakes late, and did not wait for a core, has waited for the GIL.
    """

    def __init__(self) -> None:
        self._schedule = ThreadCounter("schedstat")
        self._queued_s, self._naps, self._held = self._read_queued_s(), 0, 0

    @property
    def share(self) -> float:
        return self._held / max(1, self._naps)

    def add_nap(self, late_s: float) -> None:
        before, self._queued_s = self._queued_s, self._read_queued_s()
        self._naps += 1
        self._held += late_s - (self._queued_s - before) > LATE_S

    def _read_queued_s(self) -> float:
        counters = self._schedule.read()
        return int(counters[1]) / 1e9 if counters else 0.0
