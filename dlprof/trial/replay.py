"""A perfect loader: a few real batches, kept in memory and handed out again and again."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from dlprof.capture.meter import Meter
from dlprof.capture.session import Session
from dlprof.errors import ConfigError
from dlprof.probes.maker import Receipt
from dlprof.probes.structure import weigh
from dlprof.probes.torch_internals.hooks import incompatibility
from dlprof.wire.rows import NONE

MAX_BATCHES = 8
MAX_BYTES = 1 << 30


class Replay:
    dlprof_tap: Any = None  # set by the timing loop

    def __init__(self, session: Session, loader: Iterable[Any]) -> None:
        session.announce("caching batches")
        self._batches: list[tuple[Any, int]] = []
        meter, size = Meter(session), 0
        meter.follow(loader)
        with nullcontext() if incompatibility() else meter.tap.attached():
            for batch in itertools.islice(loader, MAX_BATCHES):
                self._batches.append((batch, meter.receipt(batch).samples))
                if (size := size + weigh(batch)[0]) > MAX_BYTES:
                    break
        if not self._batches:
            raise ConfigError("The loader gave no batches to replay.")

    def __iter__(self) -> Iterator[Any]:
        for batch, samples in itertools.cycle(self._batches):
            self.dlprof_tap.receipts.append(Receipt(samples, NONE, NONE, NONE))
            yield batch
