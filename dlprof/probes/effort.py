"""What a maker's time is made of, beyond its own CPU time: other threads, the run queue, reads,
requests and the garbage collector."""

from collections import deque
from contextvars import ContextVar
from time import process_time_ns
from typing import Final

from torch.utils.data import get_worker_info

from dlprof.probes.requests import Request, listeners
from dlprof.system.procfs import ThreadCounter
from dlprof.wire import events

FROM_THE_SYSTEM: Final = ("queued", "read", "storage")
MOST_REQUESTS = 10_000

# In the main process only a batch's own requests count, and not a logger's. In a worker all do.
_heard: ContextVar[deque[Request] | None] = ContextVar("requests", default=None)
_of_this_worker: deque[Request] = deque(maxlen=MOST_REQUESTS)


def _hear(request: Request) -> None:
    heard = _heard.get()
    (_of_this_worker if heard is None else heard).append(request)


listeners.append(_hear)


def _totals(heard: deque[Request]) -> events.Amounts:
    if not (requests := list(heard)):
        return {}
    timed = [each for each in requests if each.latency is not None]
    return {
        "requests": sum(each.made for each in requests),
        "fetched": sum(each.size for each in requests),
        "timed_requests": sum(each.made for each in timed),
        "latency": sum(each.latency or 0 for each in timed),
    }


class Effort:
    """Some counters are read around a timed batch. Those of a `cycle` cover every batch since the
    last timed one, since a collection is rare, and sending goes on between batches."""

    def __init__(self) -> None:
        self._schedule, self._io = ThreadCounter("schedstat"), ThreadCounter("io")
        self._before: events.Amounts = {}
        self._requests = _of_this_worker if get_worker_info() else deque(maxlen=MOST_REQUESTS)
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
        self._requests.clear()
        _heard.set(self._requests)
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
        _heard.set(None)
        amounts.update(_totals(self._requests))
        self.begin_cycle(cpu)
        return amounts

    def _read(self) -> events.Amounts:
        counters: events.Amounts = {}
        if schedule := self._schedule.read():
            counters["queued"] = int(schedule[1])
        if len(io := self._io.read()) > 9:
            counters["read"], counters["storage"] = int(io[1]), int(io[9])
        return counters
