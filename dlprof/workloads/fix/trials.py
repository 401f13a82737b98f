"""Compares two sets of fixes on one loader: their batches, and their speed."""

import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from dlprof.analysis.pairs import MARGIN, TimedRun
from dlprof.analysis.sameness import values
from dlprof.analysis.sameness.positions import BatchComparison, compare_in_order
from dlprof.analysis.sameness.recorded import Judgement, LoaderRecording
from dlprof.fixes.base import Fix, WatchedProfile
from dlprof.fixes.cache import REFILL_VARIABLE
from dlprof.storage.folders import SAMPLES_VARIABLE
from dlprof.wire.lab import ListedLoader, Survey, Timing
from dlprof.wire.recordings import read_recordings
from dlprof.workloads.fix.lab import Lab, LabError
from dlprof.workloads.paired import Side, in_pairs

TIMED_S = 0.6
# An epoch that is shorter than this is timed whole, with the start of its workers.
SHORT_EPOCH_S = 2.5
# Pairs go on while the gain is near MARGIN: up to this many, and for about this long.
MOST_PAIRS, COMPARISON_S, CLEAR_GAIN = 5, 10.0, 1.2
NOT_REPEATING = (
    "the loader does not repeat itself under one seed, so its batches cannot be compared"
)


class Step(NamedTuple):
    seconds: float
    busy_s: float  # the part of `seconds` spent on a core


class FixGain(NamedTuple):
    speedup: float
    saved_bytes: int
    worker_bytes: int  # without the fix


@dataclass
class LoaderTrials:
    """Times and records one loader in the lab process, with different sets of fixes."""

    lab: Lab
    loader: ListedLoader
    step: Step
    patience_s: float
    cached_shares: dict[str, float] = field(default_factory=dict)  # by the name of their fix

    def __post_init__(self) -> None:
        self._originals: dict[
            object, LoaderRecording
        ] = {}  # by their fixes, and whether they are aligned
        self._batches: int | None = None
        self._batch_s: dict[str, float] = {}  # by the fixes that it was timed with

    def survey(self, profile: WatchedProfile) -> Survey:
        found: Survey = self._ask("survey", [], {}, profile=profile)
        return found

    def has_short_epochs(self, fixes: list[Fix]) -> bool:
        batches, batch_s = self.loader["batches"], self._batch_s.get(repr(fixes))
        return bool(batches and batch_s and batches * batch_s < SHORT_EPOCH_S)

    def timing(self, fixes: list[Fix], whole_epochs: bool, is_first: bool = False) -> Timing:
        """Time the loader with `fixes`. With a cache, time a later epoch unless `is_first`."""
        cache = None if is_first else next((e for e in fixes if e.warms_up), None)
        timing: Timing = self._ask(
            "time",
            [fix.without_gpu("meta") for fix in fixes],
            cache_variables(self.lab.folder / ("later" if cache else "first"), refills=not cache),
            seconds=TIMED_S,
            step_s=self.step.seconds,
            busy_s=self.step.busy_s,
            whole_epochs=whole_epochs,
            is_first=is_first,
            cached_share=cache and self.cached_shares.get(cache.name, 1.0),
        )
        if not is_first:
            self._batch_s[repr(fixes)] = 1 / timing["batches_per_s"]
        return timing

    def gain(self, before: list[Fix], after: list[Fix], is_first: bool = False) -> FixGain:
        timings: dict[Side, list[Timing]] = {"A": [], "B": []}
        began, whole_epochs = time.monotonic(), self.has_short_epochs(before)

        def measure(side: Side, _pair: int) -> TimedRun:
            fixes = before if side == "A" else after
            timings[side].append(self.timing(fixes, whole_epochs, is_first))
            return TimedRun(timings[side][-1]["batches_per_s"])

        def may_go_on(pairs: int) -> bool:
            ratios = [
                b["batches_per_s"] / a["batches_per_s"]
                for a, b in zip(*timings.values(), strict=True)
            ]
            is_clear = min(ratios) > CLEAR_GAIN or max(ratios) < 1 + MARGIN / 2
            has_time = (time.monotonic() - began) * (pairs + 1) / pairs < COMPARISON_S
            if pairs == 1:
                return has_time or not is_clear
            return has_time and pairs < MOST_PAIRS and not is_clear

        *_, answer = in_pairs(measure, may_go_on)
        held = [round(fmean(each["worker_bytes"] for each in own)) for own in timings.values()]
        return FixGain(answer.speedup, held[0] - held[1], held[0])

    def sameness(self, before: list[Fix], after: list[Fix]) -> Judgement:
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
        if judgement.sameness == "close":
            return judgement
        is_unsteady = compare_in_order(original, self._record(before, is_aligned, False)).mismatches
        return Judgement("unknown", 0, NOT_REPEATING) if is_unsteady else judgement

    def _compared(
        self, before: list[Fix], after: list[Fix], is_aligned: bool
    ) -> tuple[LoaderRecording, LoaderRecording, BatchComparison]:
        if (key := (*before, is_aligned)) not in self._originals:
            self._originals[key] = self._record(before, is_aligned, keeps_values=True)
        may_differ = any(fix.sameness == "close" for fix in after)
        if any(fix.warms_up for fix in after):  # fill the cache, so that hits are compared
            self._record(after, is_aligned, keeps_values=False)
        original, fixed = self._originals[key], self._record(after, is_aligned, may_differ)
        return original, fixed, compare_in_order(original, fixed)

    def _record(self, fixes: list[Fix], is_aligned: bool, keeps_values: bool) -> LoaderRecording:
        name, folder = self.loader["name"], Path(tempfile.mkdtemp(dir=self.lab.folder))
        count = self._ask(
            "record",
            [fix.without_gpu("cpu") for fix in fixes],
            cache_variables(self.lab.folder / "recorded", refills=False),
            folder=str(folder),
            name=name,
            batches=self._batches,
            is_aligned=is_aligned,
            keeps_values=keeps_values,
        )
        if not count:
            raise LabError("it gave no batch")
        self._batches = self._batches or count
        facts: Any = {}  # a batch-by-batch comparison needs none
        return LoaderRecording(name, facts, read_recordings(folder)[name], folder)

    def _ask(self, task: Any, fixes: list[Fix], variables: dict[str, str], **options: Any) -> Any:
        return self.lab.ask(task, self.loader["name"], fixes, self.patience_s, variables, **options)


def cache_variables(folder: Path, refills: bool) -> dict[str, str]:
    """Return environment variables that cache samples in `folder`, not in the user's cache."""
    return {SAMPLES_VARIABLE: str(folder)} | ({REFILL_VARIABLE: "1"} if refills else {})
