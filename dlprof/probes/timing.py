"""Times the stages of as many of a maker's batches as its budget pays for."""

from time import perf_counter_ns
from typing import Any

from dlprof.probes.calls import call_timer
from dlprof.probes.collector import collector
from dlprof.probes.effort import Effort
from dlprof.probes.guard import quietly
from dlprof.probes.slowdown import Slowed
from dlprof.probes.stages import Stopwatch, Timing, current
from dlprof.probes.structure import pictures, weigh
from dlprof.probes.transforms import Steps
from dlprof.wire import events
from dlprof.wire.journal import Journal

# Stages are timed on as many batches as this share of the worker's time pays for.
TIMING_BUDGET = 0.003
OPENING_CREDIT_NS = 2_000_000
# Twice what these take with warm caches, since real work leaves them cold.
STAGE_COST_NS = 6_000
EVENT_COST_NS = 1_500
COUNTERS_COST_NS = 40_000
COLD_EVENTS = 1_000  # any more are those of a hot loop, whose cost the next batch measures
# After this many calls have been told of, the rest of a batch's samples run undisturbed.
MOST_EVENTS = 10_000


class BatchTimer:
    def __init__(self, journal: Journal, loader: int) -> None:
        self._journal, self._loader = journal, loader
        self.effort = Effort()
        self.calls = call_timer()
        self._credit = OPENING_CREDIT_NS
        self._batches = self._samples = 0
        self._stopwatch = Stopwatch()
        self._part: Slowed | None = None  # the samples that were timed, if not all were
        self._awaiting: Slowed | None = None  # an earlier batch, which the next one corrects
        self.hears_calls = self._has_heard = False
        self.is_due = True  # the next batch is to be timed

    def start(self, steps: Steps | None) -> None:
        self._samples, self._part = 0, None
        self.effort.start()
        stopwatch = self._stopwatch = current.stopwatch = Stopwatch()
        self._has_heard = False
        if steps and not self._awaiting:
            self._has_heard = self.hears_calls = self.calls.start(stopwatch, steps)

    def end_sample(self) -> None:
        self.calls.settle()
        self._samples += 1
        if self.calls.slows_code and self.calls.events > MOST_EVENTS:
            self.stop()
            self._part = self._slowed(self._stopwatch.stop(), self._samples)

    def begin_collating(self) -> None:
        if self.hears_calls:
            self.calls.settle()
        if stopwatch := current.stopwatch:
            stopwatch.switch(stopwatch.root)  # a generator may be paused inside a stage
            stopwatch.enter("collate")

    def stop(self) -> None:
        """Whether the batch was made or not."""
        current.stopwatch = None
        if self.hears_calls:
            self.hears_calls = False
            self.calls.stop()

    def count(self, making: int, made: int) -> None:
        """Of every batch that was made, between these moments."""
        self._credit += int((made - making) * TIMING_BUDGET)
        has_collected = collector.moments and collector.moments[-1][1] > making
        self.effort.count(
            made - making, collector.nanoseconds_since(making) if has_collected else 0
        )
        self._batches += 1
        self.is_due = self.is_due or self._credit > 0

    def report(self, batch: Any, samples: int) -> None:
        began, pixels = perf_counter_ns(), self._stopwatch.pixels
        if self._part:
            measured, pixels = self._part.scaled_to(samples), pixels * samples // self._part.samples
        else:
            measured = self._stopwatch.stop()
        amounts = self.effort.stop()
        _, walls, cpus, calls = zip(*measured, strict=True)
        if (stages := self._settled(measured, samples)) is not None:
            amounts["samples"], amounts["decoded"] = samples, pixels
            amounts["wall"], amounts["cpu"] = sum(walls), sum(cpus)
            amounts.update(quietly(_weights, batch) or {})  # some tensors have no storage
            self._journal.send(
                {
                    "event": "stages",
                    "loader": self._loader,
                    "stages": stages,
                    "amounts": amounts,
                    "is_first": self._batches == 1,
                }
            )
        cost = sum(calls) * STAGE_COST_NS + COUNTERS_COST_NS
        if self._has_heard and self._batches > 1:  # the first finds its way, which is paid once
            cost += min(self.calls.events, COLD_EVENTS) * EVENT_COST_NS
        self._credit -= round(cost) + perf_counter_ns() - began
        # The first batch pays for imports and caches, so the second is always timed too.
        self.is_due = self._credit > 0 or self._batches < 2 or self._awaiting is not None

    def _settled(self, measured: list[Timing], samples: int) -> list[Timing] | None:
        """None for a batch that has to wait for the next."""
        earlier, self._awaiting = self._awaiting, None
        if earlier:
            stages = earlier.corrected(measured, samples)
            as_slowed = sum(each.cpu for each in earlier.stages)
            as_true = sum(each.cpu for each in stages) * earlier.samples // max(1, samples)
            self._credit -= max(0, as_slowed - as_true)
            return stages
        if self._has_heard and self.calls.slows_code and self._batches > 1 and samples:
            slowed = self._part or self._slowed(measured, samples)
            if self._part or slowed.is_notable:
                self._awaiting = slowed
                return None
        return measured

    def _slowed(self, stages: list[Timing], samples: int) -> Slowed:
        return Slowed(stages, self._stopwatch.transforms(), samples, self.calls.events)


def _weights(batch: Any) -> events.Amounts:
    weight, images = weigh(batch), pictures(batch)
    return {
        "weighed": 1,
        "bytes": weight.bytes,
        "storages": weight.storages,
        "shared_bytes": weight.shared_bytes,
        "unused_bytes": weight.unused_bytes,
        "frames": images.frames,
        "pixels": images.pixels,
        "float_bytes": images.float_bytes,
    }
