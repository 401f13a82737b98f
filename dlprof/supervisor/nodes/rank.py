"""Watches one rank from outside: its journals, its output, its workers and its end."""

import subprocess
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from dlprof.config.sections import Measure
from dlprof.records import schema
from dlprof.supervisor.nodes import faults
from dlprof.supervisor.nodes.watchdog import Watchdog
from dlprof.supervisor.processes import guardian
from dlprof.supervisor.resources.vitals import Role
from dlprof.wire import events, shared
from dlprof.wire import journal as column
from dlprof.wire.journal import JournalReader

MOMENTS = [column.ASKED, column.ARRIVED, column.DONE, column.MAKING, column.MADE]
# A finished trial gets this long to run its exit handlers.
EXIT_GRACE_S = 5.0
# DataLoader can take five seconds to notice that a worker has died, and that is no hang.
DEATH_NOTICED_S = 7.0
# Workers that have ended are remembered until there are this many.
DEAD_KEPT = 128
OUTPUT_BYTES = 1 << 22


class Rank:
    """Reads one rank's events, with times since `origin`, and detects how the rank ends."""

    def __init__(self, number: int, scratch: Path, measure: Measure, origin: int) -> None:
        self.number, self.scratch, self._origin = number, scratch, origin
        self.output = scratch / "output"
        self.process: subprocess.Popen[bytes] | None = None
        self.board = shared.open_board(scratch, create=not (scratch / "board").exists())
        self.watchdog = Watchdog(measure)
        self._reader = JournalReader(scratch)
        self._workers: dict[int, int | None] = {}  # by process id; the main process has None
        self._inherited: dict[int, int | None] = {}
        self._slots: dict[str, shared.Slot] = {}
        self._last_activities: dict[str, shared.Activity] = {}  # of processes that have ended
        self._faults: deque[events.Fault] = deque(maxlen=DEAD_KEPT)
        self._output_offset = 0
        self._last_output: deque[str] = deque(maxlen=20)
        self._done_s: float | None = None
        self._dead: set[int] = set()
        self._is_held = self._has_ended = False

    @property
    def is_waiting(self) -> bool:
        """Whether it is waiting for other ranks, whose own watchdogs will report a hang."""
        return bool(self.board[shared.WAITING])

    @property
    def has_lost_lines(self) -> bool:
        return self._reader.has_lost_lines

    def tell(self, orders: events.Orders) -> None:
        self.board[shared.STOPPED] = orders["stopped"]
        self.board[shared.SAMPLING] = orders["sampling"]

    def role(self, pid: int) -> Role | None:
        """Return the role of a process, or None if it may yet turn out to be a worker."""
        if pid not in self._workers:
            return None if self.watchdog.is_starting_workers else Role("helper")
        worker = self._workers[pid]
        return Role("main" if worker is None else "worker", worker, self._inherited[pid])

    def poll(self, now_s: float) -> list[events.Event]:
        """Return the new events and output, followed by an `end` event when the rank ends."""
        code = self.process.poll() if self.process else None  # first, so its last events are read
        heard = self.read(now_s) + self._read_output()
        if not self._has_ended and (end := self._end(heard, code, now_s)):
            self._has_ended = True
            end["rank"] = self.number
            end.setdefault("is_waiting", self.is_waiting)
            heard.append(end)
        return heard

    def read(self, now_s: float) -> list[events.Event]:
        """Return the new events, without checking whether the rank has ended or hung."""
        heard = [
            event for pid, entries in self._reader.read() for event in self._events(pid, entries)
        ]
        for event in heard:
            event["rank"] = self.number
            self._note(event, now_s)
        return heard

    def longest_stall(self, now_s: float) -> schema.Stall | None:
        """Describe the live worker that has been on one sample longest, without disturbing it."""
        self.watchdog.see_activities(self._activities(), now_s)
        for seconds, slot, activity in self.watchdog.stuck(now_s):
            if _is_running(pid := _owner(slot)):
                return {
                    "kind": "stall",
                    "rank": self.number,
                    "pid": pid,
                    "worker": self._workers.get(pid),
                    "duration_s": seconds,
                    "activity": str(activity),
                    "has_ended": False,
                }
        return None

    def forget_dead(self, alive: set[int]) -> None:
        """Release dead workers' descriptors and files, which restarts would otherwise pile up."""
        for name in list(self._slots):
            if _owner(name) not in alive and not _is_running(_owner(name)):
                self._last_activities[name] = self._slots.pop(name).read()
        dead = [pid for pid in self._workers if pid not in alive]
        for pid in dead[:-DEAD_KEPT]:
            del self._workers[pid], self._inherited[pid]
            for path in self.scratch.glob(f"{pid}-*"):
                self._last_activities.pop(path.name, None)
                with suppress(OSError):
                    path.unlink()

    def _events(self, pid: int, entries: list[Any]) -> Iterator[events.Event]:
        for entry in entries:
            if not isinstance(entry, bytes):
                yield entry | {"pid": pid, "time_s": (entry["at"] - self._origin) / 1e9}
                continue
            rows = np.fromstring(entry, np.int64, sep=" ").reshape(-1, len(column.COLUMNS))
            moments = rows[:, MOMENTS]
            rows[:, MOMENTS] = np.where(moments == column.NONE, moments, moments - self._origin)
            for loader in np.unique(rows[:, column.LOADER]).tolist():
                own = rows[rows[:, column.LOADER] == loader]
                yield {"event": "rows", "loader": loader, "rows": own}

    def _note(self, event: events.Event, now_s: float) -> None:
        self.watchdog.see_event(event, now_s)
        if event["event"] == "hello":
            self._workers[event["pid"]] = event["worker"]
            self._inherited[event["pid"]] = event["inherited"]
        elif event["event"] == "fault":
            self._faults.append(event)
        elif event["event"] == "done":
            self._done_s = now_s
        elif event["event"] == "held":
            self._is_held = True

    def _end(self, heard: list[events.Event], code: int | None, now_s: float) -> events.End | None:
        if self.has_lost_lines:
            return _failure(faults.explain_full_disk(self.scratch)) | {"is_stuck": True}
        if self._done_s is not None:
            has_exited = self.process is None or code is not None
            is_over = has_exited or self._is_held or now_s > self._done_s + EXIT_GRACE_S
            return {"event": "end", "status": "ok", "error": None} if is_over else None
        for event in heard:
            if event["event"] == "interrupted":
                return {"event": "end", "status": "interrupted", "error": None}
            if event["event"] == "unsendable":
                return _failure(faults.explain_unsendable(event)) | {"is_stuck": True}
            if event["event"] == "error":
                self.read(now_s)  # a worker may have written its fault since its journal was read
                error = faults.explain_exception(
                    event, list(self._faults), self._members(), self.scratch
                )
                return _failure(error) | {"is_config": event["is_config"]}
        if self.process and code is not None:
            main = self._members().get(self.process.pid, faults.Member(self.process.pid, None, []))
            end = _failure(faults.explain_death(main, code, self.scratch, self._last_output))
            # A signal is no other rank's doing, even if it struck in a wait for one.
            return end | {"is_waiting": False} if code < 0 else end
        return self._hang(now_s)

    def _hang(self, now_s: float) -> events.End | None:
        if self.is_waiting:
            self.watchdog.excuse(now_s)
            return None
        living = {n: a for n, a in self._activities().items() if _owner(n) not in self._dead}
        self.watchdog.see_activities(living, now_s)
        if not (reason := self.watchdog.verdict(now_s)):
            return None
        self._dead = {pid for pid in self._workers if not _is_running(pid)}
        if self._dead and self.watchdog.silence(now_s) < DEATH_NOTICED_S:
            return None
        members = [member for pid, member in self._members().items() if pid not in self._dead]
        error = faults.explain_hang(reason, members, self.scratch)
        return {"event": "end", "status": "hung", "error": error, "is_stuck": True}

    def _activities(self) -> dict[str, shared.Activity]:
        for path in self.scratch.glob("*.slot"):
            if path.name not in self._slots and path.name not in self._last_activities:
                self._slots[path.name] = shared.Slot(path)
        return self._last_activities | {name: slot.read() for name, slot in self._slots.items()}

    def _members(self) -> dict[int, faults.Member]:
        activities = self._activities().items()
        return {
            pid: faults.Member(pid, worker, [a for name, a in activities if _owner(name) == pid])
            for pid, worker in self._workers.items()
        }

    def _read_output(self) -> list[events.Event]:
        """Return the whole lines that the rank has printed since the last call."""
        if not self.output.exists() or self.output.stat().st_size == self._output_offset:
            return []
        with self.output.open("r+b") as file:
            file.seek(self._output_offset)
            text, newline, _ = file.read().rpartition(b"\n")
            self._output_offset += len(text) + len(newline)
            if self._output_offset > OUTPUT_BYTES:
                self._output_offset = file.truncate(0)
        # Of a line that a progress bar redrew, only the last state is of interest.
        lines = [
            line.rstrip("\r").rpartition("\r")[2]
            for line in text.decode(errors="replace").split("\n")
        ]
        self._last_output.extend(lines)
        return [{"event": "output", "lines": lines}] if newline else []


def _failure(error: str) -> events.End:
    return {"event": "end", "status": "failed", "error": error}


def _owner(slot: str) -> int:
    return int(slot.partition("-")[0])


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return guardian.is_running(psutil.Process(pid))
    return False
