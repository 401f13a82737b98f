"""Reads when a GPU reached given points of a script, without ever waiting for it.

A timing event is queued behind the script's work, and read once the device has passed it. Nothing
is queued between the two events around a fetch, so the time between them is time that it sat idle.
"""

import sys
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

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
class Mark:
    event: Any
    host: int  # the moment that it was queued
    ends_fetch: bool
    device: int | None = None  # on the device's own clock, once it has been passed
    lag: int = 0  # how far the device was behind the host


class DeviceClock:
    """For the main thread, since another's query could spoil a graph that this one captures."""

    def __init__(self) -> None:
        self.blind_spot: str | None = None  # why the latest mark could not be made
        self._pending: deque[Mark] = deque()
        self._passed: Mark | None = None  # the latest
        self._spare: list[Any] = []
        self._stream: Any = None  # the default one, of the device that is timed
        self._is_timing = self._has_failed = False
        self._next_look = 0

    def mark(self, now: int, ends_fetch: bool = False) -> Mark | None:
        """None if no GPU is in use, or if it cannot be timed at this point."""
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
        """Memory on a device shows that the script has a context there, so none is made."""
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

    def _queue(self, now: int, ends_fetch: bool) -> Mark | None:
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
        mark = Mark(self._spare.pop(), now, ends_fetch)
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
