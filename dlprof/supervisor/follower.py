"""Follows one trial or watched command to its end, and writes its records."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from dlprof.analysis.steady import Decision
from dlprof.errors import first_line
from dlprof.records import Record, labelled, schema
from dlprof.records.progress import Display, Progress
from dlprof.supervisor.aggregate.measurement import Measurement
from dlprof.supervisor.nodes import POLL_S, Node
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.processes.awake import AwakeClock, Clock
from dlprof.supervisor.trial import Outcome, Policy
from dlprof.wire import events

REVIEW_S = 0.1
REVIEW_BUDGET = 0.1  # of the supervisor's time, which matters with hundreds of ranks
# How long the rank that caused a fault may take to report it, after another rank has failed.
CAUSE_PATIENCE_S = 3.0
MOST_OVERTIME = 16  # times `stop_after_s`, for a policy's wanted batches
LOST_PEER = re.compile(r"gloo|NCCL|by peer|Dist\w+Error")
DEADLOCK = (
    "Hang: every rank is waiting for the others. If they cannot reach each other, set "
    "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network that they share."
)
NO_BATCHES = "No rank could take a step: a loader gave no batches."


class Follower:
    """Polls a trial's nodes, routes their events to measurements, and sends back orders."""

    def __init__(
        self,
        label: str,
        policy: Policy,
        header: schema.Header,
        write: Callable[[Record], None],
        display: Display,
        clock: Clock,
    ) -> None:
        """`clock` must have the same origin as the events' times."""
        self._label, self._policy, self._header = label, policy, header
        self._write, self._display = write, display
        self._clock, self._awake = clock, AwakeClock(clock)
        self._named: dict[str, Measurement] = {}
        self._numbered: dict[int, dict[int, Measurement]] = {}  # by rank, and the loader's number
        self._latest: Measurement | None = None  # the last to get an event
        self._shared_readings: list[schema.Reading] = []  # of the command, not one of its loaders
        self._ends: dict[int, events.End] = {}
        self._pulses: dict[int, events.Pulse] = {}
        self._last_moving_s = 0.0
        self._first_fault_s: float | None = None
        self._counting_since_s: float | None = None

    def follow(self, nodes: Sequence[Node]) -> Outcome:
        """Poll the nodes until the trial ends, and return its outcome. Always close them."""
        next_review_s = 0.0
        try:
            while (end := self._ending()) is None:
                for nth, node in enumerate(nodes):
                    self._handle(nth, node.poll())
                if (now_s := self._clock.now_s()) >= next_review_s:
                    self._review(nodes, now_s)
                    cost_s = self._clock.now_s() - now_s
                    next_review_s = now_s + max(REVIEW_S, cost_s / REVIEW_BUDGET)
                if not self._ending():
                    self._clock.sleep(POLL_S)
        finally:
            last_events = [node.close() for node in nodes]
        for nth, heard in enumerate(last_events):
            self._handle(nth, heard)
        return self._outcome(end)

    def _outcome(self, end: events.End) -> Outcome:
        measurements = [each for each in self._named.values() if each.tallies]
        if not self._policy.drives_loaders:
            used = (each for each in measurements if each.batches or each.is_stalled)
            measurements = sorted(used, key=lambda each: -each.active_s)
        # After a hang, the wait for the processes' stacks would pass for a pause.
        has_hung = any(each["status"] == "hung" for each in self._ends.values())
        notes = [] if has_hung else self._awake.notes()
        results = {}
        for measurement in measurements:
            for note in notes:
                measurement.write(note)
            reason = end.get("stop_reason") or measurement.stop_reason(end["status"])
            results[measurement.name] = measurement.conclude(
                reason, self._header, self._shared_readings
            )
        is_empty = bool(results) and not any(each["batches"] for each in results.values())
        if is_empty and end["status"] == "ok" and self._policy.drives_loaders:
            return Outcome("failed", NO_BATCHES, is_config=True, results=results)
        is_config, is_stuck = end.get("is_config", False), end.get("is_stuck", False)
        return Outcome(end["status"], end["error"], is_config, results, is_stuck)

    def _ending(self) -> events.End | None:
        """Return how the trial has ended, or None. One rank's fault ends it on all ranks."""
        now_s, ranks = self._awake.now_s(), self._policy.ranks or 1
        if faults := [end for end in self._ends.values() if end["status"] != "ok"]:
            self._first_fault_s = self._first_fault_s or now_s
            cause = min(faults, key=_is_consequence)
            if _is_consequence(cause) and now_s < self._first_fault_s + CAUSE_PATIENCE_S:
                return None
            if ranks > 1 and cause["error"]:
                return cause | {"error": f"Rank {cause['rank']}: {cause['error']}"}
            return cause
        if len(self._ends) == ranks:
            return self._ends[0]
        if interrupts.is_pending():
            return {"event": "end", "status": "interrupted", "error": None}
        if not (self._pulses and all(pulse["all_waiting"] for pulse in self._pulses.values())):
            self._last_moving_s = now_s
        if now_s > self._last_moving_s + self._policy.measure.startup_limit:
            return {"event": "end", "status": "hung", "error": DEADLOCK}
        return None

    def _handle(self, node: int, heard: list[events.Event]) -> None:
        # A worker's events can be read before those of the main process that announce its loader.
        for event in heard:
            if event["event"] == "loader":
                own = self._numbered.setdefault(event["rank"], {})
                own[event["loader"]] = self._measurement(event["name"])
        for event in heard:
            if event["event"] == "pulse":
                self._pulses[node] = event
            elif event["event"] == "end":
                self._ends[event["rank"]] = event
            elif event["event"] == "output":
                self._display.relay(event["lines"])
            elif event["event"] == "remark":
                self._display.remark(event["message"])
            elif event["event"] == "reading":
                self._keep_reading(event)
            elif event["event"] == "record":
                record = event["record"]
                self._write(labelled(record, rank=event["rank"]) if "rank" in event else record)
            elif event["event"] == "stall" and self._latest:
                self._latest.write(event["record"])
            elif events.is_of_a_loader(event):
                self._pass_on(event)

    def _pass_on(self, event: events.FromLoop | events.FromProbe) -> None:
        if measurement := self._numbered.get(event["rank"], {}).get(event["loader"]):
            measurement.handle(event)
            self._latest = measurement

    def _keep_reading(self, event: events.Reading) -> None:
        if event["name"] is None:
            self._shared_readings.append(event["record"])
            self._write(event["record"])
        else:
            self._measurement(event["name"]).write(event["record"])

    def _measurement(self, name: str) -> Measurement:
        if name not in self._named:
            self._named[name] = Measurement(name, self._policy, self._write)
        return self._named[name]

    def _review(self, nodes: Sequence[Node], now_s: float) -> None:
        running = [each for each in self._named.values() if each.tallies]
        if self._policy.drives_loaders:
            running = running[-1:]
        for measurement in running:
            measurement.review(now_s)
        is_time_up = self._is_time_up()
        orders = [_orders(rank, own, running, is_time_up) for rank, own in self._numbered.items()]
        for node in nodes:
            node.tell(orders)
        current = self._latest if self._latest in running else next(iter(running), None)
        progress = replace(
            _progress(self._label, current, self._pulses.values(), now_s),
            loaders={each.name: each.counts for each in running},
            interims=lambda: [each.interim(now_s) for each in running],
        )
        self._display.show(progress)

    def _is_time_up(self) -> bool:
        now_s, policy = self._awake.now_s(), self._policy
        if policy.awaited in self._named and self._named[policy.awaited].is_stopped:
            return True
        tallies = (tally for each in self._named.values() for tally in each.tallies.values())
        if self._counting_since_s is None and any(t.batches > policy.skip for t in tallies):
            self._counting_since_s = now_s
        if policy.stop_after_s is None or self._counting_since_s is None:
            return False
        taken_s = now_s - self._counting_since_s
        if taken_s < policy.stop_after_s or not policy.wanted_batches:
            return taken_s >= policy.stop_after_s
        tallies = (tally for each in self._named.values() for tally in each.tallies.values())
        return taken_s >= MOST_OVERTIME * policy.stop_after_s or any(
            (overtime := tally.active_s / policy.stop_after_s) >= 1
            and tally.batches * overtime >= policy.wanted_batches
            for tally in tallies
            if tally.is_training and tally.estimate().rate
        )


def _orders(
    rank: int, own: dict[int, Measurement], running: list[Measurement], is_time_up: bool
) -> events.Orders:
    """Return which loaders a rank should stop and sample. They count from 1, with 0 for none."""
    stopped = (number + 1 for number, each in own.items() if each.is_stopped or is_time_up)
    sampling = (number + 1 for number, each in own.items() if each.is_sampling and each in running)
    return {"rank": rank, "stopped": max(stopped, default=0), "sampling": next(sampling, 0)}


def _progress(
    label: str, current: Measurement | None, pulses: Collection[events.Pulse], now_s: float
) -> Progress:
    phase = next((pulse["phase"] for pulse in pulses if pulse["phase"]), None)
    tallies = list(current.tallies.values()) if current else []
    is_sampling = current and current.is_sampling
    decision = current.decision if current else Decision(None)
    return Progress(
        label=label,
        activity=phase or ("sampling lines" if is_sampling else decision.activity),
        elapsed_s=now_s,
        remaining_s=decision.remaining_s,
        silence_s=max((pulse["silence_s"] for pulse in pulses), default=0.0),
        batches=sum(tally.batches for tally in tallies),
        samples_per_s=sum(tally.estimate().rate or 0 for tally in tallies) or None,
        memory_bytes=sum(pulse["memory_bytes"] or 0 for pulse in pulses) or None,
    )


def _is_consequence(end: events.End) -> bool:
    """Return whether a rank only failed because it lost, or waited in vain for, another."""
    return bool(end.get("is_waiting") or LOST_PEER.search(first_line(end["error"])))
