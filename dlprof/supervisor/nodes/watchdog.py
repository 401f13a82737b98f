"""Distinguishes a hang from a slow start or a long set-up."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dlprof import units
from dlprof.config.sections import Measure
from dlprof.sandbox.overlay import COPIED, READ_BACK, Overlay
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.wire import events
from dlprof.wire.shared import Activity

# An epoch's first batches open files, fill caches and compile the model.
OPENING_BATCHES = 2
OPENING_ALLOWANCE = 4
# At an epoch's end, DataLoader waits up to this long for each worker in turn to exit.
WORKER_EXIT_S = 5.0


class Watchdog:
    """Detects a hang of one rank. Any event, batch or newly begun sample counts as progress."""

    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self.phase: str | None = "starting Python"  # None while batches should be flowing
        self._progress_s = 0.0
        self._workers_awaited = 0
        self._workers_leaving: set[int] = set()
        self._is_probed = False
        self._batches = 0
        self._activities: dict[str, tuple[Activity, float, bool]] = {}

    @property
    def is_starting_workers(self) -> bool:
        return self.phase == "starting the workers" or self._workers_awaited > 0

    def see_event(self, event: events.Event, now_s: float) -> None:
        match event["event"]:
            case "lines" | "sampled" | "late":  # the sampler reports on a stuck worker too
                return
            case "phase":
                self.phase = event["phase"]
            case "epoch":
                self.phase, self._batches = "starting the workers", 0
                self._workers_leaving.clear()
            case "iterating":
                self.phase = None
            case "pipeline":
                self._workers_awaited += event["workers"]
                self._is_probed = True
            case "ready":
                self._workers_awaited -= 1
            case "leaving":
                self._workers_leaving.add(event["worker"])
            case "rows":
                self._batches += len(event["rows"])
        self._progress_s = now_s

    def excuse(self, until_s: float) -> None:
        """Do not count the silence before `until_s`, when the rank was waiting or working."""
        self._progress_s = max(self._progress_s, until_s)

    def see_activities(self, activities: dict[str, Activity], now_s: float) -> None:
        earlier, self._activities = self._activities, {}
        for name, activity in activities.items():
            if name in earlier and earlier[name][0] == activity:
                self._activities[name] = earlier[name]
            else:
                self._activities[name] = activity, now_s, self._is_opening
                self._progress_s = now_s

    def silence(self, now_s: float) -> float:
        return now_s - self._progress_s

    def stuck(self, now_s: float) -> list[tuple[float, str, Activity]]:
        """Return how long each busy slot has shown the same work, the longest first."""
        busy = [(now_s - since, n, a) for n, (a, since, _) in self._activities.items() if a.doing]
        return sorted(busy, key=lambda each: -each[0])

    def verdict(self, now_s: float) -> str | None:
        """Return why the rank counts as hung, or None."""
        stall, silence = self._measure.stall_seconds, self.silence(now_s)
        # Where the workers cannot be seen, their start lasts until the first batch.
        if self.phase or self._workers_awaited > 0 or not (self._is_probed or self._batches):
            if silence <= self._measure.startup_limit:
                return None
            return (
                f"No progress for {units.seconds(silence)} while "
                f"{self.phase or 'starting the workers'}. If that is only slow, raise "
                "measure.startup_seconds."
            )
        # With in_order=false the other workers carry on past one that is stuck.
        activities = self._activities.values()
        stuck = [(now_s - since, opening, 0.0) for a, since, opening in activities if a.doing]
        exits_s = WORKER_EXIT_S * len(self._workers_leaving)
        for seconds, is_opening, excused_s in [(silence, self._is_opening, exits_s), *stuck]:
            if seconds > excused_s + stall * (OPENING_ALLOWANCE if is_opening else 1):
                return (
                    f"No progress for {units.seconds(seconds)}. If a sample or a step can take "
                    "that long, raise measure.stall_seconds."
                )
        return None

    @property
    def _is_opening(self) -> bool:
        return self._batches < OPENING_BATCHES or self._workers_awaited > 0


WORK_CHECK_S = 1.0
BUSY_CORES = 0.05  # dlprof's own threads in the script use less
FIRST_REMARK_S, REMARK_EVERY_S = 20.0, 60.0
LONG_S = 15.0
PREPARED_BYTES, LARGE_BYTES = 1 << 20, 100 << 20
LINES_SHOWN, BYTES_READ = 15, 8192
PREPARES_DATA_ADVICE = (
    "dlprof: the script's set-up writes {}. That is thrown away, so it is done again at every "
    "start. If it prepares data, run the script once for real first, or add --writable with a "
    "folder that holds only that data."
)
LARGE_COPY_ADVICE = (
    "dlprof: the script opens {} ({}) for writing, or moves it, so each start copies it to TMPDIR "
    "and reads it there. If it is data, open it for reading only, or add --writable."
)


class WorkTotals(NamedTuple):
    """Running totals of a command's processes."""

    printed_bytes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    cpu_s: float = 0.0


class SetUpWatchdog:
    """Checks whether a command that gives no batches is printing, reading, writing or computing."""

    def __init__(self, tree: ProcessTree, output: Path, overlay: Overlay | None) -> None:
        self._tree, self._output, self._overlay = tree, output, overlay
        self._work, self._looked_s, self._next_remark_s = WorkTotals(), 0.0, FIRST_REMARK_S
        self._doing: dict[str, None] = {}  # since the last remark
        self.worked_s = 0.0  # when it last printed, read, wrote or computed
        self.moved_data_s = 0.0  # the same without computing, since a GPU wait also uses the CPU

    def look(self, now_s: float) -> None:
        if now_s < self._looked_s + WORK_CHECK_S:
            return
        before, self._work = self._work, self._totals()
        printed, read, written, cpu_s = (a - b for a, b in zip(self._work, before, strict=True))
        signs = {"printing": printed, "reading": read > 0, "writing": written > max(printed, 0)}
        if any(signs.values()):
            self.moved_data_s = now_s
        signs["computing"] = cpu_s > BUSY_CORES * (now_s - self._looked_s)
        if any(signs.values()):
            self.worked_s = now_s
        self._doing |= dict.fromkeys(name for name, is_seen in signs.items() if is_seen)
        self._looked_s = now_s

    def progress(self, now_s: float) -> list[events.Remark]:
        """Return a remark on what the script is doing, if one is due."""
        if now_s < self._next_remark_s:
            return []
        doing = ", ".join(self._doing) or "idle"
        self._doing, self._next_remark_s = {}, now_s + REMARK_EVERY_S
        message = f"dlprof: no batch after {units.duration(now_s)}. The script is {doing}."
        if printed := last_lines(self._output):
            message += f" Its last line: {printed[-1][:100]}"
        return [{"event": "remark", "message": message}]

    def advice(self, now_s: float) -> list[events.Remark]:
        """Return remarks on what the private copy costs at every start. Call it after set-up."""
        messages = self._costs(self._overlay, now_s) if self._overlay else ()
        return [{"event": "remark", "message": message} for message in messages]

    def _costs(self, overlay: Overlay, took_s: float) -> Iterator[str]:
        sizes = {p: n for p, n in overlay.files().items() if "__pycache__" not in p.parts}
        copied, read_back = overlay.marked(COPIED), overlay.marked(READ_BACK)
        largest_first = sorted(sizes, key=lambda path: (-sizes[path], path))
        for path in largest_first[:1]:
            if path in copied and sizes[path] >= LARGE_BYTES:
                yield LARGE_COPY_ADVICE.format(units.relative(path), units.size(sizes[path]))
        made = [path for path in largest_first if path not in copied]
        prepared = [path for path in made if path in read_back or sizes[path] >= PREPARED_BYTES]
        if prepared and took_s >= LONG_S:
            more = f" and {units.count(len(prepared) - 1, 'other file')}" if prepared[1:] else ""
            yield PREPARES_DATA_ADVICE.format(units.relative(prepared[0]) + more)

    def _totals(self) -> WorkTotals:
        self._tree.refresh()
        read, written = _io_bytes(self._tree.processes.values())
        return WorkTotals(self._output.stat().st_size, read, written, self._tree.cpu_seconds())


def _io_bytes(processes: Iterable[psutil.Process]) -> tuple[int, int]:
    """Return the bytes read and written. A mapped file counts only when it is not in memory."""
    read = written = 0
    for process in processes:
        with suppress(psutil.Error, AttributeError):  # only Linux has these counters
            io = process.io_counters()
            read, written = read + io.read_chars + io.read_bytes, written + io.write_chars
    return read, written


def last_lines(output: Path) -> list[str]:
    with output.open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - BYTES_READ))
        return file.read().decode(errors="replace").splitlines()[-LINES_SHOWN:]
