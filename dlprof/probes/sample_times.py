"""Reports a maker's slowest samples, and enough other times to show how uneven they are."""

import heapq
from typing import Any

from dlprof.probes.stages import current
from dlprof.records import schema
from dlprof.wire.journal import Journal
from dlprof.wire.shared import Slot

SLOWEST_KEPT = 5
# The times of this many samples are told, in lots.
TIMES_TOLD, TIMES_A_LOT = 1024, 32


class SampleTimes:
    def __init__(self, journal: Journal, loader: int, worker: int, slot: Slot) -> None:
        self._journal, self._loader, self._worker, self._slot = journal, loader, worker, slot
        self.slowest = [0] * SLOWEST_KEPT  # a heap
        self.of_batch: list[int] = []
        self._lot: list[int] = []
        self._told = 0

    def report_slow(self, took: int, index: Any, is_first: bool) -> None:
        heapq.heappushpop(self.slowest, took)
        activity = self._slot.read()
        sample = schema.SampleTime(
            worker=self._worker,
            index=index if type(index) is int else activity.index,
            file=current.file or activity.file,
            duration_s=took / 1e9,
            first_in_worker=is_first,
        )
        self._journal.send({"event": "slow_sample", "loader": self._loader, "sample": sample})

    def end_batch(self, is_wanted: bool) -> None:
        times, self.of_batch = self.of_batch, []
        if not is_wanted or self._told >= TIMES_TOLD:
            return
        self._lot += times
        if len(self._lot) >= TIMES_A_LOT:
            lot, self._lot = self._lot, []
            self._told += len(lot)
            self._journal.send({"event": "sample_times", "loader": self._loader, "took": lot})
