"""Times transforms by having Python tell of their calls, so that no object has to be replaced."""

import sys
from typing import Protocol

from dlprof.probes.stages import Stopwatch
from dlprof.probes.transforms import Steps


class CallTimer(Protocol):
    """For one thread at a time."""

    slows_code: bool  # whether Python runs more slowly between the transforms meanwhile
    events: int  # that Python has told of since `start`, each at a cost

    def start(self, stopwatch: Stopwatch, steps: Steps) -> bool:
        """False if a debugger or another profiler is in the way."""

    def pause(self) -> None:
        """A sample is done, and the probes' own code comes next."""

    def resume(self) -> None: ...

    def stop(self) -> None: ...


def call_timer() -> CallTimer:
    if sys.version_info >= (3, 12):
        from dlprof.probes.calls.monitoring import MonitoringTimer as Timer
    else:
        from dlprof.probes.calls.profiling import ProfilingTimer as Timer
    return Timer()
