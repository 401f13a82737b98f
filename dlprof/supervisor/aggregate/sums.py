"""Adds up where one rank's time went, over all of a loader's batches."""

from dataclasses import dataclass

from dlprof.records import schema
from dlprof.supervisor.aggregate.windows import Rows, lost
from dlprof.wire import rows as column
from dlprof.wire.rows import NONE


@dataclass
class Sums:
    """Times are nanoseconds."""

    starting: int  # batches still to come that belong to start-up
    started: int = 0
    ended: int = 0
    epochs: int = 0
    batches: int = 0
    samples: int = 0
    steps: int = 0
    waiting: int = 0
    stepping: int = 0
    restarts: int = 0
    _backlog: int = 0  # that the device had when the latest step ended

    def add(self, rows: Rows, iter_s: float | None) -> None:
        """`iter_s` is given with the first rows of an epoch."""
        last, waits = rows[-1].tolist(), lost(rows)
        self.ended, self._backlog = last[column.DONE], 0
        if last[column.LAG] != NONE:
            gap = last[column.DONE] - last[column.ARRIVED]
            self._backlog = max(0, last[column.LAG] + last[column.STEP] - gap)
        if iter_s is not None:
            self.epochs += 1
            if not self.starting:  # the device's idle time has iter() in it already
                starting_workers = round(iter_s * 1e9) if rows[0, column.IDLE] == NONE else 0
                self.restarts += int(waits[0]) + starting_workers
                waits[0] = 0
        if skipped := min(self.starting, len(rows)):
            self.starting -= skipped
            self.started = int(rows[skipped - 1, column.DONE])
        rows, steps = rows[skipped:], rows[skipped:, column.STEP]
        transfers = rows[:, column.TRANSFER]
        self.batches += len(rows)
        self.samples += int(rows[:, column.SAMPLES].sum())
        self.waiting += int(waits[skipped:].sum())
        self.steps += int((steps != NONE).sum())
        self.stepping += int(steps[steps != NONE].sum() + transfers[transfers != NONE].sum())

    def end_epoch(self, ended_s: float) -> float:
        """Returns what it cost to stop the workers."""
        stopping = max(0, round(ended_s * 1e9) - self.ended - self._backlog)
        if not self.starting:
            self.restarts += stopping
        return stopping / 1e9

    def record(self) -> schema.Totals:
        return {
            "kind": "totals",
            "started_s": self.started / 1e9,
            "ended_s": self.ended / 1e9,
            "epochs": self.epochs,
            "batches": self.batches,
            "samples": self.samples,
            "steps": self.steps,
            "waiting_s": self.waiting / 1e9,
            "step_s": self.stepping / 1e9,
            "restarts_s": self.restarts / 1e9,
        }
