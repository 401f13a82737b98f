"""Compares two sets of fixes on one loader: their batches, and their speed."""

import math
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any, Literal, NamedTuple

from dlprof.analysis.blocks import BlockTime, block_time
from dlprof.analysis.pairs import Pair, SpeedupEstimate, TimedRun, estimate_speedup
from dlprof.analysis.sameness import values
from dlprof.analysis.sameness.positions import BatchComparison, compare_in_order
from dlprof.analysis.sameness.recorded import Judgement, LoaderRecording
from dlprof.fixes import dump_fix
from dlprof.fixes.base import Candidate, Fix, WatchedProfile
from dlprof.fixes.cache import REFILL_VARIABLE
from dlprof.records import known
from dlprof.storage.folders import SAMPLES_VARIABLE
from dlprof.system.machine import usable_memory
from dlprof.wire.questions import BlockOptions, ListedLoader, Question, Survey, TimedBlock
from dlprof.wire.recordings import read_recordings
from dlprof.workloads.fix.script import AskAgain, Script, TrialError
from dlprof.workloads.paired import Side, in_pairs


class Duration(NamedTuple):
    """How long a block warms up and is timed, unless its workers and their queue need longer."""

    warm_up_s: float
    timed_s: float


# New workers are about 15% slower for half a second. That hardly matters to the choice of a fix,
# but it would to the gain that is stated.
SCREENING, TRYING, CONFIRMING = Duration(0, 0.2), Duration(0, 0.5), Duration(0.5, 0.9)
FEWEST_BATCHES, FILLING_S = 6, 2.5
WARM_UP_ROUNDS, MOST_TRIES = 2, 4
NOT_REPEATING = (
    "the loader does not repeat itself under one seed, so its batches cannot be compared"
)

# A later epoch is timed only where there is a cache.
Epoch = Literal["first", "later"]


class Timing(NamedTuple):
    time: BlockTime
    worker_bytes: int
    busy_cores: float = 0.0  # of one rank


class Gain(NamedTuple):
    """How one set of fixes does against another, over all the epochs of a run."""

    estimate: SpeedupEstimate
    by_epoch: dict[Epoch, float]
    saved_bytes: int
    worker_bytes: int  # without the fix


def whole_run_s(first_s: float, later_s: float, epochs: int) -> float:
    """Return the mean time of a batch over a run, given that in its first and later epochs."""
    return (first_s + (epochs - 1) * later_s) / epochs


@dataclass
class LoaderTrials:
    """Times and records one of the script's loaders, with different sets of fixes."""

    script: Script
    loader: ListedLoader
    profile: WatchedProfile
    step_s: float  # which is a pause where the script's loop cannot be had
    patience_s: float
    watched_s: float | None = None  # the time of a batch, if the loader was watched
    caches: list[Candidate] = field(default_factory=list)
    has_paused: bool = False  # in place of the script's step, for some block

    def __post_init__(self) -> None:
        self._originals: dict[object, LoaderRecording] = {}
        self._latest: dict[tuple[str, Epoch], BlockTime] = {}  # by fixes
        self._expected_s: dict[tuple[str, Epoch], float] = {}  # of a batch, by fixes
        self._source_bytes = self._repeated = 0

    def survey(self) -> Survey:
        found: list[Survey] = self._ask("survey", [], {}, lambda: {"profile": self.profile})
        self._source_bytes = found[0]["source_bytes"]
        return found[0] | {"risk": next((each["risk"] for each in found if each["risk"]), None)}

    def workers(self, fixes: list[Fix]) -> int:
        return int(self._setting(fixes, "num_workers", self.loader["num_workers"]))

    def is_persistent(self, fixes: list[Fix]) -> bool:
        return bool(self._setting(fixes, "persistent_workers", self.loader["is_persistent"]))

    def _setting(self, fixes: list[Fix], name: str, own: Any) -> Any:
        return next((fix.settings()[name] for fix in fixes if name in fix.settings()), own)

    def latest(self, fixes: list[Fix], epoch: Epoch = "first") -> BlockTime:
        """Return the loop's latest time with `fixes`. Measure it if there is none."""
        return self._latest.get((repr(fixes), epoch)) or self.timing(fixes, epoch).time

    def batch_s(self, fixes: list[Fix], epoch: Epoch = "first") -> float:
        """Return the likely time of a batch, from the block that is most like it."""
        others = (s for (_, kind), s in reversed(self._expected_s.items()) if kind == epoch)
        similar_s = next(others, self.watched_s or math.inf)
        return self._expected_s.get((repr(fixes), epoch), similar_s)

    def timing(
        self,
        fixes: list[Fix],
        epoch: Epoch = "first",
        is_guarded: bool = True,
        is_confirming: bool = False,
    ) -> Timing:
        """Time one block in the script's loop."""
        duration = CONFIRMING if is_confirming else TRYING
        if epoch == "first" and any(map(self.fill_s, fixes)):
            timing = Timing(self._foreseen(fixes), 0)
        else:
            timing = self._block(fixes, epoch, duration, is_guarded, is_alone=False)
        self._latest[repr(fixes), epoch] = timing.time
        self._expected_s[repr(fixes), epoch] = timing.time.batch_s
        return timing

    def fill_s(self, fix: Fix) -> float | None:
        return next((each.fill_s for each in self.caches if each.fix == fix), None)

    def _foreseen(self, fixes: list[Fix]) -> BlockTime:
        """Return the time of a first epoch whose samples fill a cache for each other."""
        later, others = self.latest(fixes, "later"), [f for f in fixes if not self.fill_s(f)]
        cores = min(max(1, self.workers(fixes)), self.loader["fingerprint"]["cores"])
        added_s = sum(known(map(self.fill_s, fixes))) / cores
        if any(fix.warms_up for fix in others):
            added_s += max(0.0, self.latest(others).batch_s - self.latest(others, "later").batch_s)
        return later._replace(batch_s=later.batch_s + added_s)

    def alone_s(self, fixes: list[Fix], before: list[Fix], epoch: Epoch) -> float:
        """Return the time of a batch without any step, which no loop can beat."""
        usual = self.latest(before, epoch)
        self._expected_s.setdefault((repr(fixes), epoch), usual.batch_s)
        time = self._block(fixes, epoch, SCREENING, is_guarded=True, is_alone=True).time
        self._expected_s[repr(fixes), epoch] = max(time.batch_s, usual.step_s)
        return time.batch_s

    def _block(
        self, fixes: list[Fix], epoch: Epoch, duration: Duration, is_guarded: bool, is_alone: bool
    ) -> Timing:
        name, length, workers = self.loader["name"], self.loader["batches"], self.workers(fixes)
        rounds = duration.warm_up_s / self.batch_s(fixes, epoch) / workers if workers else 0
        warm_up = max(WARM_UP_ROUNDS, round(rounds)) * max(1, workers)
        batches, first_epoch = self._block_length(fixes, epoch, duration.timed_s, warm_up)
        if epoch == "later" and self.loader["is_stream"]:  # which cannot repeat its batches
            batches = min(batches, self._repeated_batches())
        caches = [each for each in self.caches if each.fix in fixes]
        cache = max(caches, key=lambda each: each.size_bytes or 0, default=None)
        size_bytes = cache.share * (cache.size_bytes or 0) if cache else self._source_bytes

        def options() -> BlockOptions:
            is_in_the_loop = not is_alone and self.script.is_in_the_loop_of(name)
            is_in_the_loop &= self.script.may_overrun or length is not None
            self.has_paused |= not (is_alone or is_in_the_loop)
            return {
                "batches": batches,
                "warm_up": warm_up,
                "first_epoch": first_epoch,
                "step_s": None if is_in_the_loop else 0.0 if is_alone else self.step_s,
                "is_guarded": is_guarded,
                "may_overrun": self.script.may_overrun,
                "gives_way_to": None if name == self.script.training else self.script.training,
                "cached_share": (cache.share if cache else 1.0) if epoch == "later" else None,
                "repeated": self._repeated_batches() if epoch == "later" else 0,
                "is_cold": epoch == "later" and size_bytes > usable_memory(),
            }

        variables = self._cache_variables(epoch, refills=epoch == "first")
        for _ in range(MOST_TRIES):
            blocks: list[TimedBlock] = self._ask("time", fixes, variables, options)
            times = known(
                block_time(e["rows"], warm_up, workers, length, self.step_s) for e in blocks
            )
            if len(times) == len(blocks):
                held = sum(each["worker_bytes"] for each in blocks)
                return Timing(max(times), held, fmean(each["busy_cores"] for each in blocks))
            batches *= 2
        raise TrialError("the script's epochs are too short to time")

    def _repeated_batches(self) -> int:
        """Return how many batches stand for a later epoch. So many that the loader as written
        gets none twice in a block, since a dataset may keep its latest samples."""
        if not self._repeated:
            fewest = FEWEST_BATCHES + (WARM_UP_ROUNDS + 1) * max(2, self.loader["num_workers"])
            self._repeated = max(fewest, round(FILLING_S / self.batch_s([]))) | 1
        return self._repeated

    def _block_length(
        self, fixes: list[Fix], epoch: Epoch, seconds: float, warm_up: int
    ) -> tuple[int, int | None]:
        """Return a block's batches, and those of its first epoch if that is to be cut short."""
        length, workers = self.loader["batches"], max(1, self.workers(fixes))
        ahead = self._setting(fixes, "prefetch_factor", self.loader["prefetch_factor"]) or 2
        wanted = max(FEWEST_BATCHES, workers * ahead, seconds / self.batch_s(fixes, epoch))
        timed = workers * math.ceil(wanted / workers)
        if length and length < warm_up + timed:  # whole epochs are timed, after one
            return length * (1 + max(1, round(timed / length))), None
        first_epoch = workers if length and self.is_persistent(fixes) else None
        return (first_epoch or 0) + warm_up + timed, first_epoch

    def gain(
        self,
        before: list[Fix],
        after: list[Fix],
        may_go_on: Callable[[SpeedupEstimate], bool],
        is_guarded: bool = True,
        is_confirming: bool = False,
    ) -> Gain:
        """Time blocks with either set of fixes in turns, while `may_go_on` with the answer."""
        has_a_cache = any(fix.warms_up for fix in before + after)
        epochs: tuple[Epoch, ...] = ("first", "later") if has_a_cache else ("first",)
        timings: dict[Side, list[dict[Epoch, Timing]]] = {"A": [], "B": []}
        runs: dict[Side, list[TimedRun]] = {"A": [], "B": []}

        def measure(side: Side, _pair: int) -> TimedRun:
            fixes, guards = (before, True) if side == "A" else (after, is_guarded)
            if is_confirming or not has_a_cache:
                own = {each: self.timing(fixes, each, guards, is_confirming) for each in epochs}
            else:  # a first epoch is slow to time, and counts for little, so once is enough
                first = timings[side][0]["first"] if timings[side] else None
                own = {"first": first or self._first_epoch(fixes, before, guards)}
                own["later"] = self.timing(fixes, "later", guards)
            timings[side].append(own)
            first_s, later_s = (own[each].time.batch_s for each in (epochs[0], epochs[-1]))
            runs[side].append(TimedRun(1 / whole_run_s(first_s, later_s, self.profile["epochs"])))
            return runs[side][-1]

        def is_open(_pairs: int) -> bool:
            pairs: list[Pair] = list(zip(runs["A"], runs["B"], strict=True))
            return may_go_on(estimate_speedup(pairs, is_last=True))

        *_, estimate = in_pairs(measure, is_open, is_enough=lambda _: False)
        by_epoch = {
            epoch: geometric_mean(
                a[epoch].time.batch_s / b[epoch].time.batch_s
                for a, b in zip(*timings.values(), strict=True)
            )
            for epoch in epochs
        }
        held = [round(fmean(e[epochs[-1]].worker_bytes for e in own)) for own in timings.values()]
        return Gain(estimate, by_epoch, held[0] - held[1], held[0])

    def _first_epoch(self, fixes: list[Fix], before: list[Fix], is_guarded: bool) -> Timing:
        """Time the first epoch with `fixes`, or reuse that of `before` for the same cache."""
        caches = [[fix for fix in each if fix.warms_up] for each in (fixes, before)]
        if caches[0] == caches[1]:
            return Timing(self.latest(before), 0)
        return self.timing(fixes, "first", is_guarded)

    def sameness(self, before: list[Fix], after: list[Fix]) -> Judgement:
        """Compare the batches, with the script's loop paused."""
        moves_samples = any(fix.moves_samples for fix in after if fix not in before)
        original, fixed, compared = self._compared(before, after, is_aligned=False)
        if is_aligned := moves_samples and bool(compared.mismatches):
            original, fixed, compared = self._compared(before, after, is_aligned)
        if piece := compared.opaque:
            reason = f"{piece.field} is of type {piece.type}, which cannot be compared"
            return Judgement("unknown", 0, reason)
        if len(list(fixed.spots())) != len(list(original.spots())):
            return Judgement("different", compared.samples, "it gives fewer batches")
        if not compared.mismatches:
            return Judgement("equivalent" if is_aligned else "identical", compared.samples)
        judgement = values.judge_values(original, fixed, compared)
        shutil.rmtree(fixed.folder)
        if judgement.sameness == "close":
            return judgement
        is_unsteady = compare_in_order(original, self._record(before, is_aligned, False)).mismatches
        return Judgement("unknown", 0, NOT_REPEATING) if is_unsteady else judgement

    def _compared(
        self, before: list[Fix], after: list[Fix], is_aligned: bool
    ) -> tuple[LoaderRecording, LoaderRecording, BatchComparison]:
        self.script.ask(self.question("list", []))  # so that the script is running
        if (key := (repr(before), is_aligned, self.script.starts)) not in self._originals:
            self._originals[key] = self._record(before, is_aligned, keeps_values=True)
        may_differ = any(fix.sameness == "close" for fix in after)
        if any(fix.warms_up for fix in after):  # fill the cache, so that hits are compared
            self._record(after, is_aligned, keeps_values=False)
        original, fixed = self._originals[key], self._record(after, is_aligned, may_differ)
        return original, fixed, compare_in_order(original, fixed)

    def _record(self, fixes: list[Fix], is_aligned: bool, keeps_values: bool) -> LoaderRecording:
        name, folder = self.loader["name"], Path(tempfile.mkdtemp(dir=self.script.folder))
        options = {"folder": str(folder), "is_aligned": is_aligned, "keeps_values": keeps_values}
        self._ask(
            "record", fixes, self._cache_variables("compared", refills=False), lambda: options
        )
        if not (recordings := read_recordings(folder).get(name)):
            raise TrialError("it gave no batch")
        facts: Any = {}  # a batch-by-batch comparison needs none
        return LoaderRecording(name, facts, recordings, folder)

    def resuming(self, fixes: list[Fix]) -> Question:
        """Return the question that lets the script finish its epoch with `fixes`."""
        return self.question("resume", fixes) | {"variables": self._cache_variables("first", True)}

    def question(self, task: Any, fixes: list[Fix]) -> Question:
        return {
            "task": task,
            "loader": self.loader["name"],
            "fixes": [dump_fix(fix.on_trial()) for fix in fixes],
            "patience_s": self.patience_s,
            "variables": {},
            "options": {},
        }

    def _ask(
        self, task: Any, fixes: list[Fix], variables: dict[str, str], options: Callable[[], Any]
    ) -> list[Any]:
        while True:
            with suppress(AskAgain):
                question = self.question(task, fixes)
                found = self.script.ask(question | {"variables": variables, "options": options()})
                if not (found or task == "record"):
                    raise TrialError("the script no longer has this loader")
                return found

    def _cache_variables(self, name: str, refills: bool) -> dict[str, str]:
        """Return environment variables that keep cached samples out of the user's own cache."""
        folder = self.script.folder / f"cache for {name}"
        return {SAMPLES_VARIABLE: str(folder), REFILL_VARIABLE: "1" * refills}
