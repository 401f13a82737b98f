"""Turns what one rank reports about one loader into records."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from dlprof.analysis.steady import Estimate, estimate
from dlprof.records import Record, ratio
from dlprof.supervisor.aggregate.shapes import Shapes
from dlprof.supervisor.aggregate.windows import Rows, Windows
from dlprof.wire import rows as column
from dlprof.wire.journal import Event
from dlprof.wire.rows import NONE

# Batches that get records of their own, from the start of the run and of the next two epochs.
DETAILED_BATCHES = 1000
DETAILED_PER_RESTART = 100
DETAILED_EPOCHS = 3
# Every epoch has a record up to here, and ever fewer after it.
RECORDED_EPOCHS = 1000
# The latest steps, which a rerun of a watched script replays.
STEPS_KEPT = 128


class Tally:
    def __init__(self, write: Callable[..., None], announcement: Event, detail: float) -> None:
        """`detail` is this rank's share of the batches that get records of their own."""
        self._write = write
        self._detail = detail
        self._loader_build_s = announcement["facts"]["loader_build_s"]
        self._window_records: list[Record] = []
        self._epoch_records: list[Record] = []
        self._epoch: Record | None = None
        self._description: Record = {}
        self._shapes = Shapes()
        self._pauses: dict[str | None, Counter[str]] = {}  # by the loader that ran meanwhile
        self._paused_s = 0.0  # in this epoch
        self.active_s = 0.0
        self.steps_s: deque[float] = deque(maxlen=STEPS_KEPT)
        self.windows = Windows(self._keep_window, announcement["facts"]["warmup"])
        self.cut: int | None = None
        self.length: int | None = announcement["facts"]["length"]
        self.batches = self.samples = self.complete_epochs = 0
        self.first_batch_at: float | None = None
        self.last_batch_at = 0.0
        self.is_finished = False
        self.on_pipeline(announcement)
        write("loader", time_s=announcement["time_s"], **announcement["facts"])

    def estimate(self) -> Estimate:
        return estimate(self._window_records, self._epoch_records)

    def on_pipeline(self, event: Event) -> None:
        self.windows.set_shape(event["workers"], event["depth"], event["in_order"])

    def on_cache(self, event: Event) -> None:
        self._write("cache", **{key: event[key] for key in ("wanted", "files", "cached_share")})

    def on_epoch(self, event: Event) -> None:
        self.windows.begin_epoch(event["epoch"])
        self.cut, self._paused_s = event["cut"], 0.0
        self._epoch = {
            "epoch": event["epoch"],
            "time_s": event["time_s"],
            "batches": 0,
            "samples": 0,
        }
        self._epoch |= {"iter_s": None, "first_batch_s": None, "wait_s": 0.0, "images": None}

    def on_iterating(self, event: Event) -> None:
        if self._epoch is not None:
            self._epoch["iter_s"] = event["time_s"] - self._epoch["time_s"]

    def on_described(self, event: Event) -> None:
        """The next row is that of the batch described."""
        self._description = event["description"]

    def on_rows(self, event: Event) -> None:
        rows, epoch = event["rows"], self._epoch
        if epoch is None:  # a probe failed as it began, and the report says so
            return
        if not epoch["batches"]:
            epoch["first_batch_s"] = int(rows[0, column.ARRIVED]) / 1e9 - epoch["time_s"]
        if not self.batches:
            self.first_batch_at = int(rows[0, column.ARRIVED]) / 1e9
            first_batch_s = (self._loader_build_s or 0.0) + epoch["first_batch_s"]
            self._write("startup", iter_s=epoch["iter_s"], first_batch_s=first_batch_s)
        self._write_details(rows, epoch)
        if self._description:
            self._shapes.add(self._description, rows[0].tolist())
            epoch["images"] = (epoch["images"] or 0) + self._description["images"]
            self._description = {}
        samples = int(rows[:, column.SAMPLES].sum())
        epoch["batches"] += len(rows)
        epoch["samples"] += samples
        epoch["wait_s"] += int((rows[:, column.ARRIVED] - rows[:, column.ASKED]).sum()) / 1e9
        self.batches += len(rows)
        self.active_s += int((rows[:, column.DONE] - rows[:, column.ASKED]).sum()) / 1e9
        steps = rows[-STEPS_KEPT:, column.STEP][self.batches == len(rows) :]  # never the first
        self.steps_s.extend((steps[steps != NONE] / 1e9).round(6).tolist())
        self.samples += samples
        self.last_batch_at = int(rows[-1, column.DONE]) / 1e9
        self.windows.add(rows)

    def on_epoch_end(self, event: Event) -> None:
        self.windows.end_epoch(event["is_cut"])
        if self._epoch:
            self._epoch["had_more"] = event["has_more"]
        self.complete_epochs += not event["is_stopped"]
        self._end_epoch(event["time_s"] - event["paused"] / 1e9, not event["is_stopped"])

    def on_pause(self, event: Event) -> None:
        """The next row is that of a batch whose step is not known."""
        self.windows.restart()
        if event["duration"] is not None:
            self._paused_s += event["duration"] / 1e9
            sums = self._pauses.setdefault(event["loader_name"], Counter())
            sums.update(count=1, nanoseconds=event["duration"])

    def on_note(self, event: Event) -> None:
        self._write("note", code=event["code"], message=event["message"])

    def on_finished(self, _event: Event) -> None:
        self.is_finished = True

    def close(self) -> None:
        """Write what is still open, as after a fault."""
        self.windows.end_epoch(is_cut=True)
        self.windows.flush()
        self._end_epoch(self.last_batch_at, is_complete=False)
        for name, sums in self._pauses.items():
            self._write(
                "pause",
                other_loader=name,
                count=sums["count"],
                duration_s=sums["nanoseconds"] / 1e9,
            )
        for shape in self._shapes.records():
            self._write("shape", **shape)

    def _keep_window(self, window: Record) -> None:
        self._window_records.append(window)
        self._write("window", **window)

    def _end_epoch(self, at: float, is_complete: bool) -> None:
        epoch, self._epoch = self._epoch, None
        if epoch is None or not epoch["batches"]:
            return
        number = epoch["epoch"]
        if number < RECORDED_EPOCHS or number % (1 << (number.bit_length() - 5)) == 0:
            epoch |= {"duration_s": at - epoch["time_s"] - self._paused_s, "complete": is_complete}
            epoch["wait_s"] += epoch["iter_s"] or 0.0
            epoch["samples_per_s"] = epoch["samples"] / epoch["duration_s"]
            epoch["images_per_s"] = ratio(epoch["images"], epoch["duration_s"])
            self._epoch_records.append(epoch)
            self._write("epoch", **epoch)

    def _write_details(self, rows: Rows, epoch: Record) -> None:
        room = DETAILED_BATCHES * self._detail - self.batches
        if epoch["epoch"] < DETAILED_EPOCHS:
            room = max(room, DETAILED_PER_RESTART * self._detail - epoch["batches"])
        for index, row in enumerate(rows[: max(0, int(room))].tolist(), start=epoch["batches"]):
            place: dict[str, Any] = {"epoch": epoch["epoch"], "index": index}
            self._write(
                "batch",
                **place,
                time_s=row[column.ASKED] / 1e9,
                samples=row[column.SAMPLES],
                wait_s=(row[column.ARRIVED] - row[column.ASKED]) / 1e9,
                transfer_s=_seconds(row[column.TRANSFER]),
                step_s=_seconds(row[column.STEP]),
                receive_s=_seconds(row[column.RECEIVE]),
                pin_s=_seconds(row[column.PIN]),
                **(self._description if row[column.IMAGES] else {}),
            )
            if row[column.WORKER] != NONE:
                self._write(
                    "span",
                    **place,
                    worker=row[column.WORKER],
                    time_s=row[column.MAKING] / 1e9,
                    duration_s=(row[column.MADE] - row[column.MAKING]) / 1e9,
                )


def _seconds(nanoseconds: int) -> float | None:
    return None if nanoseconds == NONE else nanoseconds / 1e9
