"""Adds up what the probes in a loader's workers report, over all its ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dlprof.records import Record, ratio
from dlprof.wire.journal import Event

HOT_LINES_KEPT = 20
SLOW_SAMPLES_KEPT = 10
MAX_STAGES = 500
PASSES_KEPT = 3


@dataclass
class _Timed:
    """Sums over the batches whose stages were timed."""

    stages: dict[tuple[str, ...], list[int]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, event: Event) -> None:
        for path, *amounts in event["stages"]:
            if tuple(path) in self.stages or len(self.stages) < MAX_STAGES:
                sums = self.stages.get(tuple(path), [0, 0, 0])
                self.stages[tuple(path)] = [a + b for a, b in zip(sums, amounts, strict=True)]
        self.counts.update(event["amounts"], batches=1)


class ProbeTotals:
    def __init__(self) -> None:
        self._first, self._later = _Timed(), _Timed()
        self._sent: Counter[str] = Counter()
        self._slowest: dict[Any, Record] = {}
        self._lines: dict[tuple[Any, ...], dict[str | None, float]] = defaultdict(dict)
        self._passes: dict[tuple[int, int], dict[Any, Record]] = defaultdict(dict)
        self._generators: dict[tuple[int, int], list[Record]] = {}
        self._pickle: Record = {}
        self.sampled_s = 0.0

    def on_stages(self, event: Event) -> None:
        (self._first if event["is_first"] else self._later).add(event)

    def on_sent(self, event: Event) -> None:
        self._sent.update(batches=1, nanoseconds=event["took"])

    def on_slow_sample(self, event: Event) -> None:
        keys = ("rank", "worker", "index", "file", "duration_s", "first_in_worker")
        earlier = self._slowest.get(event["index"])
        if earlier is None or earlier["duration_s"] < event["duration_s"]:
            self._slowest[event["index"]] = {key: event[key] for key in keys}
        if len(self._slowest) > SLOW_SAMPLES_KEPT:
            del self._slowest[min(self._slowest, key=lambda i: self._slowest[i]["duration_s"])]

    def on_lines(self, event: Event) -> None:
        for *line, callee, seconds in event["lines"]:
            callees = self._lines[tuple(line)]
            callees[callee] = callees.get(callee, 0.0) + seconds
            self.sampled_s += seconds

    def on_pickle(self, event: Event) -> None:
        self._pickle = self._pickle or event["pickled"]

    def on_generators(self, event: Event) -> None:
        self._generators.setdefault((event["rank"], event["worker"]), event["used"])

    def on_fingerprints(self, event: Event) -> None:
        passes, nth = self._passes[event["rank"], event["worker"]], (event["pid"], event["nth"])
        if nth not in passes and len(passes) < PASSES_KEPT:
            passes[nth] = {key: event[key] for key in ("rank", "worker", "time_s")}
        for key in ("samples", "indices") if nth in passes else ():
            passes[nth][key] = passes[nth].get(key, []) + event[key]

    @property
    def is_probed(self) -> bool:
        return bool(self._timed.stages)

    def records(self, with_fingerprints: bool = True) -> list[Record]:
        """All that is known so far."""
        if not self.is_probed:
            return []
        kinds: dict[str, Iterable[Record]] = {
            "stage": self._stages(),
            "hot_line": self._hot_lines(),
            "slow_sample": sorted(self._slowest.values(), key=lambda each: -each["duration_s"]),
            "handover": [self._handover()],
            "effort": [self._effort()],
            "pickle": [self._pickle] if self._pickle else [],
        }
        if with_fingerprints:
            kinds["fingerprint"] = [p for each in self._passes.values() for p in each.values()]
            kinds["generator"] = [
                {"rank": rank, "worker": worker} | generator
                for (rank, worker), used in self._generators.items()
                for generator in used
            ]
        return [{"kind": kind} | record for kind, records in kinds.items() for record in records]

    @property
    def _timed(self) -> _Timed:
        """A worker's first batch pays for imports and caches, so it counts only if it is all."""
        return self._later if self._later.stages else self._first

    def _stages(self) -> Iterator[Record]:
        stages, samples = self._timed.stages, self._timed.counts["samples"] or 1
        whole = sum(wall for wall, _, _ in stages.values())
        order = {path: nth for nth, path in enumerate(stages)}

        def position(path: tuple[str, ...]) -> Any:
            is_last = path in (("collate",), ("other",))
            return is_last, [order.get(path[: n + 1], 0) for n in range(len(path))]

        for path in sorted(stages, key=position):
            wall, cpu, calls = stages[path]
            within = sum(sums[0] for other, sums in stages.items() if other[: len(path)] == path)
            yield {
                "name": path[-1],
                "parents": list(path[:-1]),
                "mean_s": wall / samples / 1e9,
                "cpu_s": cpu / samples / 1e9,
                "share": wall / whole,
                "inclusive_share": within / whole,
                "calls_per_sample": calls / samples if calls else None,
                "samples": samples,
            }

    def _hot_lines(self) -> Iterator[Record]:
        hottest = sorted(self._lines.items(), key=lambda item: -sum(item[1].values()))
        for (file, line, function, source), callees in hottest[:HOT_LINES_KEPT]:
            yield {
                "file": file,
                "line": line,
                "function": function,
                "source": source,
                "calls": max(callees, key=lambda callee: callees[callee]),
                "share": sum(callees.values()) / self.sampled_s,
                "sampled_s": self.sampled_s,
            }

    def _handover(self) -> Record:
        counts = self._timed.counts
        return {
            "send_s": ratio(self._sent["nanoseconds"] / 1e9, self._sent["batches"]),
            "batch_bytes": ratio(counts["bytes"], counts["weighed"]),
            "batch_shared_bytes": ratio(counts["shared_bytes"], counts["weighed"]),
            "batch_float_image_bytes": ratio(counts["float_bytes"], counts["weighed"]),
            "batch_storages": ratio(counts["storages"], counts["weighed"]),
        }

    def _effort(self) -> Record:
        """Shares are of the wall time in which batches were made; amounts are per sample."""
        counts = self._timed.counts
        wall, samples = counts["wall"], counts["samples"]
        return {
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
