"""Emulated compute."""

import time
from typing import Any

from dlprof.pacing import Pacer
from dlprof.trial.devices import Device, Step


def pause(device: Device, seconds: float) -> Step | None:
    """A step that leaves the cores free, as one on an accelerator does."""
    pacer = Pacer()

    def step(_batch: Any) -> None:
        device.synchronize()  # compute cannot start before its batch is there
        pacer.sleep_until(time.perf_counter() + seconds, seconds)

    return step if seconds else None
