"""Measures one loader over all its ranks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dlprof.analysis.conclusion import conclusion
from dlprof.analysis.steady import Decision, decide_pair_stop, decide_stop
from dlprof.config.sections import EPOCHS_WITH_MEMORY
from dlprof.records import Record, labelled, schema, select, total
from dlprof.records.progress import Counts
from dlprof.supervisor.aggregate.long_waits import LongWaits
from dlprof.supervisor.aggregate.probe_totals import ProbeTotals
from dlprof.supervisor.aggregate.tally import Tally
from dlprof.supervisor.aggregate.trend import Trend
from dlprof.supervisor.trial import Policy
from dlprof.wire import events

# The line samplers run until they have this much of the workers' time, over at least two rounds.
SAMPLED_S = 1.0
SAMPLED_ROUNDS = 2
# They give up sooner where the workers mostly idle, and later where batches are slow.
BURST_S = 2.0
LONGEST_BURST_S = 10.0
# Workers that make only one batch an epoch are never sampled, and this many rounds show it.
FRUITLESS_ROUNDS = 4
# A run of fixed length that is too short to settle is sampled from this share of it on.
LATE_SAMPLING_SHARE = 0.75
# Interim records are this far apart, and at least this share of the time so far.
INTERIM_S, INTERIM_WIDENING = 4.0, 0.25
# A loader that dlprof does not drive has its lines sampled once it has run for this long.
SETTLING_S = 1.0
# In a script's own process, sampling would cost more than a batch that is this quick to make.
TRIVIAL_S = 250e-6


@dataclass(frozen=True)
class _Burst:
    began_s: float
    batches: int


class Measurement:
    """Aggregates one loader's events, and decides when to sample its lines and when to stop."""

    def __init__(self, name: str, policy: Policy, write: Callable[[Record], None]) -> None:
        self.name = name
        self.tallies: dict[int, Tally] = {}
        self.decision = Decision(None)  # the latest
        self.is_stopped = False
        self._policy, self._measure, self._sink = policy, policy.measure, write
        self._records: list[Record] = []
        self._probes, self._trend, self._stalls = ProbeTotals(), Trend(), LongWaits(self.write)
        self._epoch_usage: dict[str, schema.Usage] = {}  # by node, at the end of the latest epoch
        self._burst: _Burst | None = None
        self._wants_lines = policy.measure.probes and policy.samples_lines
        self._began_s = self._next_interim_s = 0.0

    @property
    def is_sampling(self) -> bool:
        return self._burst is not None

    @property
    def batches(self) -> int:
        return sum(tally.batches for tally in self.tallies.values())

    @property
    def expected_batches(self) -> int | None:
        """The batches that all ranks will deliver. Known only with a fixed number of epochs."""
        epochs = self._measure.epochs
        lengths = [min(filter(None, (t.length, t.cut)), default=0) for t in self.tallies.values()]
        return epochs * sum(lengths) if epochs and all(lengths) else None

    @property
    def active_s(self) -> float:
        return sum(tally.active_s for tally in self.tallies.values())

    @property
    def counts(self) -> Counts:
        tallies = self.tallies.values()
        waiting_s, samples = sum(t.fetching_s for t in tallies), sum(t.samples for t in tallies)
        return Counts(self.batches, samples, waiting_s / len(tallies), self.active_s / len(tallies))

    @property
    def is_stalled(self) -> bool:
        return bool(select(self._records, schema.Stall))

    def write(self, record: Record) -> None:
        if record["kind"] == "span" and not self._measure.probes:
            return
        if record["kind"] == "usage" and record["moment"] == "epoch":
            self._epoch_usage[record["node"]] = record
        if record["kind"] == "epoch":
            self._add_memory(record)
        record = labelled(record, loader=self.name)
        self._records.append(record)
        self._sink(record)

    def handle(self, event: events.FromLoop | events.FromProbe) -> None:
        rank = event["rank"]
        self._trend.handle(event)
        self._stalls.handle(event)
        if events.is_from_probe(event):
            self._probes.handle(event)
        elif event["event"] == "loader":
            event["facts"]["warmup"] += self._policy.skip
            self.tallies[rank] = Tally(
                lambda record: self.write(labelled(record, rank=rank)),
                event,
                detail=1 / (self._policy.ranks or max(1, len(self.tallies))),
            )
        elif rank in self.tallies:
            self.tallies[rank].handle(event)

    def review(self, now_s: float) -> None:
        self._stalls.review()
        if not self.is_stopped and self.tallies:
            self._write_interim(now_s)
        # A rank may have no data at all, as with a stream that only one rank reads.
        tallies = [
            tally for tally in self.tallies.values() if tally.batches or not tally.is_finished
        ]
        are_all_here = self._policy.ranks in (None, len(self.tallies))
        has_started = are_all_here and all(tally.batches for tally in tallies)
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

    def stop_reason(self, status: schema.Status) -> str:
        if not all(tally.is_finished for tally in self.tallies.values()):
            return status
        epochs = max(tally.complete_epochs for tally in self.tallies.values())
        return self.decision.reason or ("epochs" if epochs == self._measure.epochs else "exhausted")

    def conclude(
        self, stop_reason: str, header: schema.Header, shared: Iterable[schema.Reading] = ()
    ) -> schema.Result:
        """Write the loader's summary records. `shared` are the readings of its whole command."""
        steps = next(iter(self.tallies.values())).steps_s
        if steps and not self._policy.drives_loaders:
            self.write({"kind": "steps", "steps_s": list(steps)})
        for tally in self.tallies.values():
            tally.close()
        probed = self._probed(is_final=True)
        found = conclusion([*self._records, *shared], probed, stop_reason, header)
        for record in found:
            self.write(record)
        return select(found, schema.Result)[0]

    def _add_memory(self, epoch: schema.Epoch) -> None:
        if self._measure.epochs and epoch["epoch"] < EPOCHS_WITH_MEMORY:
            nodes = self._epoch_usage.values()
            epoch["memory_bytes"] = total(node["memory_bytes"] for node in nodes)
            epoch["machine_used_bytes"] = total(node["machine_used_bytes"] for node in nodes)
            epoch["machine_total_bytes"] = total(node["machine_total_bytes"] for node in nodes)

    def _decide(self, tallies: list[Tally], running_s: float) -> Decision:
        if self.name == self._policy.awaited:
            first, estimates = tallies[0], [tally.estimate() for tally in tallies]
            return decide_pair_stop(estimates, first.ended_epochs, first.epoch_s, self._measure)
        if not self._policy.drives_loaders:
            return Decision(None)
        if self._measure.epochs is None:
            epochs = min(tally.complete_epochs for tally in tallies)
            return decide_stop(
                [tally.estimate() for tally in tallies], running_s, epochs, self._measure
            )
        expected = self.expected_batches
        return Decision(None, expected and running_s * max(0.0, expected / self.batches - 1))

    def _is_time_for_lines(self, tallies: list[Tally]) -> bool:
        if not self._policy.drives_loaders:
            has_settled = all(
                t.active_s > SETTLING_S and not t.windows.is_warming_up for t in tallies
            )
            return has_settled and any(
                t.has_workers or t.fetching_s > TRIVIAL_S * t.batches for t in tallies
            )
        if self._measure.epochs is None or not self._wants_lines:
            return False
        is_late = self.batches >= LATE_SAMPLING_SHARE * (self.expected_batches or float("inf"))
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
        if self._probes.crew.is_expected:
            is_enough = self._probes.crew.has_enough
        if (is_enough and rounds >= SAMPLED_ROUNDS) or lasted >= LONGEST_BURST_S:
            self._burst = None
            self._set_aside(None)

    def _set_aside(self, phase: schema.Phase | None) -> None:
        for tally in self.tallies.values():
            tally.windows.set_aside(phase)

    def _write_interim(self, now_s: float) -> None:
        """Write the probes' results so far, if due, for forecasts and in case of a kill."""
        if self._probes.is_probed and now_s >= self._next_interim_s:
            self._began_s = self._began_s or now_s
            self._next_interim_s = now_s + max(
                INTERIM_S, (now_s - self._began_s) * INTERIM_WIDENING
            )
            self.write(self.interim(now_s))

    def interim(self, now_s: float) -> schema.Interim:
        so_far = self._probed(is_final=False)
        return {"kind": "interim", "loader": self.name, "time_s": now_s, "records": so_far}

    def _probed(self, is_final: bool) -> list[schema.Probed]:
        return [*self._probes.records(is_final), *self._trend.records(), *self._stalls.records()]
