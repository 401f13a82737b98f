"""Writes a watched loader's batches and events in order, once the GPU has reached them."""

import sys
from collections import deque
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import torch

from dlprof.instrument.loaders.meter import BatchSummary, Meter
from dlprof.instrument.script.loop_sampler import PauseDetector
from dlprof.wire import events
from dlprof.wire.journal import NONE

# Asking the allocator which devices are in use is slow, so it is done this seldom.
LOOK_EVERY_NS = 1_000_000_000
# CUDA's own queue holds about as many launches, so a real backlog stays below this.
MOST_PENDING = 1024
# Events that follow each other on a busy device are a few microseconds apart.
CAUGHT_UP_NS = 50_000

SIDE_STREAM = "batches are fetched under a side stream or a graph capture"
OTHER_GPU = "the current CUDA device is not the one that holds the model"
OTHER_THREAD = "the GPU is not timed from a side thread"
NO_EVENTS = "{} works asynchronously, and dlprof cannot time it"
FAILED = "timing the GPU failed"

# Never freed: a forked worker that collected one of these would call CUDA, and crash.
_every_event: list[Any] = []


@dataclass(slots=True)
class DeviceMark:
    """A CUDA event that was queued at one point of the script."""

    event: Any
    host: int  # the moment that it was queued
    ends_fetch: bool
    device: int | None = None  # on the device's own clock, once it has been passed
    lag: int = 0  # how far the device was behind the host


class DeviceClock:
    """Reads when a GPU reached given points of a script, without ever waiting for it.

    A timing event is queued behind the script's work, and read once the device has passed it.
    Nothing is queued between the two events around a fetch, so the time between them is idle time.
    Only the main thread may use this: another's query could spoil a graph that it is capturing.
    """

    def __init__(self) -> None:
        self.blind_spot: str | None = None  # why the latest mark could not be made
        self._pending: deque[DeviceMark] = deque()
        self._passed: DeviceMark | None = None  # the latest
        self._spare: list[Any] = []
        self._stream: Any = None  # the default one, of the device that is timed
        self._is_timing = self._has_failed = False
        self._next_look = 0

    def mark(self, now: int, ends_fetch: bool = False) -> DeviceMark | None:
        """Queue a mark. Return None if no GPU is in use, or if it cannot be timed at this point."""
        try:
            if now >= self._next_look:
                self._look(now)
            return self._queue(now, ends_fetch) if self._is_timing else None
        except RuntimeError:
            self._is_timing, self._has_failed, self.blind_spot = False, True, FAILED
            self._pending.clear()
            raise

    @property
    def is_following(self) -> bool:
        """Whether the marks that are still pending will be read."""
        return self._is_timing and not self.blind_spot

    def read(self) -> None:
        """Fill in the marks that the device has passed."""
        while self.is_following and self._pending and self._pending[0].event.query():
            mark, before = self._pending.popleft(), self._passed
            mark.device, self._passed = 0, mark
            if before and before.device is not None:
                elapsed = round(before.event.elapsed_time(mark.event) * 1e6)
                mark.device = before.device + elapsed
                if not (mark.ends_fetch and elapsed > CAUGHT_UP_NS):
                    mark.lag = max(0, before.lag + elapsed - (mark.host - before.host))
                self._spare.append(before.event)

    def _look(self, now: int) -> None:
        """Find the GPU in use by its reserved memory, which avoids creating a CUDA context."""
        self._next_look = now + LOOK_EVERY_NS
        if self._has_failed:
            return
        self._is_timing, self.blind_spot = False, _other_accelerator()
        held = _reserved_bytes()
        if not any(held):
            return
        index = torch.cuda.current_device()
        is_the_same = self._stream is None or self._stream.device_index == index
        if is_the_same and held[index] >= max(held) / 2:
            self._stream, self._is_timing = torch.cuda.default_stream(index), True
        else:
            self.blind_spot = OTHER_GPU

    def _queue(self, now: int, ends_fetch: bool) -> DeviceMark | None:
        if torch.cuda.current_device() != self._stream.device_index:
            self.blind_spot = OTHER_GPU
            return None
        if torch.cuda.current_stream() != self._stream:  # a graph is never captured on that one
            self.blind_spot = SIDE_STREAM
            return None
        self.blind_spot = None
        if not ends_fetch:  # reading would delay a device that may be waiting for the batch
            self.read()
        if len(self._pending) >= MOST_PENDING:
            return None
        if not self._spare:
            _every_event.append(event := torch.cuda.Event(enable_timing=True))
            self._spare.append(event)
        mark = DeviceMark(self._spare.pop(), now, ends_fetch)
        mark.event.record(self._stream)
        self._pending.append(mark)
        return mark


def blind_spot_of_a_thread() -> str | None:
    return OTHER_THREAD if any(_reserved_bytes()) else _other_accelerator()


def _reserved_bytes() -> list[int]:
    devices = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [torch.cuda.memory_reserved(index) for index in range(devices)]


def _other_accelerator() -> str | None:
    if torch.backends.mps.is_available():  # whether it is in use cannot be asked without using it
        return NO_EVENTS.format("this Mac's GPU, if it is used,")
    if torch.xpu.is_initialized():
        return NO_EVENTS.format("the XPU")
    return NO_EVENTS.format("XLA") if "torch_xla" in sys.modules else None


NOT_REACHED = "the GPU was still at work on some batches when its timing ended"


@dataclass(slots=True)
class FetchedBatch:
    """A fetched batch's moments on the host, each with its mark on the device if there is one."""

    identity: BatchSummary
    asked: int
    arrived: int
    asked_mark: DeviceMark | None
    arrived_mark: DeviceMark | None
    done: int = NONE  # it stays so if the script left the loop
    done_mark: DeviceMark | None = None
    other_loader: str | None = None  # that ran before the next batch was asked for
    is_interlude: bool = False

    @property
    def is_pending(self) -> bool:
        last = self.done_mark or self.arrived_mark
        return last is not None and last.device is None


class Outbox:
    """Holds one loader's batches and events until the GPU has passed their marks."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._waiting: deque[FetchedBatch | events.FromLoop] = deque()
        self._has_given_up = False
        self.pauses = PauseDetector()

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def post(self, entry: FetchedBatch | events.FromLoop) -> bool:
        """Write or queue `entry`. Return whether anything still waits for the device."""
        if not isinstance(entry, FetchedBatch):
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
            if isinstance(entry, FetchedBatch) and entry.is_pending and not is_giving_up:
                return
            self._waiting.popleft()
            if isinstance(entry, FetchedBatch) and entry.is_pending and not self._has_given_up:
                self._has_given_up = True
                self._meter.send({"event": "blind_spot", "about": "device", "reason": NOT_REACHED})
            if isinstance(entry, FetchedBatch):
                self._write(entry)
            else:
                self._meter.send(entry)

    def _write(self, batch: FetchedBatch) -> None:
        idle = _between(batch.asked_mark, batch.arrived_mark)
        lag = batch.arrived_mark.lag if batch.arrived_mark and idle != NONE else NONE
        gap = _between(batch.arrived_mark, batch.done_mark) if idle != NONE else NONE
        if batch.done == NONE or batch.is_pending:
            self._write_without_step(batch, None, idle, lag)
        elif gap == NONE:
            self._write_with_gap(batch, batch.done - batch.arrived, NONE, NONE)
        else:
            self._write_with_gap(batch, gap, idle, lag)

    def _write_with_gap(self, batch: FetchedBatch, gap: int, idle: int, lag: int) -> None:
        pauses, period = self.pauses, self.pauses.period
        if pauses.is_pause(gap, batch.is_interlude):
            self._write_without_step(batch, gap, idle, lag)
            return
        if pauses.period and not period:
            self._meter.send({"event": "period", "batches": pauses.period, "gap": pauses.long_gap})
        self._meter.write(
            batch.identity, batch.asked, batch.arrived, batch.done, NONE, gap, idle, lag
        )

    def _write_without_step(
        self, batch: FetchedBatch, pause: int | None, idle: int, lag: int
    ) -> None:
        other = batch.other_loader if pause else None
        self._meter.send({"event": "pause", "duration": pause, "loader_name": other})
        self._meter.write(
            batch.identity, batch.asked, batch.arrived, batch.arrived, NONE, NONE, idle, lag
        )


def _between(first: DeviceMark | None, second: DeviceMark | None) -> int:
    if first is None or second is None or first.device is None or second.device is None:
        return NONE
    return second.device - first.device
