"""Writes a watched loader's batches and events in their order, once the device has got that far."""

from collections import deque
from dataclasses import dataclass
from time import perf_counter_ns

from dlprof.capture.meter import Identity, Meter
from dlprof.watching.device_clock import Mark
from dlprof.watching.pauses import Pauses
from dlprof.wire import events
from dlprof.wire.rows import NONE

NOT_REACHED = "the GPU was still at work on some batches when its timing ended"


@dataclass(slots=True)
class Fetched:
    """A batch. Each of its moments may have a mark, which is the same point for the device."""

    identity: Identity
    asked: int
    arrived: int
    asked_mark: Mark | None
    arrived_mark: Mark | None
    done: int = NONE  # it stays so if the script left the loop
    done_mark: Mark | None = None
    other_loader: str | None = None  # that ran before the next batch was asked for
    is_interlude: bool = False

    @property
    def is_pending(self) -> bool:
        last = self.done_mark or self.arrived_mark
        return last is not None and last.device is None


class Outbox:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._waiting: deque[Fetched | events.FromLoop] = deque()
        self._has_given_up = False
        self.pauses = Pauses()

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def post(self, entry: Fetched | events.FromLoop) -> bool:
        """Whether it has to wait."""
        if not isinstance(entry, Fetched):
            entry["at"] = perf_counter_ns()
        elif not (self._waiting or entry.arrived_mark or entry.done == NONE):
            self._write_with_gap(entry, entry.done - entry.arrived, NONE, NONE)  # no GPU is timed
            return False
        self._waiting.append(entry)
        self.deliver()
        return bool(self._waiting)

    def deliver(self, is_giving_up: bool = False) -> None:
        while self._waiting:
            entry = self._waiting[0]
            if isinstance(entry, Fetched) and entry.is_pending and not is_giving_up:
                return
            self._waiting.popleft()
            if isinstance(entry, Fetched) and entry.is_pending and not self._has_given_up:
                self._has_given_up = True
                self._meter.send({"event": "blind_spot", "about": "device", "reason": NOT_REACHED})
            if isinstance(entry, Fetched):
                self._write(entry)
            else:
                self._meter.send(entry)

    def _write(self, batch: Fetched) -> None:
        idle = _between(batch.asked_mark, batch.arrived_mark)
        lag = batch.arrived_mark.lag if batch.arrived_mark and idle != NONE else NONE
        gap = _between(batch.arrived_mark, batch.done_mark) if idle != NONE else NONE
        if batch.done == NONE or batch.is_pending:
            self._write_without_step(batch, None, idle, lag)
        elif gap == NONE:
            self._write_with_gap(batch, batch.done - batch.arrived, NONE, NONE)
        else:
            self._write_with_gap(batch, gap, idle, lag)

    def _write_with_gap(self, batch: Fetched, gap: int, idle: int, lag: int) -> None:
        pauses, period = self.pauses, self.pauses.period
        if pauses.is_pause(gap, batch.is_interlude):
            self._write_without_step(batch, gap, idle, lag)
            return
        if pauses.period and not period:
            self._meter.send({"event": "period", "batches": pauses.period, "gap": pauses.long_gap})
        self._meter.write(
            batch.identity, batch.asked, batch.arrived, batch.done, NONE, gap, idle, lag
        )

    def _write_without_step(self, batch: Fetched, pause: int | None, idle: int, lag: int) -> None:
        other = batch.other_loader if pause else None
        self._meter.send({"event": "pause", "duration": pause, "loader_name": other})
        self._meter.write(
            batch.identity, batch.asked, batch.arrived, batch.arrived, NONE, NONE, idle, lag
        )


def _between(first: Mark | None, second: Mark | None) -> int:
    if first is None or second is None or first.device is None or second.device is None:
        return NONE
    return second.device - first.device
