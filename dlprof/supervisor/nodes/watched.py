"""Follows the processes of the user's command. Each that iterates a loader is a rank."""

import json
import os
import platform
import signal
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from dlprof import units
from dlprof.config.sections import Measure
from dlprof.records import labelled, schema
from dlprof.storage import environments
from dlprof.supervisor.nodes import faults
from dlprof.supervisor.nodes.rank import Rank
from dlprof.supervisor.processes.awake import AwakeClock, Clock
from dlprof.supervisor.processes.command import ChildCommand, StandInCommand
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.supervisor.resources.usage import UsageMonitor
from dlprof.supervisor.resources.vitals import Role
from dlprof.wire import events, side_files

SAVE_CHECK_S = 0.5
GROWTH_BYTES = 1 << 16  # between two checks; a log grows by less


class SaveDetector:
    """Detects files that the command is still saving, so that it is not ended in mid-write."""

    def __init__(self, scratch: Path) -> None:
        """Ignore files in `scratch`, which are thrown away."""
        self.ignored = [scratch.resolve()]
        self._logs: set[str] = set()
        self._sizes: dict[str, int] = {}
        self._next_look_s = 0.0
        self._file: str | None = None

    def note_logs(self, processes: Iterable[psutil.Process]) -> None:
        """Note the files open for writing as training begins: logs, which may never be closed."""
        self._logs = {path for _, path in self._open_for_writing(processes)}

    def in_progress(
        self, processes: Iterable[psutil.Process], now_s: float, held: Collection[int] = ()
    ) -> str | None:
        """Return a file that is being saved. The `held` processes will never close theirs."""
        if now_s >= self._next_look_s:
            self._next_look_s, self._file = now_s + SAVE_CHECK_S, None
            before, self._sizes = self._sizes, {}
            opened = self._open_for_writing(processes)
            of_the_held = {path for pid, path in opened if pid in held}  # their workers inherit it
            for _, path in opened:
                with suppress(OSError):
                    self._sizes[path] = os.stat(path).st_size
                is_growing = self._sizes.get(path, 0) >= before.get(path, 0) + GROWTH_BYTES
                if is_growing or not (path in self._logs or path in of_the_held):
                    self._file = path
        return self._file

    def _open_for_writing(self, processes: Iterable[psutil.Process]) -> list[tuple[int, str]]:
        found = []
        for process in processes:
            with suppress(psutil.Error):
                found += [
                    (process.pid, file.path)
                    for file in process.open_files()
                    if getattr(file, "mode", "w") != "r"  # only Linux tells
                    and file.fd not in (1, 2)
                    and not file.path.startswith("/dev/shm/")
                    and not any(map(Path(file.path).is_relative_to, self.ignored))
                ]
        return found


# Told to stop, a command gets this long to exit, and as long again once it is terminated. The
# time begins anew while it saves a file.
STOP_GRACE_S = 20.0
# A sample that takes this long is reported at once; less will do if the command ends meanwhile.
STALL_S, FINAL_STALL_S = 60.0, 5.0
STALL_CHECK_S = 1.0
# After this long of steps with no loader, the user is told so.
NO_LOADER_S = 30.0
NO_LOADER = (
    "no loader seen: the command iterated none that dlprof knows. {}. Python started with -I, -E "
    "or -S cannot be watched."
)
NO_LOADER_YET = "dlprof: no loader has appeared in {} of steps, so nothing is being measured. {}."
PROBE_FAILED = "A probe failed, so batches or stages may be missing here. Training went on: {}"
SAVING = "dlprof: waiting for the script to finish writing {}."
USE_FETCH = "If a function makes its batches, name it with --fetch"


class WatchedNode:
    """Follows a user's command. It never judges it hung, and ends it only when ordered to."""

    def __init__(
        self, command: StandInCommand | ChildCommand, scratch: Path, clock: Clock, fetch: str | None
    ) -> None:
        self._command, self._scratch, self._fetch = command, scratch, fetch
        self._clock, self._awake = clock, AwakeClock(clock)
        self._tree = ProcessTree({command.pid: 0})
        self._usage = UsageMonitor(self._tree, self._role)
        self._ranks: dict[int, Rank] = {}  # by process id
        self._world_size = 1
        self._members: dict[int, Any] = {}  # what each rank has said of itself, by its number
        self._batches = 0
        self._probe_failures: set[str] = set()
        self._stall: schema.Stall | None = None  # the latest that was seen
        self._has_told_of_stall = self._has_told_of_no_loader = False
        self._next_look_s = 0.0
        self._stopped_at_s: float | None = None
        self._saves = SaveDetector(scratch)
        self._saving_s = 0.0  # when it was last seen to save
        self._has_told_of_saving = False

    @property
    def was_stopped(self) -> bool:
        return self._stopped_at_s is not None

    def poll(self) -> list[events.Event]:
        has_ended = self._command.poll()  # first, so that its last events are read
        self._admit_newcomers()
        had_batches, now_s = self._batches > 0, self._awake.now_s()
        heard = [event for rank in self._ranks.values() for event in rank.read(now_s)]
        for event in heard:
            self._note(event)
        if self._batches:
            heard += self._read_usage(None if had_batches else "started")
        if self._batches and not had_batches:
            self._saves.note_logs(self._tree.processes.values())
        if self.was_stopped and not has_ended:
            heard += self._insist_on_stopping(now_s)
        for rank in self._ranks.values():
            rank.forget_dead(set(self._tree.processes))
        if now_s >= self._next_look_s:
            heard += self._look_for_stalls(now_s)
            heard += self._look_for_a_function()
        heard.append(self._end() if has_ended else self._pulse(now_s))
        return heard

    def tell(self, orders: list[events.Orders]) -> None:
        by_number = {rank.number: rank for rank in self._ranks.values()}
        for each in orders:
            by_number[each["rank"]].tell(each)
        if any(each["stopped"] for each in orders):
            self._stop(self._awake.now_s())

    def close(self) -> list[events.Event]:
        last: list[events.Event] = [*self._read_usage("end")]
        stall = self._stall if self._stall and self._stall["duration_s"] >= FINAL_STALL_S else None
        if stall:
            last.append({"event": "stall", "record": stall | {"has_ended": True}})
        for code, message in self._notes(has_measured=bool(self._batches or stall)):
            note = schema.Note(kind="note", code=code, message=message)
            last.append({"event": "record", "record": note})
        return last

    def _admit_newcomers(self) -> None:
        for file in self._scratch.glob("[0-9]*/member.json"):
            if (pid := int(file.parent.name)) not in self._ranks:
                member = json.loads(file.read_text())
                taken = {rank.number for rank in self._ranks.values()}
                number = member["rank"]
                if number is None or number in taken:
                    number = min(set(range(len(taken) + 1)) - taken)
                self._ranks[pid] = Rank(number, file.parent, Measure(), self._clock.origin)
                self._tree.assign(pid, number)
                self._members[number] = member
                self._world_size = max(self._world_size, member["ranks"] or 1)

    def _note(self, event: events.Event) -> None:
        if event["event"] == "loader":
            event["facts"]["node"] = platform.node()
            event["facts"]["world_size"] = self._world_size
            self._add_start(event["facts"]["script"], self._members[event["rank"]])
        elif event["event"] == "rows":
            self._batches += len(event["rows"])
        elif event["event"] == "probe_failed":
            self._probe_failures.add(event["cause"])

    def _add_start(self, script: schema.Script, member: Any) -> None:
        """Record how the script was started, for the commands that borrow its loader."""
        script["python"], script["directory"] = member["python"], member["directory"]
        if member["variables"] and isinstance(self._command, StandInCommand):  # it is no trial
            script["environment"] = environments.store(member["variables"])

    def _read_usage(self, moment: schema.Moment | None) -> list[events.Reading]:
        """Return the readings that are due. They belong to the command, not to any loader."""
        records = self._usage.poll(self._clock.now_s(), moment) if self._ranks else []
        return [
            {"event": "reading", "name": None, "record": labelled(record, node=platform.node())}
            for record in records
        ]

    def _role(self, pid: int) -> Role | None:
        roles = [rank.role(pid) for rank in self._ranks.values()]
        return next((role for role in roles if role is None or role.name != "helper"), roles[0])

    def _look_for_stalls(self, now_s: float) -> list[events.Stall]:
        self._next_look_s = now_s + STALL_CHECK_S
        stalls = filter(None, (rank.longest_stall(now_s) for rank in self._ranks.values()))
        stall = max(stalls, key=lambda each: each["duration_s"], default=None)
        # Workers exit before their command does, so their last stall holds until a batch arrives.
        if stall:
            self._stall = stall | {"batches": self._batches}
        elif self._stall and self._stall["batches"] != self._batches:
            self._stall = None
        if not stall or stall["duration_s"] < STALL_S or self._has_told_of_stall:
            return []
        self._has_told_of_stall = True
        return [{"event": "stall", "record": stall}]

    def _look_for_a_function(self) -> list[events.Output]:
        if self._batches >= side_files.FEW_BATCHES or self._has_told_of_no_loader:
            return []
        likely_fetch = side_files.read_likely_fetch(self._scratch)
        if likely_fetch is None or likely_fetch["stepping_s"] < NO_LOADER_S:
            return []
        self._has_told_of_no_loader = True
        message = NO_LOADER_YET.format(units.duration(NO_LOADER_S), self._hint())
        return [{"event": "output", "lines": [message]}]

    def _hint(self) -> str:
        likely_fetch = side_files.read_likely_fetch(self._scratch)
        flags = [
            f"--fetch {name} ({units.percent(share)} of the time)"
            for name, share in (likely_fetch["functions"] if likely_fetch else {}).items()
        ]
        missed = f"No call of {self._fetch} was timed" if self._fetch else None
        if not flags:
            return missed or USE_FETCH
        likely = f"If one of these makes its batches, watch it again with {' or '.join(flags)}"
        return f"{missed}. {likely}" if missed else likely

    def _stop(self, now_s: float) -> None:
        if self._stopped_at_s is None:
            self._stopped_at_s = now_s

    def _insist_on_stopping(self, now_s: float) -> list[events.Remark]:
        assert self._stopped_at_s is not None
        self._tree.refresh()
        if file := self._saves.in_progress(self._tree.processes.values(), now_s):
            self._saving_s = now_s
        overdue_s = now_s - max(self._stopped_at_s, self._saving_s)
        if overdue_s > STOP_GRACE_S:
            for process in list(self._tree.processes.values()):
                with suppress(psutil.Error):
                    (process.kill if overdue_s > 2 * STOP_GRACE_S else process.terminate)()
        if not file or self._has_told_of_saving or now_s < self._stopped_at_s + STOP_GRACE_S:
            return []
        self._has_told_of_saving = True
        return [{"event": "remark", "message": SAVING.format(file)}]

    def _pulse(self, now_s: float) -> events.Pulse:
        silences = (rank.watchdog.silence(now_s) for rank in self._ranks.values())
        return {
            "event": "pulse",
            "phase": None if self._batches else "waiting for a first batch",
            "silence_s": min(silences, default=0.0),
            "all_waiting": False,
            "memory_bytes": self._usage.latest_bytes,
        }

    def _exit_status(self) -> int:
        """Return the exit status as a shell gives it: 128 plus the number for a signal."""
        code = self._command.code
        return code if code >= 0 else 128 - code

    def _end(self) -> events.End:
        status = self._exit_status()
        end: events.End = {"event": "end", "rank": 0, "status": "ok", "error": None}
        end["stop_reason"] = "stop_after" if self.was_stopped else "command_ended"
        if status == 0 or self.was_stopped:
            return end
        if self._command.was_signalled or status == 128 + signal.SIGINT:
            return end | {"status": "interrupted"}
        error = f"The command exited with status {status}. What was seen until then is kept."
        return end | {"status": "failed", "error": error}

    def _notes(self, has_measured: bool) -> Iterator[tuple[str, str]]:
        for cause in sorted(self._probe_failures)[:3]:
            yield "probe_failed", PROBE_FAILED.format(cause[:300])
        seen = sorted(rank.number for rank in self._ranks.values())
        if short := next((rank for rank in self._ranks.values() if rank.has_lost_lines), None):
            yield "no_room", faults.explain_full_disk(short.scratch)
        elif not (has_measured or self._has_told_of_stall):
            if self._end()["status"] == "ok":  # or else it may not have come so far
                yield "no_loader", NO_LOADER.format(self._hint())
        elif len(seen) < self._world_size:
            message = (
                f"Saw only {len(seen)} of {units.count(self._world_size, 'rank')} "
                f"({', '.join(map(str, seen[:16]))}), so the totals are theirs alone."
            )
            yield "some_ranks", message
