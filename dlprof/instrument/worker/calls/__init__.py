"""Times transforms through Python's call events, so that no object has to be replaced."""

import sys
from collections.abc import Callable
from typing import Protocol

from dlprof.instrument.core.stages import Stopwatch
from dlprof.instrument.objects.transforms import TransformIndex

Switch = Callable[[], object]


class CallTimer(Protocol):
    """Times transform calls as stages of a stopwatch, for one thread at a time."""

    slows_code: bool  # whether Python runs more slowly between the transforms meanwhile
    events: int  # call events since `start`, each of which costs time
    # Used around the probes' code between samples. Being native, they cannot fail or cause events.
    switch_on: Switch
    switch_off: Switch

    def start(self, stopwatch: Stopwatch, steps: TransformIndex) -> bool:
        """Switch the timer on. Return False if a debugger or another profiler is in the way."""

    def settle(self) -> None:
        """Close any transform that still seems open. Call this between samples, while off."""

    def stop(self) -> None:
        """Finish timing the batch. Call this while the timer is switched off."""


def call_timer() -> CallTimer:
    if sys.version_info >= (3, 12):
        from dlprof.instrument.worker.calls.monitoring import MonitoringTimer as Timer
    else:
        from dlprof.instrument.worker.calls.profiling import ProfilingTimer as Timer
    return Timer()
