"""Adds up the stack samples and traced lines of workers, helper threads and the training loop."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dlprof.records import highest, known, ratio, schema, total
from dlprof.wire import events

PATHS_KEPT, LINES_KEPT, MAX_ENTRIES = 48, 48, 5000
# Fewer samples than this, or a smaller result, can be the same by chance.
ENOUGH_SAMPLES, SIGNIFICANT_BYTES = 3, 256
# A line has few distinct results if each recurs this often on average.
RECURRING = 6
# A traced line is kept if it reads or makes this much for a sample, runs this often, or is so slow.
NOTABLE_BYTES, NOTABLE_RUNS, NOTABLE_SHARE = 16 << 10, 2, 0.1
# A line is too quick for its samples if they come to this many times its traced time.
TOO_QUICK, LINES_BACK = 10, 8
# What a stream gives next is new data, even where it is alike.
STREAMS = re.compile(r"\.(readline|readinto|recv\w*)\(")
DRAWS = re.compile(r"rand|choice|\brng\b|\bnext\(")

Lines = tuple[tuple[str, int], ...]


def _lines(frames: Sequence[schema.Frame]) -> Lines:
    return tuple((frame["file"], frame["line"]) for frame in frames)


@dataclass
class _Path:
    frames: list[schema.Frame]
    insides: dict[str | None, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def seconds(self) -> float:
        return sum(self.insides.values())


class PathTotals:
    """Sums sampled call paths and traced lines into `call_path` and `traced_line` records."""

    def __init__(self) -> None:
        self._paths: dict[schema.Work, dict[object, _Path]] = defaultdict(dict)
        self._traced: dict[tuple[Lines, str | None], list[events.TracedCounts]] = defaultdict(list)
        self._traced_samples = 0

    def add_paths(self, work: schema.Work, paths: Sequence[events.SampledPath]) -> None:
        own = self._paths[work]
        for frames, inside, seconds in paths:
            key = _lines(frames), tuple(frame["calls"] for frame in frames)
            if key in own or len(own) < MAX_ENTRIES:
                own.setdefault(key, _Path(frames)).insides[inside] += seconds

    def add_trace(self, event: events.Traced) -> None:
        if len(self._traced) < MAX_ENTRIES:
            self._traced_samples += event["samples"]
            for line in event["lines"]:
                self._traced[_lines(line["frames"]), line["call"]].append(line)

    def move_late_samples(self, sample_s: float) -> dict[tuple[str, int], schema.Frame]:
        """Move stack samples that landed on a later line, and return the true line for each.

        Python hands the GIL over only at a call or a loop's end, so the time of an operator that
        holds it is sampled late.
        """
        paths, moved = self._paths["making"], {}
        whole_s = sum(path.seconds for path in paths.values())
        through: dict[Lines, list[_Path]] = defaultdict(list)
        for path in paths.values():
            for depth in range(len(path.frames)):
                through[_lines(path.frames[: depth + 1])].append(path)
        for lines, own in sorted(through.items(), key=lambda item: -len(item[0])):
            sampled_s = sample_s * sum(path.seconds for path in own) / whole_s
            if holder := self._holder(lines, sampled_s):
                moved[lines[-1]] = holder
                for path in own:
                    path.frames = [*path.frames[: len(lines) - 1], holder]
                    path.insides = defaultdict(float, {None: path.seconds})
        return moved

    def _holder(self, lines: Lines, sampled_s: float) -> schema.Frame | None:
        if (lines, None) not in self._traced or TOO_QUICK * self._traced_s(lines) > sampled_s:
            return None
        for _ in range(LINES_BACK):
            previous = self._traced[lines, None][0]["previous"]
            lines = (*lines[:-1], (lines[-1][0], previous or 0))
            if (lines, None) not in self._traced:
                break
            if self._traced_s(lines) >= sampled_s / 2:
                return self._traced[lines, None][0]["frames"][-1]
        return None

    def _traced_s(self, lines: Lines) -> float:
        took = sum(each["took"] for each in self._traced[lines, None])
        return took / max(1, self._traced_samples) / 1e9

    def records(self) -> list[schema.Probed]:
        paths = list(self._call_paths())
        sampled: dict[Lines, float] = defaultdict(float)
        for path in (each for each in paths if each["work"] == "making"):
            for depth in range(len(path["frames"])):
                sampled[_lines(path["frames"][: depth + 1])] += path["share"]

        def interest(line: schema.TracedLine) -> float:
            is_large = max(line["read_bytes"], line["made_bytes"]) >= NOTABLE_BYTES
            share = sampled[_lines(line["frames"])]
            is_slow = share >= NOTABLE_SHARE and line["call"] is None
            is_notable = is_large or is_slow or line["repeats"] or line["runs"] >= NOTABLE_RUNS
            is_handed_on = line["storage_bytes"] >= NOTABLE_BYTES or line["returns"]
            return is_handed_on or (share if is_notable else 0.0)

        traced = (self._traced_line(counts) for counts in self._traced.values())
        return [*paths, *sorted(filter(interest, traced), key=interest, reverse=True)[:LINES_KEPT]]

    def _call_paths(self) -> Iterator[schema.CallPath]:
        for work, paths in self._paths.items():
            whole_s = sum(path.seconds for path in paths.values())
            for path in sorted(paths.values(), key=lambda each: -each.seconds)[:PATHS_KEPT]:
                yield {
                    "kind": "call_path",
                    "work": work,
                    "frames": path.frames,
                    "inside": max(path.insides, key=path.insides.__getitem__),
                    "share": path.seconds / whole_s,
                    "sampled_s": whole_s,
                }

    def _varies_within(self, lines: Lines) -> bool:
        """Return whether code below `lines` varies or draws, so that equal arguments are not enough
        for an equal result."""
        for (inner, _), batches in self._traced.items():
            if len(inner) > len(lines) and inner[: len(lines)] == lines:
                results = {result for each in batches for result in known(each["results"])}
                if len(results) > 1 or DRAWS.search(batches[0]["frames"][-1]["source"]):
                    return True
        return False

    def _traced_line(self, batches: list[events.TracedCounts]) -> schema.TracedLine:
        samples, first = max(1, self._traced_samples), batches[0]
        repeats = None if STREAMS.search(first["frames"][-1]["source"]) else _repetition(batches)
        if repeats == "setup" and self._varies_within(_lines(first["frames"])):
            repeats = None
        line: schema.TracedLine = {
            "kind": "traced_line",
            "frames": first["frames"],
            "call": first["call"],
            "runs": sum(each["runs"] for each in batches) / samples,
            "read_bytes": sum(each["read"] for each in batches) / samples,
            "made_bytes": sum(each["made"] for each in batches) / samples,
            "storage_bytes": max(each["storage"] for each in batches),
            "compared": sum(len(each["results"]) for each in batches),
            "repeats": repeats,
            "returns": len(first["frames"]) == 1 and any(each["returns"] for each in batches),
        }
        if dtype := max(each["dtype"] for each in batches):
            line["dtype"] = dtype
        size, name = max(each["largest_input"] for each in batches)
        if size >= NOTABLE_BYTES:
            line["input_name"], line["input_bytes"] = name, size
        return line


def _repetition(batches: list[events.TracedCounts]) -> schema.Repetition | None:
    results = [result for each in batches for result in each["results"]]
    setups = {setup for each in batches for setup in each["setups"]}
    if len(results) < ENOUGH_SAMPLES:
        return None
    least_bytes = min(each["least_bytes"] for each in batches if each["results"])
    if (distinct := len(set(known(results)))) > 1:
        are_few = None not in results and distinct * RECURRING <= len(results)
        return "few_results" if are_few and least_bytes >= NOTABLE_BYTES else None
    has_same_inputs = len(setups) == 1 and None not in setups
    if None in results:
        return "setup" if has_same_inputs else None
    return "result" if has_same_inputs or least_bytes >= SIGNIFICANT_BYTES else None


class SamplerTotals:
    """Sums the time that the loader's sampler takes to start and to draw indices."""

    def __init__(self) -> None:
        self._starts = self._starting = self._batches = self._drawing = 0
        self._bytes: int | None = None
        self._lines: Counter[Lines] = Counter()
        self._frames: dict[Lines, schema.Frame] = {}

    def add_start(self, event: events.SamplerStarted) -> None:
        self._starts += 1
        self._starting += event["took"]
        self._bytes = highest([self._bytes, event["bytes"]])
        if frame := event["frame"]:
            self._lines[_lines([frame])] += 1
            self._frames[_lines([frame])] = frame

    def add_batches(self, event: events.IndicesDrawn) -> None:
        self._batches += event["n"]
        self._drawing += event["took"]

    def records(self) -> Iterator[schema.Sampler]:
        if self._starts:
            yield {
                "kind": "sampler",
                "starts": self._starts,
                "start_s": self._starting / self._starts / 1e9,
                "start_bytes": self._bytes,
                "batch_s": ratio(self._drawing / 1e9, self._batches),
                "frame": next((self._frames[key] for key, _ in self._lines.most_common(1)), None),
            }


# The times are divided by the samples that were delivered meanwhile, so a burst needs this many.
ENOUGH_S, ENOUGH_BATCHES = 1.5, 12


@dataclass
class SampledStage:
    wall_s: float = 0.0
    cpu_s: float | None = None

    def add(self, wall_s: float, cpu_s: float | None) -> None:
        self.wall_s += wall_s
        self.cpu_s = self.cpu_s if cpu_s is None else (self.cpu_s or 0.0) + cpu_s


class HelperTotals:
    """Sums the stack samples of a loader's helper threads and processes."""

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

    def add(self, event: events.HelperSamples) -> None:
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


LOOP_LINES_KEPT = 20


class LoopTotals:
    """Sums the stack samples of the training loop, by activity and line."""

    def __init__(self) -> None:
        self._seconds = self._blocked_s = 0.0
        self._batches = 0
        # Seconds by activity, file, line, function and source, and then by what was called there.
        self._lines: dict[
            tuple[schema.LoopActivity, str, int, str, str], dict[str | None, float]
        ] = defaultdict(lambda: defaultdict(float))

    def add(self, event: events.LoopLines) -> None:
        self._seconds += event["seconds"]
        self._batches += event["batches"]
        self._blocked_s += event["blocked_s"]
        for activity, lines in event["lines"].items():
            for file, line, function, source, callee, seconds in lines:
                self._lines[activity, file, line, function, source][callee] += seconds

    def records(self) -> list[schema.Probed]:
        if not self._batches or self._seconds <= 0:
            return []
        found: list[schema.Probed] = [
            {
                "kind": "loop",
                "sampled_s": self._seconds,
                "batch_s": self._seconds / self._batches,
                "data_work_s": self._per_batch("data_work") + self._per_batch("freeing"),
                "copy_s": self._per_batch("copy"),
                "waiting_s": self._per_batch("waiting"),
                "blocked_s": self._blocked_s / self._batches,
            }
        ]
        hottest = sorted(self._lines.items(), key=lambda item: -sum(item[1].values()))
        for (activity, file, line, function, source), callees in hottest[:LOOP_LINES_KEPT]:
            found.append(
                {
                    "kind": "loop_line",
                    "activity": activity,
                    "file": file,
                    "line": line,
                    "function": function,
                    "source": source,
                    "calls": max(callees, key=lambda callee: callees[callee]),
                    "mean_s": sum(callees.values()) / self._batches,
                    "share": min(1.0, sum(callees.values()) / self._seconds),
                }
            )
        return found

    def _per_batch(self, activity: schema.LoopActivity) -> float:
        own = (callees for place, callees in self._lines.items() if place[0] == activity)
        return sum(sum(callees.values()) for callees in own) / self._batches
