"""What a maker's time is made of, beyond its own CPU time: other threads, the run queue, reads
and the garbage collector."""

from time import process_time_ns
from typing import Final

from dlprof.system.procfs import ThreadCounter
from dlprof.wire import events

FROM_THE_SYSTEM: Final = ("queued", "read", "storage")


class Effort:
    """Some counters are read around a timed batch. Those of a `cycle` cover every batch since the
    last timed one, since a collection is rare, and sending goes on between batches."""

    def __init__(self) -> None:
        self._schedule, self._io = ThreadCounter("schedstat"), ThreadCounter("io")
        self._before: events.Amounts = {}
        self.begin_cycle()

    def begin_cycle(self, cpu: int | None = None) -> None:
        self._batches = self._making = self._collecting = 0
        self._cycle_cpu = cpu or process_time_ns()

    def count(self, making: int, collecting: int) -> None:
        self._batches += 1
        self._making += making
        self._collecting += collecting

    def start(self) -> None:
        self._before = self._read()
        self._before["process"] = process_time_ns()  # last, to leave the reading itself out

    def stop(self) -> events.Amounts:
        cpu, before, now = process_time_ns(), self._before, self._read()
        amounts: events.Amounts = {
            "process": cpu - before["process"],
            "cycle_cpu": cpu - self._cycle_cpu,
            "cycle_batches": self._batches,
            "cycle_making": self._making,
            "cycle_gc": self._collecting,
        }
        for key in FROM_THE_SYSTEM:
            if key in now and key in before:
                amounts[key] = now[key] - before[key]
        self.begin_cycle(cpu)
        return amounts

    def _read(self) -> events.Amounts:
        counters: events.Amounts = {}
        if schedule := self._schedule.read():
            counters["queued"] = int(schedule[1])
        if len(io := self._io.read()) > 9:
            counters["read"], counters["storage"] = int(io[1]), int(io[9])
        return counters
