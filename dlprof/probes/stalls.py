"""Looks at a maker's stack while a batch takes much longer than usual."""

import threading
import time
from collections.abc import Collection
from types import CodeType
from typing import Any

from dlprof.probes.places import describe_paths
from dlprof.probes.sampler import StackSample, Subscriber, stack_sampler
from dlprof.probes.settings import Settings
from dlprof.probes.threads import Lookout
from dlprof.wire.journal import Journal
from dlprof.wire.shared import Slot

NAP_S = 0.2
# A batch is late after this long, and after this many times the usual.
LATE_NS, TIMES_THE_USUAL = 300_000_000, 1.5
# The subscription ends after so many naps without a batch, and the next batch renews it.
IDLE_NAPS = 10
FIRST_LOOKS = 8  # after which a stall is looked at ever more seldom
MEMORY = 16  # batches that the usual time is a mean of


class StallWatch(Subscriber):
    def __init__(
        self,
        settings: Settings,
        worker: int,
        slot: Slot,
        boundaries: Collection[CodeType],
        dataset: Any,
    ) -> None:
        self._settings, self._worker, self._slot = settings, worker, slot
        self._lookout, self._journal = (
            Lookout(settings, boundaries, dataset),
            Journal(settings.scratch),
        )
        self._began = self._usual = self._maker = 0
        self._idle_naps = self._looks = self._seen = 0

    def begin(self, now: int) -> None:
        self._began, self._maker, self._idle_naps = now, threading.get_ident(), 0
        if not self.is_subscribed:
            stack_sampler.subscribe(self)

    def end(self, took: int) -> None:
        self._usual += (took - self._usual) // MEMORY if self._usual else took

    def interval_s(self) -> float | None:
        return NAP_S if self._idle_naps < IDLE_NAPS else None

    def on_sample(self, sample: StackSample) -> None:
        began, is_busy = self._began, self._slot.read().doing
        self._idle_naps = 0 if is_busy else self._idle_naps + 1
        self._looks, self._seen = self._looks if began == self._seen else 0, began
        if is_busy and time.perf_counter_ns() - began > max(LATE_NS, TIMES_THE_USUAL * self._usual):
            self._looks += 1
            if self._looks <= FIRST_LOOKS or self._looks.bit_count() == 1:
                self._report(sample, began)

    def _report(self, sample: StackSample, began: int) -> None:
        activity = self._slot.read()
        look = self._lookout.look(sample, self._maker, is_prefetched=False)
        seen = next(iter(look.helpers), look.fetcher)
        if seen and activity.doing and began == self._began:
            ((frames, inside, _),) = describe_paths({seen.path: 0.0})
            self._journal.send(
                {
                    "event": "late",
                    "loader": self._settings.loader,
                    "worker": self._worker,
                    "sample": activity.sample,
                    "file": activity.file,
                    "frames": frames,
                    "inside": inside,
                }
            )
