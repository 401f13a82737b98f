"""Looks at a maker's stack while a batch takes much longer than usual."""

import _thread
import threading
import time
from collections.abc import Collection
from types import CodeType
from typing import Any

from dlprof.probes.guard import safely
from dlprof.probes.places import describe_paths
from dlprof.probes.settings import Settings
from dlprof.probes.threads import Lookout
from dlprof.wire.journal import Journal
from dlprof.wire.shared import Slot

NAP_S = 0.2
# A batch is late after this long, and after this many times the usual.
LATE_NS, TIMES_THE_USUAL = 300_000_000, 1.5
# The thread ends after so many naps without a batch, and the next batch starts another.
IDLE_NAPS = 10
FIRST_LOOKS = 8  # after which a stall is looked at ever more seldom
MEMORY = 16  # batches that the usual time is a mean of


class StallWatch:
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
        self._is_alive = False

    def begin(self, now: int) -> None:
        self._began, self._maker = now, threading.get_ident()
        if not self._is_alive:
            self._is_alive = True
            # Not as a threading.Thread: a script may count those, or join them all.
            _thread.start_new_thread(safely, (self._run,))

    def end(self, took: int) -> None:
        self._usual += (took - self._usual) // MEMORY if self._usual else took

    def _run(self) -> None:
        idle = looks = seen = 0
        try:
            while idle < IDLE_NAPS:
                time.sleep(NAP_S)
                began, is_busy = self._began, self._slot.read().doing
                idle = 0 if is_busy or began != seen else idle + 1
                looks, seen = looks if began == seen else 0, began
                late = max(LATE_NS, TIMES_THE_USUAL * self._usual)
                if is_busy and time.perf_counter_ns() - began > late:
                    looks += 1
                    if looks <= FIRST_LOOKS or looks.bit_count() == 1:
                        self._look(began)
        finally:
            self._is_alive = False

    def _look(self, began: int) -> None:
        activity, look = self._slot.read(), self._lookout.look(self._maker, is_prefetched=False)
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
