"""Times the stages of a worker's batches, and measures what else the worker waited for."""

from collections import defaultdict, deque
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter_ns, process_time_ns
from typing import Any, Final

from torch.utils.data import get_worker_info

from dlprof.instrument.core.collector import collector
from dlprof.instrument.core.guard import quietly
from dlprof.instrument.core.stages import OTHER, Path, StageTiming, Stopwatch, current
from dlprof.instrument.objects.batches import count_images, weigh
from dlprof.instrument.objects.transforms import TransformIndex
from dlprof.instrument.worker.calls import call_timer
from dlprof.instrument.worker.requests import Request, listeners
from dlprof.system.procfs import ThreadCounter
from dlprof.wire import events
from dlprof.wire.journal import Journal

FROM_THE_SYSTEM: Final = ("queued", "read", "storage")
MOST_REQUESTS = 10_000

# In the main process only a batch's own requests count, and not a logger's. In a worker all do.
_batch_requests: ContextVar[deque[Request] | None] = ContextVar("requests", default=None)
_of_this_worker: deque[Request] = deque(maxlen=MOST_REQUESTS)


def _record_request(request: Request) -> None:
    heard = _batch_requests.get()
    (_of_this_worker if heard is None else heard).append(request)


listeners.append(_record_request)


def _totals(heard: deque[Request]) -> events.Amounts:
    if not (requests := list(heard)):
        return {}
    timed = [each for each in requests if each.latency is not None]
    return {
        "requests": sum(each.made for each in requests),
        "fetched": sum(each.size for each in requests),
        "timed_requests": sum(each.made for each in timed),
        "latency": sum(each.latency or 0 for each in timed),
    }


class ResourceMeter:
    """Measures a worker's other threads, waits for a core, reads, requests and garbage collection.

    Some counters are read around a timed batch. Those named `cycle_*` cover every batch since the
    last timed one, since a collection is rare, and sending goes on between batches.
    """

    def __init__(self) -> None:
        self._schedule, self._io = ThreadCounter("schedstat"), ThreadCounter("io")
        self._before: events.Amounts = {}
        self._requests = _of_this_worker if get_worker_info() else deque(maxlen=MOST_REQUESTS)
        self.begin_cycle()

    def begin_cycle(self, cpu: int | None = None) -> None:
        self._batches = self._making = self._collecting = 0
        self._cycle_cpu = cpu or process_time_ns()

    def count(self, making: int, collecting: int) -> None:
        self._batches += 1
        self._making += making
        self._collecting += collecting

    def start(self) -> None:
        self._before = self._read()
        self._requests.clear()
        _batch_requests.set(self._requests)
        self._before["process"] = process_time_ns()  # last, to leave the reading itself out

    def stop(self) -> events.Amounts:
        cpu, before, now = process_time_ns(), self._before, self._read()
        amounts: events.Amounts = {
            "process": cpu - before["process"],
            "cycle_cpu": cpu - self._cycle_cpu,
            "cycle_batches": self._batches,
            "cycle_making": self._making,
            "cycle_gc": self._collecting,
        }
        for key in FROM_THE_SYSTEM:
            if key in now and key in before:
                amounts[key] = now[key] - before[key]
        _batch_requests.set(None)
        amounts.update(_totals(self._requests))
        self.begin_cycle(cpu)
        return amounts

    def _read(self) -> events.Amounts:
        counters: events.Amounts = {}
        if schedule := self._schedule.read():
            counters["queued"] = int(schedule[1])
        if len(io := self._io.read()) > 9:
            counters["read"], counters["storage"] = int(io[1]), int(io[9])
        return counters


# Slowed code matters once it has this share of the batch's CPU time.
NOTABLE_SHARE = 0.1
# Two batches differ by this much anyway, so a smaller excess is put down to the slowing only as
# far as the number of call events can explain it.
USUAL_DIFFERENCE = 0.15
COLD_EVENT_NS = 5_000
# Not even a loop of nothing but calls runs more than this many times slower.
WORST_SLOWDOWN = 50


@dataclass(frozen=True)
class ProfiledStages:
    """The stages of some samples, as timed under a profile function, which can be corrected for it.

    It slows the code between the `transforms`, but not the transforms themselves. If that code is a
    notable part of the batch, the next batch runs without it, to show what the code really takes.
    """

    stages: list[StageTiming]
    transforms: set[Path]
    samples: int
    events: int = 0

    @property
    def is_notable(self) -> bool:
        slowed = sum(each.cpu for each in self.stages if self._was_slowed(each.path))
        return slowed > NOTABLE_SHARE * sum(each.cpu for each in self.stages)

    def scaled_to(self, samples: int) -> list[StageTiming]:
        factor = samples / self.samples
        return [
            StageTiming(path, round(wall * factor), round(cpu * factor), calls * factor)
            for path, wall, cpu, calls in self.stages
        ]

    def corrected(self, plain: list[StageTiming], samples: int) -> list[StageTiming]:
        """Return the stages without the profiling overhead, scaled to a batch of `samples`. `plain`
        is such a batch, timed without the profile function and so without transforms."""
        stages = self.scaled_to(samples)
        parts_of: dict[Path, list[StageTiming]] = defaultdict(list)
        for each in stages:
            parts_of[self._without_transforms(each.path)].append(each)
        corrected = {each.path: each for each in stages}
        explained = self.events * COLD_EVENT_NS * samples // self.samples
        for truth in plain:
            if truth.path in parts_of:
                corrected |= self._shrunk(parts_of[truth.path], truth.cpu, explained)
            else:  # such as collate, in a batch that was timed only in part
                corrected[truth.path] = truth
        return list(corrected.values())

    def _shrunk(
        self, parts: list[StageTiming], true_cpu: int, explained: int
    ) -> dict[Path, StageTiming]:
        slowed = [each for each in parts if self._was_slowed(each.path) and each.cpu]
        excess = sum(each.cpu for each in parts) - true_cpu
        if excess <= USUAL_DIFFERENCE * true_cpu:
            excess = min(excess, explained)
        if not slowed or excess <= 0:
            return {}
        share = min(excess / sum(each.cpu for each in slowed), 1 - 1 / WORST_SLOWDOWN)
        return {
            path: StageTiming(
                path, max(0, wall - round(cpu * share)), round(cpu * (1 - share)), calls
            )
            for path, wall, cpu, calls in slowed
        }

    def _was_slowed(self, path: Path) -> bool:
        holds_a_transform = any(
            each != path and each[: len(path)] == path for each in self.transforms
        )
        return path == (OTHER,) or holds_a_transform

    def _without_transforms(self, path: Path) -> Path:
        kept = [name for n, name in enumerate(path, start=1) if path[:n] not in self.transforms]
        return tuple(kept) or (OTHER,)


# Stages are timed on as many batches as this share of the worker's time pays for.
TIMING_BUDGET = 0.003
OPENING_CREDIT_NS = 2_000_000
# Twice what these take with warm caches, since real work leaves them cold.
STAGE_COST_NS = 6_000
EVENT_COST_NS = 1_500
COUNTERS_COST_NS = 40_000
COLD_EVENTS = 1_000  # any more are those of a hot loop, whose cost the next batch measures
# After this many call events, the rest of a batch's samples run undisturbed.
MOST_EVENTS = 10_000


class BatchTimer:
    """Times the stages of as many batches as `TIMING_BUDGET` allows, and reports them."""

    def __init__(self, journal: Journal, loader: int) -> None:
        self._journal, self._loader = journal, loader
        self.effort = ResourceMeter()
        self.calls = call_timer()
        self._credit = OPENING_CREDIT_NS
        self._batches = self._samples = 0
        self._stopwatch = Stopwatch()
        self._part: ProfiledStages | None = None  # the samples that were timed, if not all were
        self._awaiting: ProfiledStages | None = (
            None  # an earlier batch, which the next one corrects
        )
        self.hears_calls = self._has_heard = False
        self.is_due = True  # the next batch is to be timed

    def start(self, steps: TransformIndex | None) -> None:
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
        """Stop timing, whether the batch was made or failed."""
        current.stopwatch = None
        if self.hears_calls:
            self.hears_calls = False
            self.calls.stop()

    def count(self, making: int, made: int) -> None:
        """Count a batch, timed or not, that began at `making` and ended at `made`."""
        self._credit += int((made - making) * TIMING_BUDGET)
        has_collected = collector.moments and collector.moments[-1][1] > making
        self.effort.count(
            made - making, collector.nanoseconds_since(making) if has_collected else 0
        )
        self._batches += 1
        self.is_due = self.is_due or self._credit > 0

    def report(self, batch: Any, samples: int) -> None:
        began, stopwatch = perf_counter_ns(), self._stopwatch
        counts: Any = {"decoded": stopwatch.pixels, **stopwatch.frames}
        if self._part:
            measured = self._part.scaled_to(samples)
            counts = {key: count * samples // self._part.samples for key, count in counts.items()}
        else:
            measured = self._stopwatch.stop()
        amounts = self.effort.stop()
        _, walls, cpus, calls = zip(*measured, strict=True)
        if (stages := self._settled(measured, samples)) is not None:
            amounts.update(counts | {"samples": samples})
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
        if self._has_heard and self._batches > 1:  # the first batch explores, a cost paid only once
            cost += min(self.calls.events, COLD_EVENTS) * EVENT_COST_NS
        self._credit -= round(cost) + perf_counter_ns() - began
        # The first batch pays for imports and caches, so the second is always timed too.
        self.is_due = self._credit > 0 or self._batches < 2 or self._awaiting is not None

    def _settled(self, measured: list[StageTiming], samples: int) -> list[StageTiming] | None:
        """Return the stages to report, or None if the next batch must correct them first."""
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

    def _slowed(self, stages: list[StageTiming], samples: int) -> ProfiledStages:
        return ProfiledStages(stages, self._stopwatch.transforms(), samples, self.calls.events)


def _weights(batch: Any) -> events.Amounts:
    weight, images = weigh(batch), count_images(batch)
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
