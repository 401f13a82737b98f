"""Provides the supervisor's clocks. The one for time limits stops while the job is suspended."""

import time

from dlprof import units
from dlprof.records import schema

# Supervisors poll many times a second, so idling for longer between two polls is a pause.
LONGEST_IDLE_S = 1.0
# Shorter pauses are the noise of a shared machine, which the intervals show.
REPORTED_PAUSE_S = 5.0


class Clock:
    """The real clock, which tests replace. It counts from `origin`, a perf_counter_ns reading."""

    def __init__(self, origin: int | None = None) -> None:
        self.origin = origin or time.perf_counter_ns()

    def now_s(self) -> float:
        return (time.perf_counter_ns() - self.origin) / 1e9

    def cpu_s(self) -> float:
        return time.process_time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class AwakeClock:
    """Counts the time since its creation, without suspensions. It must be read at every poll."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._wall_s, self._cpu_s = clock.now_s(), clock.cpu_s()
        self._awake_s = self._paused_s = 0.0

    def now_s(self) -> float:
        wall_s, cpu_s = self._clock.now_s(), self._clock.cpu_s()
        gap_s = wall_s - self._wall_s
        idle_s = gap_s - (cpu_s - self._cpu_s)
        self._wall_s, self._cpu_s = wall_s, cpu_s
        self._awake_s += gap_s - max(0.0, idle_s - LONGEST_IDLE_S)
        if idle_s >= REPORTED_PAUSE_S:
            self._paused_s += idle_s
        return self._awake_s

    def notes(self) -> list[schema.Note]:
        message = (
            f"dlprof stood still for {units.seconds(self._paused_s)}, as when a job is "
            "suspended. The figures may include that pause, so measure again."
        )
        return [{"kind": "note", "code": "suspended", "message": message}] if self._paused_s else []
