"""Publishes a watched run's progress: `now.json` for `dlprof live`, and TensorBoard scalars."""

import json
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dlprof.records import Json, Record, labelled
from dlprof.records.parts import NOW_FILE, NOW_VERSION, LiveStatus
from dlprof.records.progress import Counts, Progress
from dlprof.records.writer import atomic_path
from dlprof.reports import tensorboard
from dlprof.reports.progress import MessageDisplay

TICK_S, TICKS_KEPT = 2.0, 150
# The gap between scalars starts at one tick, and grows as this share of the run, up to a minute.
WIDENING, WIDEST_S = 1 / 100, 60.0


class LiveWriter(MessageDisplay):
    """A display that writes progress to files in `folder`, and prints only messages."""

    def __init__(self, folder: Path, results: Path) -> None:
        super().__init__()
        self._folder, self._results = folder, results
        self.as_stored: Callable[[Record], Json] = dict
        self._rates: deque[float] = deque(maxlen=TICKS_KEPT)
        self._ticked_s, self._samples = -TICK_S, 0
        self._logged_s = 0.0
        self._logged: dict[str, Counts] = {}
        self._log = tensorboard.LiveLog(folder)

    def show(self, progress: Progress) -> None:
        now_s = progress.elapsed_s
        if now_s < self._ticked_s + TICK_S:
            return
        if samples := sum(each.samples for each in progress.loaders.values()):
            self._rates.append(round((samples - self._samples) / (now_s - self._ticked_s), 3))
        self._ticked_s, self._samples = now_s, samples
        with suppress(OSError):  # the script may have removed the folder, or filled the disk
            self._write_now(progress)
            if now_s >= self._logged_s + min(WIDEST_S, now_s * WIDENING):
                self._logged_s = now_s
                self._write_scalars(progress)

    def _write_now(self, progress: Progress) -> None:
        now: LiveStatus = {
            "version": NOW_VERSION,
            "written": time.time(),
            "results": str(self._results),
            "silence_s": progress.silence_s,
            "memory_bytes": progress.memory_bytes,
            "rates": list(self._rates),
            "tick_s": TICK_S,
            "records": [self.as_stored(labelled(each, trial=0)) for each in progress.interims()],
        }
        with atomic_path(self._folder / NOW_FILE) as draft:
            draft.write_text(json.dumps(now))

    def _write_scalars(self, progress: Progress) -> None:
        for name, counts in progress.loaders.items():
            before = self._logged.get(name, Counts(0, 0, 0.0, 0.0))
            if active_s := counts.active_s - before.active_s:
                self._logged[name] = counts
                scalars = {
                    "samples_per_s": (counts.samples - before.samples) / active_s,
                    "wait_share": (counts.waiting_s - before.waiting_s) / active_s,
                    "memory_bytes": progress.memory_bytes,
                }
                self._log.add({f"{name}/live/{k}": v for k, v in scalars.items()}, counts.batches)

    def copy_log_to(self, results: Path) -> None:
        with suppress(OSError):
            self._log.copy_to(results)

    def close(self) -> None:
        with suppress(OSError):
            (self._folder / NOW_FILE).unlink(missing_ok=True)
