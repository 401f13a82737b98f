"""Adds up the samples of a loader's crew, over its processes and ranks."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from dlprof.records import ratio, schema, total
from dlprof.wire import events

# The times are divided by the samples that were delivered meanwhile, so a burst needs this many.
ENOUGH_S, ENOUGH_BATCHES = 1.5, 12


@dataclass
class SampledStage:
    wall_s: float = 0.0
    cpu_s: float | None = None

    def add(self, wall_s: float, cpu_s: float | None) -> None:
        self.wall_s += wall_s
        self.cpu_s = self.cpu_s if cpu_s is None else (self.cpu_s or 0.0) + cpu_s


class CrewTotals:
    def __init__(self) -> None:
        self.is_expected = False
        self.stages: dict[str, SampledStage] = defaultdict(SampledStage)
        self.samples = 0
        self._batches: Counter[int] = Counter()  # by rank
        self._seconds = self._fetching_s = self._own_s = self._gc_s = self._gil_s = 0.0
        self._queued_s: float | None = None
        self._threads_busy_s: dict[int, float] = defaultdict(float)
        self._processes_busy_s: dict[int, float] = defaultdict(float)

    @property
    def has_enough(self) -> bool:
        ranks = max(1, len(self._batches))
        return self._seconds >= ENOUGH_S * ranks and self._batches.total() >= ENOUGH_BATCHES * ranks

    def add(self, event: events.Sampled) -> None:
        for name, wall_s, cpu_s in event["stages"]:
            self.stages[name].add(wall_s, cpu_s)
        self._gc_s += event["gc_s"]
        if event["queued_s"] is not None:
            self._queued_s = (self._queued_s or 0.0) + event["queued_s"]
        if event["worker"] is not None:
            self._processes_busy_s[event["worker"]] += sum(event["busy_s"][:1])
            return
        self.samples += event["samples"]
        self._batches[event["rank"]] += event["batches"]
        self._seconds += event["seconds"]
        self._fetching_s += event["fetching_s"]
        self._own_s += event["own_s"]
        self._gil_s += event["gil_share"] * event["seconds"]
        for nth, seconds in enumerate(event["busy_s"]):
            self._threads_busy_s[nth] += seconds

    def record(self) -> schema.Crew:
        busy_s = self._processes_busy_s or self._threads_busy_s
        return {
            "kind": "crew",
            "sampled_s": self._seconds,
            "fetching_s": self._fetching_s / self.samples,
            "own_s": self._own_s / self.samples,
            "busy_s": [busy_s.get(n, 0) / self.samples for n in range(max(busy_s, default=-1) + 1)],
            "gil_share": self._gil_s / self._seconds,
            "cores": ratio(total(each.cpu_s for each in self.stages.values()), self._seconds),
        }

    def effort(self) -> schema.Effort:
        wall_s = sum(stage.wall_s for stage in self.stages.values())
        cpu_s = total(stage.cpu_s for stage in self.stages.values())
        return {
            "kind": "effort",
            "cpu_share": ratio(cpu_s, wall_s),
            "all_threads_cpu_share": ratio(cpu_s, wall_s),
            "queued_share": ratio(self._queued_s, wall_s),
            "gc_share": ratio(self._gc_s, wall_s),
            "batch_cpu_s": ratio(cpu_s, self._batches.total()),
            "read_bytes": None,
            "storage_bytes": None,
            "decoded_pixels": None,
            "kept_pixels": None,
            "kept_frames": None,
        }
