"""Aggregates one rank's journal rows into `window` records, and adds up where its time went."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dlprof.analysis.times import TIMES
from dlprof.records import schema
from dlprof.records.histogram import Histogram
from dlprof.wire import journal as column
from dlprof.wire.journal import NONE

Rows = NDArray[np.int64]

# A window lasts at least this long, and at least this share of the run so far. A week's run
# then has about 900 of them.
MIN_WIDTH_NS = 25_000_000
WIDENING = 1 / 64
# Until this epoch, no window reaches into the next.
SEPARATE_EPOCHS = 100


def lost_times(rows: Rows) -> Rows:
    """Return what each fetch cost the training: the device's idle time if known, else the wait."""
    idle = rows[:, column.IDLE]
    return np.where(idle == NONE, rows[:, column.ARRIVED] - rows[:, column.ASKED], idle)


def _durations(rows: Rows) -> Rows:
    """Return each batch's duration, on the device's clock if known: the host may run ahead."""
    idle = rows[:, column.IDLE]
    on_device = np.maximum(1, idle + np.maximum(0, rows[:, column.STEP]))
    return np.where(idle == NONE, rows[:, column.DONE] - rows[:, column.ASKED], on_device)


class _Window:
    def __init__(
        self, phase: schema.Phase, epoch: int, index: int, start: int, lead: float | None
    ) -> None:
        self.is_settled, self._is_on_device = False, True
        self._phase, self._epoch, self._index, self._start = phase, epoch, index, start
        self._lead_start_s = self._lead_end_s = lead
        self.duration = self._batches = self._samples = self._images = 0
        self._sums_s: dict[str, float] = {}
        self._histograms: dict[schema.TimeName, Histogram] = {}
        self._busy = np.zeros(0)

    def add(self, rows: Rows, lead: float | None) -> None:
        self.duration += int(_durations(rows).sum())
        self._batches += len(rows)
        self._samples += int(rows[:, column.SAMPLES].sum())
        self._images += int(rows[:, column.IMAGES].sum())
        self._lead_end_s = lead
        self._is_on_device &= bool((rows[:, column.IDLE] != NONE).all())
        made = rows[rows[:, column.WORKER] != NONE]
        times = {
            "wait": rows[:, column.ARRIVED] - rows[:, column.ASKED],
            "transfer": rows[:, column.TRANSFER],
            "step": rows[:, column.STEP],
            "make": made[:, column.MADE] - made[:, column.MAKING],
            "receive": rows[:, column.RECEIVE],
            "pin": rows[:, column.PIN],
            "ready": _leads(rows),
            "lag": rows[:, column.LAG],
            "lost": lost_times(rows),
        }
        for name, values in times.items():
            if len(values := values[values != NONE]):
                self._sums_s[name] = self._sums_s.get(name, 0.0) + int(values.sum()) / 1e9
        for time in TIMES:
            if len(values := times[time][times[time] != NONE]):
                self._histograms.setdefault(time, Histogram()).add(values)
        spent = times["make"] / 1e9
        busy = np.bincount(made[:, column.WORKER], spent, minlength=len(self._busy)).astype(float)
        busy[: len(self._busy)] += self._busy
        self._busy = busy

    def record(self) -> schema.Window:
        record: schema.Window = {
            "kind": "window",
            "phase": self._phase,
            "epoch": self._epoch,
            "index": self._index,
            "time_s": self._start / 1e9,
            "duration_s": self.duration / 1e9,
            "batches": self._batches,
            "samples": self._samples,
            "images": self._images or None,
            "wait_s": self._sums_s["wait"],
            "transfer_s": self._sums_s.get("transfer"),
            "step_s": self._sums_s.get("step"),
            "make_s": self._sums_s.get("make"),
            "receive_s": self._sums_s.get("receive"),
            "pin_s": self._sums_s.get("pin"),
            "ready_s": self._sums_s.get("ready"),
            "idle_s": self._sums_s["lost"] if self._is_on_device else None,
            "lag_s": self._sums_s.get("lag"),
            "lead_start_s": self._lead_start_s,
            "lead_end_s": self._lead_end_s,
            "worker_busy_s": self._busy.round(6).tolist(),
            "histograms": {name: each.stored() for name, each in self._histograms.items()},
        }
        return record | {"settled": True} if self.is_settled else record


def _leads(rows: Rows) -> Rows:
    """Return how long each batch had been ready when it was asked for."""
    made = rows[:, column.MADE]
    return np.where(made == NONE, NONE, np.maximum(0, rows[:, column.ASKED] - made))


def _least_lead(rows: Rows) -> float | None:
    """Return the shortest lead in seconds, since the worker furthest behind limits the backlog."""
    lead = int(_leads(rows).min()) if len(rows) else NONE
    return None if lead == NONE else lead / 1e9


class Windows:
    """Splits each epoch into windows of a `ramp`, a `body` of whole worker rounds, and a `tail`.

    The ramp ends once every worker has delivered and what was prefetched meanwhile is used up. The
    tail is the last batches, made when there was no more work to hand out. Since a stream's end
    comes unannounced, that many rows are always held back.
    """

    def __init__(self, write: Callable[[schema.Window], None], warmup: int = 0) -> None:
        """Count the first `warmup` batches of the run as ramp, whatever the loader does."""
        self._write, self._warmup = write, warmup
        self._open: dict[schema.Phase, _Window] = {}
        self._pending: Rows = np.empty((0, len(column.COLUMNS)), np.int64)
        self._first_moment: int | None = None
        self._last_round = self._pending
        self._aside: schema.Phase | None = None
        self._epoch = self._index = 0
        self._period: int | None = None
        self.set_shape(workers=0, depth=0, in_order=True)
        self.begin_epoch(0)

    def set_shape(self, workers: int, depth: int, in_order: bool) -> None:
        self.round, self._depth, self._in_order = max(1, workers), depth, in_order

    @property
    def _stride(self) -> int:
        return self._period or self.round

    @property
    def is_warming_up(self) -> bool:
        return self._warmup > 0

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self._index = epoch, 0
        self._delivered: set[int] = set()
        self._ramp_end: int | None = None
        self.is_settled = self._period is not None

    def add(self, rows: Rows) -> None:
        if self._first_moment is None:
            self._first_moment = int(rows[0, column.ARRIVED])
        if self._ramp_end is None:
            self._find_ramp_end(rows)
        self._pending = np.concatenate([self._pending, rows])
        self._sort(held_back=self._depth)

    def end_epoch(self, is_cut: bool) -> None:
        """Close the epoch. If it was cut short, the workers were still busy: its end is body."""
        if is_cut:
            self._sort(held_back=0)
        self._fold("tail", len(self._pending))
        if self._epoch < SEPARATE_EPOCHS:
            self.flush()

    def set_aside(self, phase: schema.Phase | None) -> None:
        """File the coming rows under `phase`, not the body. None resumes after a new ramp."""
        self._fold("tail", len(self._pending))
        self._aside = phase
        if self._ramp_end is not None:
            self._ramp_end = self._index + self.round + self._depth

    def restart(self) -> None:
        """Begin a new ramp after a pause, in which the workers have run ahead."""
        self.set_aside(self._aside)

    def settle(self, period: int | None = None) -> None:
        """Mark later windows as settled, since the batches so far came too fast to be typical. With
        a `period`, in batches, the body takes only whole periods."""
        self._fold("ramp", len(self._pending))
        self.flush()
        self.is_settled, self._period = True, period or self._period

    def flush(self) -> None:
        for phase in list(self._open):
            self._close(phase)

    def _find_ramp_end(self, rows: Rows) -> None:
        if self._in_order or rows[0, column.WORKER] == NONE:
            self._ramp_end = self.round + self._depth
            return
        for nth, worker in enumerate(rows[:, column.WORKER].tolist(), start=1):
            self._delivered.add(worker)
            if len(self._delivered) >= self.round:
                self._ramp_end = self._index + len(self._pending) + nth + self._depth
                return

    def _sort(self, held_back: int) -> None:
        waiting = len(self._pending)
        if self._aside:
            self._fold(self._aside, waiting)
        elif self._ramp_end is None:
            self._fold("ramp", waiting)
        else:
            ramp = max(0, self._ramp_end - self._index, self._warmup)
            self._fold("ramp", min(waiting, ramp))
            self._fold(
                "body", max(0, len(self._pending) - held_back) // self._stride * self._stride
            )

    def _fold(self, phase: schema.Phase, count: int) -> None:
        """Move `count` pending rows into windows, closing those that are wide enough."""
        self._warmup -= count
        step = self._stride if phase == "body" else 1
        if count and self._epoch < SEPARATE_EPOCHS:
            for other in [name for name in self._open if name != phase]:
                self._close(other)
        while count:
            rows = self._pending[:count]
            start = int(rows[0, column.ASKED])
            if phase not in self._open:
                # A slow step just before the window shows only in its own first round.
                leads = map(_least_lead, (self._last_round, rows[: self.round]))
                lead = max((each for each in leads if each is not None), default=None)
                self._open[phase] = _Window(phase, self._epoch, self._index, start, lead)
                self._open[phase].is_settled = self.is_settled
            window = self._open[phase]
            width = max(MIN_WIDTH_NS, (start - (self._first_moment or 0)) * WIDENING)
            reaching = int(np.searchsorted(_durations(rows).cumsum(), width - window.duration))
            taken = min(count, (reaching // step + 1) * step)
            self._last_round = np.concatenate([self._last_round, rows[:taken]])[-self.round :]
            window.add(rows[:taken], _least_lead(self._last_round))
            self._pending = self._pending[taken:]
            self._index, count = self._index + taken, count - taken
            if window.duration >= width:
                self._close(phase)

    def _close(self, phase: schema.Phase) -> None:
        self._write(self._open.pop(phase).record())


@dataclass
class TimeTotals:
    """Running totals for one rank's `totals` record. Times are nanoseconds."""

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
    _backlog: int = 0  # the work still queued on the device when the latest step ended

    def add(self, rows: Rows, iter_s: float | None) -> None:
        """Add a run of rows. Pass `iter_s` only with the first rows of an epoch."""
        last, waits = rows[-1].tolist(), lost_times(rows)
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
        """Count the time that it took to stop the workers, and return it in seconds."""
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
