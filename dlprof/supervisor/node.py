"""The ranks of one trial that run on this machine."""

import json
import platform
from pathlib import Path
from time import perf_counter_ns
from typing import Protocol

from dlprof.measure import Measure
from dlprof.options import Config
from dlprof.records import Record
from dlprof.supervisor.launch import Launcher, python_module
from dlprof.supervisor.rank import Rank
from dlprof.supervisor.tree import ProcessTree
from dlprof.supervisor.usage import UsageMonitor
from dlprof.wire import shared
from dlprof.wire.journal import Event


class Node(Protocol):
    def poll(self) -> list[Event]: ...

    def tell(self, stopped: int, is_sampling: bool) -> None: ...

    def close(self) -> list[Event]:
        """End the processes, and return their last events."""


class ObservedNode:
    """Watches ranks that somebody else started."""

    def __init__(self, ranks: dict[int, Rank], origin: int) -> None:
        """`ranks` are keyed by the id of their main process."""
        self._ranks = {rank.number: rank for rank in ranks.values()}
        self._origin = origin
        self._tree = ProcessTree({pid: rank.number for pid, rank in ranks.items()})
        self._usage = UsageMonitor(self._tree, self._role)
        self._loader: str | None = None  # whose memory is being followed
        self._has_started = False

    def poll(self) -> list[Event]:
        events = [event for rank in self._ranks.values() for event in rank.poll(self._now_s())]
        readings = []
        for event in events:
            if event["event"] == "rows" and not self._has_started:
                self._has_started = True
                readings += self._read_usage("started")
            elif event["event"] == "read_memory":
                readings += self._answer(event)
        if self._loader is not None:
            readings += self._read_usage(None)
        for rank in self._ranks.values():
            rank.forget_dead(set(self._tree.processes))
        return [*events, *readings, self._pulse()]

    def tell(self, stopped: int, is_sampling: bool) -> None:
        for rank in self._ranks.values():
            rank.board[shared.STOPPED], rank.board[shared.SAMPLING] = stopped, is_sampling

    def close(self) -> list[Event]:
        last = [event for rank in self._ranks.values() for event in rank.poll(self._now_s())]
        return last + (self._read_usage("end") if self._loader else [])

    def _answer(self, request: Event) -> list[Event]:
        if request["moment"] == "before_loader":
            self._loader, self._has_started = request["name"], False
            self._usage.forget_peaks()
        readings = self._read_usage(request["moment"], request["name"])
        if request["moment"] == "end" and len(self._ranks) == 1:
            self._loader = None
        self._ranks[request["rank"]].board[shared.MEMORY_READ] += 1
        return readings

    def _read_usage(self, moment: str | None, loader: str | None = None) -> list[Event]:
        node = {"node": platform.node()}
        return [
            {"event": "reading", "name": loader or self._loader, "record": record | node}
            for record in self._usage.poll(self._now_s(), moment)
        ]

    def _role(self, pid: int) -> Record | None:
        rank = self._tree.ranks.get(pid)
        return None if rank is None else self._ranks[rank].role(pid)

    def _pulse(self) -> Event:
        watchdogs = [rank.watchdog for rank in self._ranks.values()]
        phases = [
            w.phase or "starting the workers" for w in watchdogs if w.phase or w.is_starting_workers
        ]
        return {
            "event": "pulse",
            "phase": next(iter(phases), None),
            "silence_s": max(watchdog.silence(self._now_s()) for watchdog in watchdogs),
            "memory_bytes": self._usage.latest_bytes,
        }

    def _now_s(self) -> float:
        return (perf_counter_ns() - self._origin) / 1e9


class LocalNode(ObservedNode):
    """Starts a fresh process for each rank, and leaves nothing of them behind."""

    def __init__(self, spec: Config, variables: dict[int, dict[str, str]], directory: Path) -> None:
        """`variables` has each rank's additions to the environment."""
        origin = perf_counter_ns()
        self._launcher = Launcher()
        ranks = {}
        for number, additions in variables.items():
            scratch = self._launcher.scratch / str(number)
            scratch.mkdir()
            (scratch / "spec.json").write_text(json.dumps(spec, default=str), encoding="utf-8")
            rank = Rank(number, scratch, Measure(**spec["config"]["measure"]), origin)
            with rank.output.open("ab") as output:
                command = python_module("dlprof.trial", scratch)
                unbuffered = {"PYTHONUNBUFFERED": "1"}
                rank.process = self._launcher.start(
                    command, output, directory, additions | unbuffered
                )
            ranks[rank.process.pid] = rank
        super().__init__(ranks, origin)

    def close(self) -> list[Event]:
        try:
            return super().close()
        finally:
            self._launcher.close()
