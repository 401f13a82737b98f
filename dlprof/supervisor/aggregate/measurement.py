"""The measurement of one loader over all ranks: when to sample lines, and when to stop."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from dlprof.analysis.conclusion import conclusion
from dlprof.analysis.stopping import Decision, decide
from dlprof.config.measure import EPOCHS_WITH_MEMORY, Measure
from dlprof.records import Record, select, total
from dlprof.supervisor.aggregate.probe_totals import ProbeTotals
from dlprof.supervisor.aggregate.tally import Tally
from dlprof.wire.journal import Event

# The line samplers run until they have this much of the workers' time, over at least two rounds.
SAMPLED_S = 1.0
SAMPLED_ROUNDS = 2
# They give up sooner where the workers mostly idle, and later where batches are slow.
BURST_S = 2.0
LONGEST_BURST_S = 10.0
# Workers that make only one batch an epoch are never sampled, and this many rounds show it.
FRUITLESS_ROUNDS = 4
# A run of fixed length that is too short to settle is sampled from this share of it on.
LATE = 0.75
# Interim records are this far apart, and at least this share of the time so far.
INTERIM_S, INTERIM_WIDENING = 4.0, 0.25
EPOCH_MEMORY = ("memory_bytes", "machine_used_bytes", "machine_total_bytes")


@dataclass(frozen=True)
class _Burst:
    began_s: float
    batches: int


class Measurement:
    def __init__(
        self, name: str, ranks: int, measure: Measure, write: Callable[[Record], None]
    ) -> None:
        self.name = name
        self.tallies: dict[int, Tally] = {}
        self.decision = Decision(None)  # the latest
        self.is_stopped = False
        self._ranks, self._measure, self._sink = ranks, measure, write
        self._records: list[Record] = []
        self._probes = ProbeTotals()
        self._epoch_usage: dict[str, Record] = {}  # by node, at the end of the latest epoch
        self._burst: _Burst | None = None
        self._wants_lines = measure.probes
        self._began_s = self._next_interim_s = 0.0

    @property
    def is_sampling(self) -> bool:
        return self._burst is not None

    @property
    def batches(self) -> int:
        return sum(tally.batches for tally in self.tallies.values())

    @property
    def expected_batches(self) -> int | None:
        """Known only for a run of so many epochs."""
        epochs = self._measure.epochs
        lengths = [min(filter(None, (t.length, t.cut)), default=0) for t in self.tallies.values()]
        return epochs * sum(lengths) if epochs and all(lengths) else None

    def write(self, kind: str, **values: Any) -> None:
        if kind == "usage" and values["moment"] == "epoch":
            self._epoch_usage[values["node"]] = values
        if kind == "epoch":
            is_read = values["epoch"] < EPOCHS_WITH_MEMORY and self._measure.epochs
            values |= {
                key: total(self._epoch_usage.values(), key) if is_read else None
                for key in EPOCH_MEMORY
            }
        if kind != "span" or self._measure.probes:
            record = {"kind": kind, "loader": self.name} | values
            self._records.append(record)
            self._sink(record)

    def write_notes(self, notes: Iterable[Record]) -> None:
        for note in notes:
            self.write("note", **note)

    def handle(self, event: Event) -> None:
        rank, handler = event["rank"], f"on_{event['event']}"
        if event["event"] == "loader":
            self.tallies[rank] = Tally(partial(self.write, rank=rank), event, 1 / self._ranks)
        elif hasattr(self._probes, handler):
            getattr(self._probes, handler)(event)
        elif rank in self.tallies:
            getattr(self.tallies[rank], handler)(event)

    def review(self, now_s: float) -> None:
        if not self.is_stopped and self.tallies:
            self._write_interim(now_s)
        # A rank may have no data at all, as with a stream that only one rank reads.
        tallies = [
            tally for tally in self.tallies.values() if tally.batches or not tally.is_finished
        ]
        has_started = len(self.tallies) == self._ranks and all(tally.batches for tally in tallies)
        if self.is_stopped or not (tallies and has_started):
            return
        if self._burst:
            self._review_burst(self._burst, now_s)
        else:
            running_s = now_s - max(tally.first_batch_at or 0.0 for tally in tallies)
            self.decision = self._decide(tallies, running_s)
            is_due = self.decision.reason or self._is_time_for_lines(tallies)
            if self._wants_lines and is_due and self._probes.is_probed:
                self._wants_lines, self._burst = False, _Burst(now_s, self.batches)
                self._set_aside("sampling")
        if self.decision.reason and not self._burst:
            self.is_stopped = True
            self._set_aside("tail")

    def finish(self, status: str, header: Record) -> Record | None:
        """Write the records that sum the loader up, and return its result."""
        return self.conclude(self._stop_reason(status), header) if self.tallies else None

    def conclude(self, stop_reason: str, header: Record) -> Record:
        for tally in self.tallies.values():
            tally.close()
        found = conclusion(self._records, self._probes.records(), stop_reason, header)
        for record in found:
            self.write(**record)
        return {key: value for key, value in select(found, "result")[0].items() if key != "kind"}

    def _decide(self, tallies: list[Tally], running_s: float) -> Decision:
        if self._measure.epochs is None:
            epochs = min(tally.complete_epochs for tally in tallies)
            return decide([tally.estimate() for tally in tallies], running_s, epochs, self._measure)
        expected = self.expected_batches
        return Decision(None, expected and running_s * max(0.0, expected / self.batches - 1))

    def _is_time_for_lines(self, tallies: list[Tally]) -> bool:
        if self._measure.epochs is None or not self._wants_lines:
            return False
        is_late = self.batches >= LATE * (self.expected_batches or float("inf"))
        settled = (tally.estimate() for tally in tallies)
        enough = self._measure.min_seconds
        return is_late or all(e.basis == "steady" and e.seconds >= enough for e in settled)

    def _review_burst(self, burst: _Burst, now_s: float) -> None:
        lasted, sampled = now_s - burst.began_s, self._probes.sampled_s
        rounds = (self.batches - burst.batches) / sum(
            t.windows.round for t in self.tallies.values()
        )
        has_had_its_chance = sampled > 0 or rounds >= FRUITLESS_ROUNDS
        is_enough = sampled >= SAMPLED_S or (lasted >= BURST_S and has_had_its_chance)
        if (is_enough and rounds >= SAMPLED_ROUNDS) or lasted >= LONGEST_BURST_S:
            self._burst = None
            self._set_aside(None)

    def _set_aside(self, phase: str | None) -> None:
        for tally in self.tallies.values():
            tally.windows.set_aside(phase)

    def _write_interim(self, now_s: float) -> None:
        """So that a forecast, or a run that is killed, has what the probes have seen."""
        if self._probes.is_probed and now_s >= self._next_interim_s:
            self._began_s = self._began_s or now_s
            self._next_interim_s = now_s + max(
                INTERIM_S, (now_s - self._began_s) * INTERIM_WIDENING
            )
            self.write(
                "interim", time_s=now_s, records=self._probes.records(with_fingerprints=False)
            )

    def _stop_reason(self, status: str) -> str:
        if not all(tally.is_finished for tally in self.tallies.values()):
            return status
        epochs = max(tally.complete_epochs for tally in self.tallies.values())
        return self.decision.reason or ("epochs" if epochs == self._measure.epochs else "exhausted")


class WatchedMeasurement(Measurement):
    """Of a loader in somebody's script. Its ranks show up one by one, and it is never stopped."""

    # Its lines are sampled once it has run for this long.
    SETTLING_S = 1.0

    def __init__(self, name: str, write: Callable[[Record], None], readings: list[Record]) -> None:
        """`readings` is the growing list of the whole command's memory records."""
        super().__init__(name, 1, Measure(), write)
        self._readings = readings
        self.last_active_at = 0.0

    @property
    def active_s(self) -> float:
        return sum(tally.active_s for tally in self.tallies.values())

    @property
    def is_stalled(self) -> bool:
        return bool(select(self._records, "stall"))

    def handle(self, event: Event) -> None:
        super().handle(event)
        self.last_active_at = perf_counter()
        self._ranks = max(1, len(self.tallies))

    def conclude(self, stop_reason: str, header: Record) -> Record:
        self._records += self._readings
        if steps := next(iter(self.tallies.values())).steps_s:
            self.write("steps", steps_s=list(steps))
        return super().conclude(stop_reason, header)

    def _decide(self, tallies: list[Tally], running_s: float) -> Decision:
        return Decision(None)

    def _is_time_for_lines(self, tallies: list[Tally]) -> bool:
        return all(t.active_s > self.SETTLING_S and not t.windows.is_warming_up for t in tallies)
