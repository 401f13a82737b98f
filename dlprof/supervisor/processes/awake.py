"""The clock for time limits. It stands still while the job is suspended."""

from collections.abc import Iterator
from time import monotonic, process_time

from dlprof import units
from dlprof.records import Record

# Supervisors look many times a second, so idling for longer between two looks is a pause.
LONGEST_NAP_S = 1.0
# Shorter pauses are the noise of a shared machine, which the intervals show.
TOLD_PAUSE_S = 5.0


class AwakeClock:
    """Counts from when it is made, and must be read at every look."""

    def __init__(self) -> None:
        self._wall_s, self._cpu_s = monotonic(), process_time()
        self._awake_s = self._paused_s = 0.0

    def now_s(self) -> float:
        wall_s, cpu_s = monotonic(), process_time()
        gap_s = wall_s - self._wall_s
        idle_s = gap_s - (cpu_s - self._cpu_s)
        self._wall_s, self._cpu_s = wall_s, cpu_s
        self._awake_s += gap_s - max(0.0, idle_s - LONGEST_NAP_S)
        if idle_s >= TOLD_PAUSE_S:
            self._paused_s += idle_s
        return self._awake_s

    def notes(self) -> Iterator[Record]:
        if self._paused_s:
            message = (
                f"dlprof stood still for {units.seconds(self._paused_s)}, as when a job is "
                "suspended. The figures may include that pause, so measure again."
            )
            yield {"code": "suspended", "message": message}
