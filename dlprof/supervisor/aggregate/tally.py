"""Turns what one rank reports about one loader into records."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dlprof.analysis.steady import Estimate, estimate, is_whole
from dlprof.records import Record, ratio, schema
from dlprof.supervisor.aggregate.windows import Rows, TimeTotals, Windows
from dlprof.wire import events
from dlprof.wire import journal as column
from dlprof.wire.journal import NONE

MAX_SHAPES = 256


class ShapeTotals:
    """Sums the times of batches by their number of views and their shape."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, ...], Counter[str]] = {}

    def add(self, description: schema.Views, row: list[int]) -> None:
        key = (description["views"], *description["shape"])
        if key in self._sums or len(self._sums) < MAX_SHAPES:
            self._sums.setdefault(key, Counter()).update(
                batches=1,
                images=description["images"],
                wait=row[column.ARRIVED] - row[column.ASKED],
                transfer=max(0, row[column.TRANSFER]),
                make=row[column.MADE] - row[column.MAKING] if row[column.MAKING] != NONE else 0,
            )

    def records(self) -> Iterator[schema.Shape]:
        for (views, *shape), sums in sorted(self._sums.items()):
            batches = sums["batches"]
            yield {
                "kind": "shape",
                "views": views,
                "shape": shape,
                "batches": batches,
                "images": sums["images"],
                "make_s": ratio(sums["make"] / 1e9 or None, batches),
                "wait_s": ratio(sums["wait"] / 1e9 or None, batches),
                "transfer_s": ratio(sums["transfer"] / 1e9 or None, batches),
            }


# Batches that get records of their own, from the start of the run and of the next two epochs.
DETAILED_BATCHES = 1000
DETAILED_PER_RANK = 48  # at least, to see which rank each step waits for
DETAILED_PER_RESTART = 100
DETAILED_EPOCHS = 3
# Every epoch has a record up to here, and ever fewer after it.
RECORDED_EPOCHS = 1000
# The latest steps, which a rerun of a watched script replays.
STEPS_KEPT = 128
# A prefetching thread that spends this share of a batch's time handing it on has a full queue.
HELD_UP = 0.1


@dataclass
class _OpenEpoch:
    number: int
    began_s: float
    batches: int = 0
    samples: int = 0
    images: int | None = None
    iter_s: float | None = None
    first_batch_s: float = 0.0
    wait_s: float = 0.0
    idle_s: float | None = 0.0  # until a batch is not timed on a device
    paused_s: float = 0.0
    last_pause_s: float = 0.0  # after its latest batch
    is_restart: bool = False


class Tally:
    """Counts one rank's batches, epochs and pauses of one loader, and writes their records."""

    def __init__(
        self, write: Callable[[Record], None], announcement: events.Loader, detail: float
    ) -> None:
        """`detail` is this rank's share of the batches that get records of their own."""
        facts = announcement["facts"]
        self._write = write
        self._detail = detail
        self._loader_build_s = facts["loader_build_s"]
        self._window_records: list[schema.Window] = []
        self._epoch_records: list[schema.Epoch] = []
        self._epoch: _OpenEpoch | None = None
        self._description: schema.Views | None = None  # of the next batch
        self._shapes = ShapeTotals()
        self._pauses: dict[str | None, Counter[str]] = {}  # by the loader that ran meanwhile
        self._sums = TimeTotals(starting=max(1, facts["warmup"]))
        self._is_in_side_thread = False
        self._next_pause_s = 0.0  # the pause that follows the next row
        self.active_s = self.fetching_s = 0.0
        self.steps_s: deque[float] = deque(maxlen=STEPS_KEPT)
        self.windows = Windows(self._keep_window, facts["warmup"])
        self.cut: int | None = None
        self.length, self.has_workers = facts["length"], bool(announcement["workers"])
        self.is_training = facts["is_training"] and not facts.get("precedes_training")
        self.batches = self.samples = self.complete_epochs = 0
        self.first_batch_at: float | None = None
        self.last_batch_at = 0.0
        self.is_finished = False
        self.handle(announcement)
        write({"kind": "loader", "time_s": announcement["time_s"], **facts})

    def estimate(self) -> Estimate:
        return estimate(self._window_records, self._epoch_records)

    @property
    def ended_epochs(self) -> int:
        """The number of whole epochs, even if the loop counts batches and breaks at the last."""
        return sum(is_whole(epoch, self.length) for epoch in self._epoch_records)

    @property
    def epoch_s(self) -> float | None:
        """The estimated duration of a whole epoch, or None."""
        whole = (each["batches"] for each in self._epoch_records if is_whole(each, self.length))
        batches = self.length or next(whole, None)
        return batches * self.active_s / self.batches if batches and self.batches else None

    def handle(self, event: events.FromLoop) -> None:
        match event["event"]:
            case "loader" | "pipeline":
                self.windows.set_shape(event["workers"], event["depth"], event["in_order"])
            case "cache":
                self._write(event["record"])
            case "note":
                self._write({"kind": "note", "code": event["code"], "message": event["message"]})
            case "epoch":
                self.windows.begin_epoch(event["epoch"])
                self.cut, self._epoch = event["cut"], _OpenEpoch(event["epoch"], event["time_s"])
            case "iterating" if self._epoch:
                self._epoch.iter_s = event["time_s"] - self._epoch.began_s
            case "described":
                self._description = event["description"]
            case "rows" if self._epoch:  # else a probe failed as it began, and the report says so
                self._add_rows(event["rows"], self._epoch)
            case "pause":
                self._add_pause(event)
            case "period":
                self._begin_period(event)
            case "blind_spot":
                self._is_in_side_thread |= event["about"] == "thread"
                self._write(
                    {"kind": "blind_spot", "about": event["about"], "reason": event["reason"]}
                )
            case "epoch_end":
                self.windows.end_epoch(event["is_cut"])
                is_complete = not event["is_stopped"]
                self.complete_epochs += is_complete
                ended_s = event["time_s"] - event["paused"] / 1e9
                self._stop_workers(ended_s, event.get("is_restart", False))
                is_a_peek = not (is_complete or self._sums.batches or event.get("is_restart"))
                self._end_epoch(ended_s, is_complete, event["has_more"])
                if is_a_peek:  # such as next(iter(loader)) before training, which is still to start
                    self._sums = TimeTotals(starting=max(1, self._sums.starting))
            case "finished":
                self.is_finished = True

    def close(self) -> None:
        """Write the totals, and any window or epoch that is still open, as after a fault."""
        self.windows.end_epoch(is_cut=True)
        self.windows.flush()
        self._end_epoch(self.last_batch_at, is_complete=False, had_more=False)
        if self._sums.batches:
            self._write(self._sums.record())
        for name, sums in self._pauses.items():
            self._write(
                {
                    "kind": "pause",
                    "other_loader": name,
                    "count": sums["count"],
                    "duration_s": sums["nanoseconds"] / 1e9,
                }
            )
        for shape in self._shapes.records():
            self._write(shape)

    def _add_rows(self, rows: Rows, epoch: _OpenEpoch) -> None:
        if not epoch.batches:
            epoch.first_batch_s = int(rows[0, column.ARRIVED]) / 1e9 - epoch.began_s
        steps = rows[:, column.STEP]
        if not self.batches:
            self.first_batch_at = int(rows[0, column.ARRIVED]) / 1e9
            first_batch_s = (self._loader_build_s or 0.0) + epoch.first_batch_s
            self._write({"kind": "startup", "iter_s": epoch.iter_s, "first_batch_s": first_batch_s})
            steps = steps[1:]  # the very first step also compiles and allocates
        self._write_details(rows, epoch)
        self._sums.add(rows, None if epoch.batches else epoch.iter_s or 0.0)
        if epoch.idle_s is not None:
            idle = rows[:, column.IDLE]
            epoch.idle_s = None if (idle == NONE).any() else epoch.idle_s + int(idle.sum()) / 1e9
        if self._description:
            self._shapes.add(self._description, rows[0].tolist())
            epoch.images = (epoch.images or 0) + self._description["images"]
            self._description = None
        samples = int(rows[:, column.SAMPLES].sum())
        epoch.last_pause_s = self._next_pause_s if len(rows) == 1 else 0.0
        self._next_pause_s = 0.0
        epoch.batches += len(rows)
        epoch.samples += samples
        wait_s = int((rows[:, column.ARRIVED] - rows[:, column.ASKED]).sum()) / 1e9
        epoch.wait_s += wait_s
        self.fetching_s += wait_s
        self.batches += len(rows)
        self.samples += samples
        self.active_s += int((rows[:, column.DONE] - rows[:, column.ASKED]).sum()) / 1e9
        self.steps_s.extend((steps[steps != NONE][-STEPS_KEPT:] / 1e9).round(6).tolist())
        self.last_batch_at = int(rows[-1, column.DONE]) / 1e9
        self._add_to_windows(rows)

    def _add_to_windows(self, rows: Rows) -> None:
        """Add rows to the windows. A prefetching thread outruns the training until its queue is
        full, so its windows settle only then."""
        if self._is_in_side_thread and not self.windows.is_settled:
            cycles = rows[:, column.DONE] - rows[:, column.ASKED]
            held_up = (rows[:, column.STEP] > HELD_UP * cycles).nonzero()[0]
            if len(held_up):
                filling, rows = rows[: held_up[0] + 1], rows[held_up[0] + 1 :]
                self.windows.add(filling)
                self.windows.settle()
        if len(rows):
            self.windows.add(rows)

    def _begin_period(self, event: events.Period) -> None:
        self.windows.settle(event["batches"])
        self._sums.steps += 1
        self._sums.stepping += event["gap"]
        if sums := self._pauses.get(None):
            sums.subtract({"count": 1, "nanoseconds": event["gap"]})
            if not sums["count"]:
                del self._pauses[None]
        if self._epoch:
            self._epoch.paused_s = max(0.0, self._epoch.paused_s - event["gap"] / 1e9)

    def _stop_workers(self, ended_s: float, is_restart: bool) -> None:
        if (epoch := self._epoch) and epoch.batches:
            stopping_s = self._sums.end_epoch(ended_s - epoch.last_pause_s)
            epoch.is_restart = is_restart
            if is_restart:
                epoch.wait_s += stopping_s

    def _add_pause(self, event: events.Pause) -> None:
        self.windows.restart()
        self._next_pause_s = (event["duration"] or 0) / 1e9
        if event["duration"] is not None:
            sums = self._pauses.setdefault(event["loader_name"], Counter())
            sums.update(count=1, nanoseconds=event["duration"])
            if self._epoch:
                self._epoch.paused_s += event["duration"] / 1e9

    def _keep_window(self, window: schema.Window) -> None:
        self._window_records.append(window)
        self._write(window)

    def _end_epoch(self, ended_s: float, is_complete: bool, had_more: bool) -> None:
        epoch, self._epoch = self._epoch, None
        if epoch is None or not epoch.batches or not _is_recorded(epoch.number):
            return
        duration_s = ended_s - epoch.began_s - epoch.paused_s
        record: schema.Epoch = {
            "kind": "epoch",
            "epoch": epoch.number,
            "time_s": epoch.began_s,
            "duration_s": duration_s,
            "batches": epoch.batches,
            "samples": epoch.samples,
            "images": epoch.images,
            "iter_s": epoch.iter_s,
            "first_batch_s": epoch.first_batch_s,
            "wait_s": epoch.wait_s + (epoch.iter_s or 0.0),
            "idle_s": epoch.idle_s,
            "complete": is_complete,
            "had_more": had_more,
            "samples_per_s": epoch.samples / duration_s,
            "images_per_s": ratio(epoch.images, duration_s),
            "memory_bytes": None,
            "machine_used_bytes": None,
            "machine_total_bytes": None,
        }
        if epoch.is_restart:
            record["restarted"] = True
        self._epoch_records.append(record)
        self._write(record)

    def _write_details(self, rows: Rows, epoch: _OpenEpoch) -> None:
        room = max(DETAILED_PER_RANK, DETAILED_BATCHES * self._detail) - self.batches
        if epoch.number < DETAILED_EPOCHS:
            room = max(room, DETAILED_PER_RESTART * self._detail - epoch.batches)
        for index, row in enumerate(rows[: max(0, int(room))].tolist(), start=epoch.batches):
            batch: schema.Batch = {
                "kind": "batch",
                "epoch": epoch.number,
                "index": index,
                "time_s": row[column.ASKED] / 1e9,
                "samples": row[column.SAMPLES],
                "wait_s": (row[column.ARRIVED] - row[column.ASKED]) / 1e9,
                "transfer_s": _seconds(row[column.TRANSFER]),
                "step_s": _seconds(row[column.STEP]),
                "receive_s": _seconds(row[column.RECEIVE]),
                "pin_s": _seconds(row[column.PIN]),
                "idle_s": _seconds(row[column.IDLE]),
            }
            if row[column.IMAGES] and self._description:
                batch = {**batch, **self._description}
            self._write(batch)
            if row[column.WORKER] != NONE:
                self._write(
                    {
                        "kind": "span",
                        "epoch": epoch.number,
                        "index": index,
                        "worker": row[column.WORKER],
                        "time_s": row[column.MAKING] / 1e9,
                        "duration_s": (row[column.MADE] - row[column.MAKING]) / 1e9,
                    }
                )


def _is_recorded(epoch: int) -> bool:
    """Return whether an epoch gets a record: all of the first do, then 16 in each doubling."""
    return epoch < RECORDED_EPOCHS or epoch % (1 << (epoch.bit_length() - 5)) == 0


def _seconds(nanoseconds: int) -> float | None:
    return None if nanoseconds == NONE else nanoseconds / 1e9
