"""Times transforms by having Python tell of their calls, so that no object has to be replaced."""

import sys
from collections.abc import Callable
from typing import Protocol

from dlprof.instrument.core.stages import Stopwatch
from dlprof.instrument.objects.transforms import TransformIndex

Switch = Callable[[], object]


class CallTimer(Protocol):
    """For one thread at a time."""

    slows_code: bool  # whether Python runs more slowly between the transforms meanwhile
    events: int  # that Python has told of since `start`, each at a cost
    # For the probes' own code between samples. They are native, so they cannot fail or be heard.
    switch_on: Switch
    switch_off: Switch

    def start(self, stopwatch: Stopwatch, steps: TransformIndex) -> bool:
        """Switches it on. False if a debugger or another profiler is in the way."""

    def settle(self) -> None:
        """Between samples, while it is off: no transform is running, whatever was heard."""

    def stop(self) -> None:
        """While it is off."""


def call_timer() -> CallTimer:
    if sys.version_info >= (3, 12):
        from dlprof.instrument.worker.calls.monitoring import MonitoringTimer as Timer
    else:
        from dlprof.instrument.worker.calls.profiling import ProfilingTimer as Timer
    return Timer()
