"""Follows one trial to its end, and writes its records."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dlprof.analysis.stopping import Decision
from dlprof.config.measure import Measure
from dlprof.errors import first_line
from dlprof.records import Record
from dlprof.records.progress import Display, Progress
from dlprof.supervisor.aggregate.measurement import Measurement
from dlprof.supervisor.nodes.node import Node
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.processes.awake import AwakeClock
from dlprof.wire.journal import Event

POLL_S = 0.05
REVIEW_S = 0.1
REVIEW_BUDGET = 0.1  # of the supervisor's time, which matters with hundreds of ranks
# How long the rank that caused a fault may take to show, after another has felt it.
CAUSE_PATIENCE_S = 3.0
LOST_PEER = re.compile(r"gloo|NCCL|by peer|Dist\w+Error")
DEADLOCK = (
    "Hang: every rank is waiting for the others. If they cannot reach each other, set "
    "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network that they share."
)


@dataclass(frozen=True)
class Outcome:
    status: str = "ok"
    error: str | None = None
    is_config: bool = False  # the config was at fault, not the pipeline
    results: dict[str, Record] = field(default_factory=dict)  # by loader, the headline first
    is_stuck: bool = False  # the main process was left waiting

    @property
    def headline(self) -> Record:
        return next(iter(self.results.values()), {})


class TrialFollower:
    def __init__(
        self,
        label: str,
        ranks: int,
        measure: Measure,
        header: Record,
        write: Callable[[Record], None],
        display: Display,
    ) -> None:
        self._label, self._ranks, self._measure = label, ranks, measure
        self._header, self._write, self._display = header, write, display
        self._named: dict[str, Measurement] = {}
        self._numbered: dict[int, Measurement] = {}
        self._ends: dict[int, Event] = {}
        self._pulses: dict[int, Event] = {}
        self._began = time.perf_counter()
        self._awake, self._last_moving = AwakeClock(), 0.0
        self._first_fault: float | None = None

    def follow(self, nodes: list[Node]) -> Outcome:
        """Closes the nodes, whatever happens."""
        self._began = next_review = time.perf_counter()
        self._awake = AwakeClock()  # starting the nodes was no pause
        try:
            while (end := self._ending()) is None:
                for nth, node in enumerate(nodes):
                    self._handle(nth, node.poll())
                if (now := time.perf_counter()) >= next_review:
                    self._review(nodes)
                    next_review = now + max(REVIEW_S, (time.perf_counter() - now) / REVIEW_BUDGET)
                time.sleep(0 if self._ending() else POLL_S)
        finally:
            last_events = [node.close() for node in nodes]
        for nth, events in enumerate(last_events):
            self._handle(nth, events)
        # After a hang, the wait for the processes' stacks would pass for a pause.
        if all(each["status"] != "hung" for each in self._ends.values()):
            for measurement in self._named.values():
                measurement.write_notes(self._awake.notes())
        finished = {name: m.finish(end["status"], self._header) for name, m in self._named.items()}
        results = {name: result for name, result in finished.items() if result}
        if end["status"] == "ok" and results and not any(r["batches"] for r in results.values()):
            return Outcome(
                "failed", "No rank could take a step: a loader gave no batches.", True, results
            )
        return Outcome(
            end["status"], end["error"], end["is_config"], results, end.get("is_stuck", False)
        )

    def _ending(self) -> Event | None:
        """One rank's fault ends the trial on all."""
        now = self._awake.now_s()
        if faults := {rank: end for rank, end in self._ends.items() if end["status"] != "ok"}:
            self._first_fault = self._first_fault or now
            rank = min(faults, key=lambda rank: _is_consequence(faults[rank]))
            if _is_consequence(faults[rank]) and now < self._first_fault + CAUSE_PATIENCE_S:
                return None
            if self._ranks > 1 and (error := faults[rank]["error"]):
                return faults[rank] | {"error": f"Rank {rank}: {error}"}
            return faults[rank]
        if len(self._ends) == self._ranks:
            return self._ends[0]
        if interrupts.is_pending():
            return {"status": "interrupted", "error": None, "is_config": False}
        if not (self._pulses and all(pulse["all_waiting"] for pulse in self._pulses.values())):
            self._last_moving = now
        if now > self._last_moving + self._measure.startup_limit:
            return {"status": "hung", "error": DEADLOCK, "is_config": False}
        return None

    def _handle(self, node: int, events: list[Event]) -> None:
        # A worker's events can be read before those of the main process that announce its loader.
        for event in events:
            if event["event"] == "loader":
                self._numbered[event["loader"]] = self._measurement(event["name"])
        for event in events:
            match event["event"]:
                case "pulse":
                    self._pulses[node] = event
                case "end":
                    self._ends[event["rank"]] = event
                case "output":
                    self._display.relay(event["lines"])
                case "reading":
                    self._measurement(event["name"]).write(**event["record"])
                case "record":
                    self._write(event["record"] | {"rank": event["rank"]})
                case _ if event.get("loader") in self._numbered:
                    self._numbered[event["loader"]].handle(event)

    def _measurement(self, name: str) -> Measurement:
        if name not in self._named:
            self._named[name] = Measurement(name, self._ranks, self._measure, self._write)
        return self._named[name]

    def _review(self, nodes: list[Node]) -> None:
        now_s = time.perf_counter() - self._began
        number = max(self._numbered, default=-1)
        current = self._numbered.get(number)
        if current:
            current.review(now_s)
            for node in nodes:
                node.tell(number + current.is_stopped, (number + 1) * current.is_sampling)
        self._display.show(self._progress(current, now_s))

    def _progress(self, current: Measurement | None, now_s: float) -> Progress:
        pulses = self._pulses.values()
        phase = next((pulse["phase"] for pulse in pulses if pulse["phase"]), None)
        tallies = list(current.tallies.values()) if current else []
        is_sampling = current and current.is_sampling
        decision = current.decision if current else Decision(None)
        return Progress(
            label=self._label,
            activity=phase or ("sampling lines" if is_sampling else decision.activity),
            elapsed_s=now_s,
            remaining_s=decision.remaining_s,
            silence_s=max((pulse["silence_s"] for pulse in pulses), default=0.0),
            batches=sum(tally.batches for tally in tallies),
            samples_per_s=sum(tally.estimate().rate or 0 for tally in tallies) or None,
            memory_bytes=sum(pulse["memory_bytes"] or 0 for pulse in pulses) or None,
        )


def _is_consequence(end: Event) -> bool:
    """Whether a rank only failed because it lost, or waited in vain for, another."""
    return bool(end.get("is_waiting") or LOST_PEER.search(first_line(end["error"])))
