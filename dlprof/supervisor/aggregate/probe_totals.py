"""Adds up what the probes in a loader's workers report, over all its ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

from dlprof.records import ratio, schema
from dlprof.supervisor.aggregate.code_totals import (
    HelperTotals,
    LoopTotals,
    PathTotals,
    SampledStage,
    SamplerTotals,
)
from dlprof.wire import events

HOT_LINES_KEPT = 20
SLOW_SAMPLES_KEPT = 10
MAX_STAGES = 500
MOST_LATER_PRINTS = 16_384
EPOCHS_KEPT = 3
MAX_CLUES = 128
FEWEST_TIMES, MOST_TIMES = 50, 20_000
OTHER = ("other",)


@dataclass
class _StageSums:
    wall: int = 0
    cpu: int = 0
    calls: float = 0


@dataclass
class _PerSample(SampledStage):
    calls: float = 0


def _add_sampled(
    stages: dict[tuple[str, ...], _PerSample], sampled: dict[str, SampledStage], scale: float
) -> None:
    for name, each in sorted(sampled.items(), key=lambda item: -item[1].wall_s):
        cpu_s = None if each.cpu_s is None else each.cpu_s * scale
        stages.setdefault((name,), _PerSample()).add(each.wall_s * scale, cpu_s)


@dataclass
class _Timed:
    """Sums over the batches whose stages were timed."""

    stages: dict[tuple[str, ...], _StageSums] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def amounts(self) -> events.Amounts:
        """The counts, typed. One that no batch reported reads as 0, but `get` gives None."""
        return cast(events.Amounts, self.counts)

    def add(self, event: events.Stages) -> None:
        for path, wall, cpu, calls in event["stages"]:
            if tuple(path) in self.stages or len(self.stages) < MAX_STAGES:
                sums = self.stages.setdefault(tuple(path), _StageSums())
                sums.wall += wall
                sums.cpu += cpu
                sums.calls += calls
        self.counts.update(event["amounts"])


class ProbeTotals:
    """Turns one loader's probe events into records of its stages, hot lines and slow samples."""

    def __init__(self) -> None:
        self._first, self._later = _Timed(), _Timed()
        self._sent_batches = self._sending = 0
        self._slowest: dict[int | str, schema.SlowSample] = {}
        # Seconds by file, line, function and source, and then by what was called there.
        self._lines: dict[tuple[str, int, str, str], dict[str | None, float]] = defaultdict(dict)
        # By rank and worker, and then by process and epoch.
        self._epochs: dict[tuple[int, int], dict[tuple[int, int], schema.Fingerprint]] = {}
        self._later_prints = 0
        self._generators: dict[tuple[int, int], list[schema.GeneratorState]] = {}
        self._pickled: schema.Pickled | None = None
        self._loop, self._paths, self._sampler = LoopTotals(), PathTotals(), SamplerTotals()
        self._clues: dict[tuple[str, str], schema.Clue] = {}
        self._kept: schema.Kept | None = None
        self._sample_times: list[int] = []
        self._helped: dict[str, SampledStage] = defaultdict(SampledStage)
        self.crew = HelperTotals()
        self.sampled_s = self._workers_sampled_s = 0.0

    def handle(self, event: events.FromProbe) -> None:
        match event["event"]:
            case "stages":
                (self._first if event["is_first"] else self._later).add(event)
            case "sent":
                self._sent_batches += 1
                self._sending += event["took"]
            case "slow_sample":
                self._add_sample({"kind": "slow_sample", "rank": event["rank"], **event["sample"]})
            case "lines":
                self._paths.add_paths(event["work"], event["paths"])
                if event["work"] == "making":
                    self._workers_sampled_s += self._add_lines(event)
                    for name, wall_s, cpu_s in event["helped"]:
                        self._helped[name].add(wall_s, cpu_s)
            case "traced":
                self._paths.add_trace(event)
            case "sample_times":
                self._sample_times += event["took"][: max(0, MOST_TIMES - len(self._sample_times))]
            case "sampler_started":
                self._sampler.add_start(event)
            case "drawn":
                self._sampler.add_batches(event)
            case "clues":
                for clue in event["all"]:
                    key = clue["remark"], clue["name"]
                    if key in self._clues or len(self._clues) < MAX_CLUES:
                        self._clues[key] = clue
            case "kept":
                self._kept = event["record"]
            case "has_helpers":
                self.crew.is_expected = True
            case "sampled":
                self._add_lines(event)
                self._paths.add_paths("making", event["paths"])
                self.crew.add(event)
            case "loop_lines":
                self._loop.add(event)
            case "pickle":
                self._pickled = self._pickled or event["pickled"]
            case "generators":
                self._generators.setdefault((event["rank"], event["worker"]), event["used"])
            case "fingerprints":
                self._add_fingerprints(event)

    @property
    def is_probed(self) -> bool:
        return bool(self._timed.stages) or self.crew.is_expected

    def records(self, is_final: bool = True) -> list[schema.Probed]:
        """Return records of all that is known so far. The bulky kinds come only if `is_final`."""
        if is_final:
            self._move_late_samples()
        found: list[schema.Probed] = [*self._stages(), *self._hot_lines(), *self._loop.records()]
        found += [*self._sampler.records(), *self._clues.values(), *filter(None, [self._kept])]
        if is_final:
            found += self._paths.records()
        if has_helpers := self.crew.samples and self.crew.stages:
            found.append(self.crew.record())
        if not self._timed.stages:
            return [*found, self.crew.effort()] if has_helpers else found
        found += sorted(self._slowest.values(), key=lambda each: -each["duration_s"])
        found += [self._handover(), self._effort()]
        if self._pickled:
            found.append({"kind": "pickle", **self._pickled})
        if is_final:
            found += [each for passes in self._epochs.values() for each in passes.values()]
            for (rank, worker), used in self._generators.items():
                for state in used:
                    found.append({"kind": "generator", "rank": rank, "worker": worker, **state})
        return found

    def _add_sample(self, sample: schema.SlowSample) -> None:
        earlier = self._slowest.get(sample["index"])
        if earlier is None or earlier["duration_s"] < sample["duration_s"]:
            self._slowest[sample["index"]] = sample
        if len(self._slowest) > SLOW_SAMPLES_KEPT:
            del self._slowest[min(self._slowest, key=lambda i: self._slowest[i]["duration_s"])]

    def _add_lines(self, event: events.Lines | events.HelperSamples) -> float:
        before = self.sampled_s
        for file, line, function, source, callee, seconds in event["lines"]:
            callees = self._lines[file, line, function, source]
            callees[callee] = callees.get(callee, 0.0) + seconds
            self.sampled_s += seconds
        return self.sampled_s - before

    def _move_late_samples(self) -> None:
        moved = self._paths.move_late_samples(sum(e.wall_s for e in self._per_sample().values()))
        for key in [key for key in self._lines if key[:2] in moved]:
            to = moved[key[:2]]
            callees = self._lines[to["file"], to["line"], to["function"], to["source"]]
            callees[None] = callees.get(None, 0.0) + sum(self._lines.pop(key).values())

    def _add_fingerprints(self, event: events.Fingerprints) -> None:
        passes = self._epochs.setdefault((event["rank"], event["worker"]), {})
        which = event["pid"], event["nth"]
        if event["are_later"]:
            if which in passes and self._later_prints < MOST_LATER_PRINTS:
                passes[which].setdefault("later", []).extend(event["samples"])
                self._later_prints += len(event["samples"])
        elif which in passes:
            passes[which]["samples"] += event["samples"]
            passes[which]["indices"] += event["indices"]
        elif len(passes) < EPOCHS_KEPT:
            passes[which] = {
                "kind": "fingerprint",
                "rank": event["rank"],
                "worker": event["worker"],
                "time_s": event["time_s"],
                "samples": event["samples"],
                "indices": event["indices"],
            }

    @property
    def _timed(self) -> _Timed:
        """The sums without workers' first batches, which pay for imports and caches, unless those
        are all that there is."""
        return self._later if self._later.stages else self._first

    def _per_sample(self) -> dict[tuple[str, ...], _PerSample]:
        """Return each stage's time per sample: the timed stages, and helpers' sampled ones."""
        samples = self._timed.amounts["samples"] or 1
        stages = {
            path: _PerSample(own.wall / samples / 1e9, own.cpu / samples / 1e9, own.calls / samples)
            for path, own in self._timed.stages.items()
        }
        if other := stages.get(OTHER):  # a worker's wait for its helpers was timed as "other"
            helped = {name: each for name, each in self._helped.items() if (name,) != OTHER}
            whole_s = sum(each.wall_s for each in stages.values())
            helped_s = sum(each.wall_s for each in helped.values())
            scale = min(whole_s / (self._workers_sampled_s or 1), other.wall_s / (helped_s or 1))
            other.wall_s = max(0.0, other.wall_s - helped_s * scale)
            _add_sampled(stages, helped, scale)
        if self.crew.samples:
            _add_sampled(stages, self.crew.stages, 1 / self.crew.samples)
        return stages

    def _stages(self) -> Iterator[schema.Stage]:
        stages = self._per_sample()
        whole = sum(each.wall_s for each in stages.values())
        order = {path: nth for nth, path in enumerate(stages)}

        def position(path: tuple[str, ...]) -> tuple[bool, bool, list[int]]:
            own = [order.get(path[: n + 1], 0) for n in range(len(path))]
            return path == OTHER, path == ("collate",), own

        for path in sorted(stages, key=position):
            own = stages[path]
            within = sum(each.wall_s for at, each in stages.items() if at[: len(path)] == path)
            yield {
                "kind": "stage",
                "name": path[-1],
                "parents": list(path[:-1]),
                "mean_s": own.wall_s,
                "cpu_s": own.cpu_s,
                "share": own.wall_s / whole,
                "inclusive_share": within / whole,
                "calls_per_sample": own.calls or None,
                "samples": self._timed.amounts["samples"] or self.crew.samples or 1,
            }

    def _hot_lines(self) -> Iterator[schema.HotLine]:
        hottest = sorted(self._lines.items(), key=lambda item: -sum(item[1].values()))
        for (file, line, function, source), callees in hottest[:HOT_LINES_KEPT]:
            yield {
                "kind": "hot_line",
                "file": file,
                "line": line,
                "function": function,
                "source": source,
                "calls": max(callees, key=lambda callee: callees[callee]),
                "share": sum(callees.values()) / self.sampled_s,
                "sampled_s": self.sampled_s,
            }

    def _handover(self) -> schema.Handover:
        """Return the workers' side of the handover. The windows hold the receiving side."""
        counts = self._timed.amounts
        handover: schema.Handover = {
            "kind": "handover",
            "receive_s": None,
            "pin_s": None,
            "queue_depth": None,
            "send_s": ratio(self._sending / 1e9, self._sent_batches),
            "batch_bytes": ratio(counts["bytes"], counts["weighed"]),
            "batch_shared_bytes": ratio(counts["shared_bytes"], counts["weighed"]),
            "batch_float_image_bytes": ratio(counts["float_bytes"], counts["weighed"]),
            "batch_storages": ratio(counts["storages"], counts["weighed"]),
        }
        if counts["unused_bytes"]:
            handover["batch_unused_bytes"] = counts["unused_bytes"] / counts["weighed"]
        if self.crew.is_expected and counts["weighed"]:
            handover["batch_samples"] = counts["samples"] / counts["weighed"]
        return handover

    def _effort(self) -> schema.Effort:
        counts = self._timed.amounts
        wall, samples = counts["wall"], counts["samples"]
        effort: schema.Effort = {
            "kind": "effort",
            "cpu_share": ratio(counts["cpu"], wall),
            "all_threads_cpu_share": ratio(counts["process"], wall),
            "queued_share": ratio(counts.get("queued"), wall),
            "gc_share": ratio(counts["cycle_gc"], counts["cycle_making"]),
            "batch_cpu_s": ratio(counts["cycle_cpu"] / 1e9, counts["cycle_batches"]),
            "read_bytes": ratio(counts.get("read"), samples),
            "storage_bytes": ratio(counts.get("storage"), samples),
            "decoded_pixels": ratio(counts["decoded"] or None, samples),
            "kept_pixels": ratio(counts["pixels"], samples),
            "kept_frames": ratio(counts["frames"], samples),
        }
        if counts["decoded_frames"]:
            effort["video"] = {
                "decoded_frames": counts["decoded_frames"] / samples,
                "converted_frames": counts["converted_frames"] / samples,
                "avoidable_frames": counts["avoidable_frames"] / samples,
                "blind_seeks": counts["blind_seeks"] / samples,
            }
        if requests := counts.get("requests"):
            effort["requests"] = requests / samples
            effort["fetched_bytes"] = counts["fetched"] / samples
            effort["latency_s"] = ratio(counts["latency"] / 1e9, counts["timed_requests"])
        if len(times := sorted(self._sample_times)) >= FEWEST_TIMES:
            effort["slowest_fifth_share"] = sum(times[-len(times) // 5 :]) / sum(times)
        return effort
