"""Sleeping for a known time."""

import threading
import time


class _Overshoot(threading.local):
    seconds = 0.0


class Pacer:
    """Sleeps so that the average is exact: each sleep is cut by how late the last one woke."""

    def __init__(self) -> None:
        self._late = _Overshoot()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Pacer, ()

    def sleep_until(self, deadline: float, nominal: float) -> None:
        deadline -= self._late.seconds
        time.sleep(max(0.0, deadline - time.perf_counter()))
        # A long delay is a real stall, not the timer's slack, and is not made up for.
        self._late.seconds = min(time.perf_counter() - deadline, nominal / 2)
