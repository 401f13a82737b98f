"""Follows a command that somebody else wrote, and records every loader in it. It never judges
the command hung, and ends it only when asked to."""

import json
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from dlprof import units
from dlprof.config.measure import Measure
from dlprof.records import Record
from dlprof.supervisor.aggregate.measurement import WatchedMeasurement
from dlprof.supervisor.nodes import faults
from dlprof.supervisor.nodes.rank import Rank
from dlprof.supervisor.processes.awake import AwakeClock
from dlprof.supervisor.processes.command import Command
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.supervisor.resources.usage import UsageMonitor
from dlprof.supervisor.trial import POLL_S, REVIEW_BUDGET, REVIEW_S, Outcome
from dlprof.wire import shared
from dlprof.wire.journal import Event

# After --stop-after, a command gets this long to exit, and as long again once it is terminated.
STOP_GRACE_S = 20.0
# A sample that takes this long is told of at once; less will do if the command ends meanwhile.
STALL_S, FINAL_STALL_S = 60.0, 5.0
NO_LOADER = (
    "no loader seen: the command iterated no torch DataLoader. {}. Python started with -I, -E or "
    "-S cannot be watched."
)
PROBE_FAILED = "A probe failed, so batches or stages may be missing here. Training went on: {}"
USE_FETCH = "If a function makes its batches, name it with --fetch"


@dataclass(frozen=True)
class Sampling:
    skip: int = 0
    stop_after_s: float | None = None
    fetch: str | None = None


class Watch:
    def __init__(
        self,
        command: Command,
        scratch: Path,
        origin: int,
        sampling: Sampling,
        write: Callable[[Record], None],
    ) -> None:
        self._command, self._scratch, self._origin = command, scratch, origin
        self._sampling, self._write = sampling, write
        self._awake = AwakeClock()
        self._tree = ProcessTree({command.pid: 0})
        self._usage = UsageMonitor(self._tree, self._role)
        self._ranks: dict[int, Rank] = {}  # by process id
        self._world_size = 1
        self._named: dict[str, WatchedMeasurement] = {}
        self._numbered: dict[tuple[int, int], WatchedMeasurement] = {}  # by process id and number
        self._readings: list[Record] = []
        self._probe_failures: set[str] = set()
        self._counting_since: float | None = None
        self._stall: Record | None = None  # the latest that was seen
        self._has_told_of_stall = False
        self._next_look_s = 0.0
        self.was_stopped = False

    def follow(self) -> None:
        """Until the command has ended."""
        next_review, is_running = 0.0, True
        while is_running:
            is_running = not self._command.wait(POLL_S)
            self._poll()
            if (now_s := self._now_s()) >= next_review:
                self._review(now_s)
                next_review = now_s + max(REVIEW_S, (self._now_s() - now_s) / REVIEW_BUDGET)

    def finish(self, outcome: Outcome, header: Record) -> Outcome:
        """The loader that the command spent most time on is the headline."""
        self._read_usage("end")
        reason = "stop_after" if self.was_stopped else "command_ended"
        by_time = sorted(self._named.values(), key=lambda each: -each.active_s)
        if self._stall and self._stall["duration_s"] >= FINAL_STALL_S and by_time:
            self._stalled().write("stall", **self._stall, has_ended=True)
        for measurement in by_time:
            measurement.write_notes(self._awake.notes())
        results = {
            each.name: each.conclude(reason, header)
            for each in by_time
            if each.batches or each.is_stalled
        }
        for cause in sorted(self._probe_failures)[:3]:
            message = PROBE_FAILED.format(cause[:300])
            self._write({"kind": "note", "code": "probe_failed", "message": message})
        seen = sorted(rank.number for rank in self._ranks.values())
        if short := next((rank for rank in self._ranks.values() if rank.has_lost_lines), None):
            self._write(
                {"kind": "note", "code": "no_room", "message": faults.no_room(short.scratch)}
            )
        elif not results:
            fetch = self._sampling.fetch
            message = NO_LOADER.format(
                f"No call of {fetch} was timed either" if fetch else USE_FETCH
            )
            self._write({"kind": "note", "code": "no_loader", "message": message})
        elif len(seen) < self._world_size:
            message = (
                f"Saw only {len(seen)} of {units.count(self._world_size, 'rank')} "
                f"({', '.join(map(str, seen[:16]))}), so the totals are theirs alone."
            )
            self._write({"kind": "note", "code": "some_ranks", "message": message})
        return replace(outcome, results=results)

    def _poll(self) -> None:
        self._admit_newcomers()
        for pid, rank in self._ranks.items():
            events = rank.read(self._awake.now_s())
            for event in events:  # first, as a worker's events can be read before these
                if event["event"] == "loader":
                    self._add_loader(pid, event)
                elif event["event"] == "probe_failed":
                    self._probe_failures.add(event["cause"])
            for event in events:
                if measurement := self._numbered.get((pid, event.get("loader", -1))):
                    measurement.handle(event)
            rank.forget_dead(set(self._tree.processes))
        if any(each.batches for each in self._named.values()):
            self._read_usage(None if self._readings else "started")

    def _admit_newcomers(self) -> None:
        for file in self._scratch.glob("*/member.json"):
            if (pid := int(file.parent.name)) not in self._ranks:
                member = json.loads(file.read_text())
                taken = {rank.number for rank in self._ranks.values()}
                number = member["rank"]
                if number is None or number in taken:
                    number = min(set(range(len(taken) + 1)) - taken)
                self._ranks[pid] = Rank(number, file.parent, Measure(), self._origin)
                self._tree.assign(pid, number)
                self._world_size = max(self._world_size, member["ranks"] or 1)

    def _add_loader(self, pid: int, event: Event) -> None:
        event["facts"] |= {"node": platform.node(), "warmup": self._sampling.skip}
        if (name := event["name"]) not in self._named:
            self._named[name] = WatchedMeasurement(name, self._write, self._readings)
        self._numbered[pid, event["loader"]] = self._named[name]

    def _read_usage(self, moment: str | None) -> None:
        """Memory belongs to the command, not to one of its loaders."""
        for record in self._usage.poll(self._now_s(), moment) if self._ranks else ():
            self._readings.append(record | {"node": platform.node()})
            self._write(self._readings[-1])

    def _role(self, pid: int) -> Record | None:
        roles = [rank.role(pid) for rank in self._ranks.values()]
        return next((role for role in roles if role is None or role["role"] != "helper"), roles[0])

    def _review(self, now_s: float) -> None:
        for measurement in self._named.values():
            measurement.review(now_s)
        awake_s = self._awake.now_s()
        if awake_s >= self._next_look_s and self._named:
            self._look_for_stalls(awake_s)
        for pid, rank in self._ranks.items():
            sampled = (
                n for (owner, n), m in self._numbered.items() if owner == pid and m.is_sampling
            )
            rank.board[shared.SAMPLING] = next(sampled, -1) + 1
        tallies = (tally for each in self._named.values() for tally in each.tallies.values())
        if self._counting_since is None and any(t.batches > self._sampling.skip for t in tallies):
            self._counting_since = awake_s
        if self._sampling.stop_after_s is not None and self._counting_since is not None:
            self._stop(overdue_s=awake_s - self._counting_since - self._sampling.stop_after_s)

    def _look_for_stalls(self, now_s: float) -> None:
        self._next_look_s = now_s + 1.0
        stalls = filter(None, (rank.longest_stall(now_s) for rank in self._ranks.values()))
        stall = max(stalls, key=lambda each: each["duration_s"], default=None)
        # Workers go before their command does, so their last stall holds until a batch arrives.
        batches = sum(each.batches for each in self._named.values())
        if stall or (self._stall and self._stall["batches"] != batches):
            self._stall = stall and stall | {"batches": batches}
        if stall and stall["duration_s"] >= STALL_S and not self._has_told_of_stall:
            self._has_told_of_stall = True
            self._stalled().write("stall", **stall, has_ended=False)

    def _stalled(self) -> WatchedMeasurement:
        return max(self._named.values(), key=lambda each: each.last_active_at)

    def _stop(self, overdue_s: float) -> None:
        if overdue_s < 0:
            return
        self.was_stopped = True
        for rank in self._ranks.values():
            rank.board[shared.STOPPED] = 1
        for process in list(self._tree.processes.values()) if overdue_s > STOP_GRACE_S else ():
            with suppress(psutil.Error):
                (process.kill if overdue_s > 2 * STOP_GRACE_S else process.terminate)()

    def _now_s(self) -> float:
        return (time.perf_counter_ns() - self._origin) / 1e9
