"""Stand-ins for either side of a training: an emulated step, and a loader that costs nothing."""

import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from dlprof.errors import ConfigError
from dlprof.instrument.core.session import Session
from dlprof.instrument.dataloader.hooks import incompatibility
from dlprof.instrument.loaders.devices import Device, Step
from dlprof.instrument.loaders.meter import Meter
from dlprof.instrument.objects.batches import weigh
from dlprof.instrument.worker.probe import BatchInfo
from dlprof.system.machine import Pacer
from dlprof.wire.journal import NONE


def emulated_step(device: Device, seconds: float | list[float]) -> Step | None:
    """Return a step that sleeps, leaving the cores free as one on an accelerator does. A list of
    durations is cycled through."""
    pacer, lengths = Pacer(), itertools.cycle(seconds if isinstance(seconds, list) else [seconds])

    def step(_batch: Any) -> None:
        device.synchronize()  # compute cannot start before its batch is there
        length = next(lengths)
        pacer.sleep_until(time.perf_counter() + length, length)

    return step if seconds else None


MAX_BATCHES = 8
MAX_BYTES = 1 << 30


class Replay:
    """A loader that costs nothing: it repeats the first few batches of another, without end."""

    dlprof_probe: Any = None  # set by the timing loop

    def __init__(self, session: Session, loader: Iterable[Any]) -> None:
        session.announce("caching batches")
        self._batches: list[tuple[Any, int]] = []
        meter, size = Meter(session), 0
        meter.follow(loader)
        with nullcontext() if incompatibility() else meter.loader_probe.attached():
            for batch in itertools.islice(loader, MAX_BATCHES):
                self._batches.append((batch, meter.batch_info(batch).samples))
                if (size := size + weigh(batch)[0]) > MAX_BYTES:
                    break
        if not self._batches:
            raise ConfigError("The loader gave no batches to replay.")

    def __iter__(self) -> Iterator[Any]:
        for batch, samples in itertools.cycle(self._batches):
            self.dlprof_probe.batch_infos.append(BatchInfo(samples, NONE, NONE, NONE))
            yield batch
