"""Emulated compute."""

import itertools
import time
from typing import Any

from dlprof.capture.devices import Device, Step
from dlprof.system.pacing import Pacer


def pause(device: Device, seconds: float | list[float]) -> Step | None:
    """A step that leaves the cores free, as one on an accelerator does. A list is gone through
    again and again."""
    pacer, lengths = Pacer(), itertools.cycle(seconds if isinstance(seconds, list) else [seconds])

    def step(_batch: Any) -> None:
        device.synchronize()  # compute cannot start before its batch is there
        length = next(lengths)
        pacer.sleep_until(time.perf_counter() + length, length)

    return step if seconds else None
