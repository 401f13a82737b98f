"""Chooses which loader settings to measure next, and judges them. It runs nothing itself."""

import math
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np

from dlprof.analysis.interval import half_width
from dlprof.analysis.model.predict import WORKER_COUNTS, LoaderModel, Prediction
from dlprof.analysis.views import View
from dlprof.records import measured, schema

# An epoch of a stream that never ended is taken to have this many batches.
ENDLESS_BATCHES = 1000
KEYS = {
    "workers": "loader.num_workers",
    "prefetch": "loader.prefetch_factor",
    "persistent": "loader.persistent_workers",
    "pinned": "loader.pin_memory",
    "method": "mp_context.method",
}


@dataclass(frozen=True)
class Candidate:
    """One combination of loader settings to try."""

    workers: int
    prefetch: int
    persistent: bool | None  # None for a loader that has no such setting
    pinned: bool | None
    method: str | None
    listed: tuple[tuple[str, Any], ...] = ()  # the user's own keys

    def changes(self, start: "Candidate") -> dict[str, Any]:
        """Return the overrides from `start`. Without workers, omit those that only affect them."""
        names = KEYS if self.workers else ("workers", "pinned")
        own = {KEYS[n]: getattr(self, n) for n in names if getattr(self, n) != getattr(start, n)}
        return own | dict(self.listed)

    def price(self, start: "Candidate") -> tuple[int, int, int]:
        return self.workers, self.workers * self.prefetch, len(self.changes(start))


@dataclass(frozen=True)
class EpochShape:
    """The samples in one rank's epoch, and the number of epochs."""

    samples: float
    count: int

    def seconds(
        self, rate: float, ahead: float, busy_share: float, first_s: float, restart_s: float
    ) -> float:
        """Return the mean time of an epoch. `ahead` samples are nearly made when the first batch
        comes, and so only need their steps."""
        body = max(self.samples - ahead, self.samples * busy_share) / rate
        return body + (first_s + (self.count - 1) * restart_s) / self.count


@dataclass(frozen=True)
class Observation:
    """What a trial measured for one candidate."""

    candidate: Candidate
    problem: str | None = None  # why it is ruled out
    has_hung: bool = False
    samples_per_s: float = 0.0  # steady, of one rank
    epoch_s: float = float("inf")
    noise: float = 0.0
    memory_bytes: int | None = None


def epoch_of(view: View, count: int) -> EpochShape:
    batches = view.epoch_batches or ENDLESS_BATCHES
    cut = view.config("measure").get("max_batches") or batches
    return EpochShape(view.batch_size * min(batches, cut), count)


def observe(candidate: Candidate, view: View, epoch: EpochShape) -> Observation:
    result = view.result
    rate = measured(result["samples_per_s"]) / result["ranks"]
    first_s, busy_share = measured(result["first_batch_s"]), 1 - measured(result["wait_share"])
    restarts = [each["first_batch_s"] for each in view.select(schema.Epoch) if each["epoch"]]
    keeps_workers = candidate.persistent or not candidate.workers
    restart_s = median(restarts or [(result["make_mean_s"] or 0.0) if keeps_workers else first_s])
    if result["basis"] == "epochs":  # the rate is already that of the later epochs, whole
        seconds = epoch.samples / rate + max(0.0, first_s - restart_s) / epoch.count
    else:
        ahead = max(1, candidate.workers) * view.batch_size
        seconds = epoch.seconds(rate, ahead, busy_share, first_s, restart_s)
    noise = half_width(result["samples_per_s"], result["samples_per_s_ci95"]) or 0.0
    return Observation(candidate, None, False, rate, seconds, noise, result["peak_memory_bytes"])


# Epoch times within this share of each other are equal; up to twice it, for noisy trials.
EQUAL = 0.025
# More workers that fall this far short of the model have met a limit that they share.
SHORTFALL = 0.8
# A smaller disagreement with the model is the trial's own noise.
TRUSTED = 0.04
PREFETCH_FACTORS = (2, 4, 8)


@dataclass(frozen=True)
class Limits:
    workers: range
    memory_bytes: float
    shared_bytes: float


class EpochEstimator:
    """Estimates each candidate's epoch time from the model, corrected by the trials so far."""

    def __init__(
        self, model: LoaderModel, epoch: EpochShape, limits: Limits, seen: list[Observation]
    ) -> None:
        """Keep `seen`, the observations on the same data, which the caller may add to."""
        self.model, self._epoch, self._limits, self._seen = model, epoch, limits, seen

    def favourite(self, like: Candidate, start: Candidate) -> Candidate | None:
        """Return the cheapest variant of `like` that should be as fast as any, or None."""
        expected = {
            each: self.epoch_s(each) for each in self._options(like) if self._may_work(each)
        }
        if not expected:
            return None
        good = (each for each in expected if expected[each] <= min(expected.values()) * (1 + EQUAL))
        return min(good, key=lambda each: each.price(start))

    def epoch_s(self, candidate: Candidate) -> float:
        measured = next((each for each in self._seen if each.candidate == candidate), None)
        if measured:
            return measured.epoch_s
        return self._modelled_s(candidate) * self._correction(candidate)

    def prediction(self, candidate: Candidate) -> Prediction:
        measured = self.model.measured
        return self.model.predict(
            replace(measured, workers=candidate.workers, prefetch=candidate.prefetch)
        )

    def _modelled_s(self, candidate: Candidate) -> float:
        prediction, size = self.prediction(candidate), self.model.measured.batch_size
        rate = prediction.samples_per_s / prediction.setting.ranks
        capped = min(rate, self._ceiling())
        keeps_workers = candidate.persistent or not candidate.workers
        restart_s = prediction.make_s if keeps_workers else prediction.first_batch_s
        busy_share = (1 - prediction.wait_share) * capped / rate
        ahead = max(1, candidate.workers) * size * capped / rate
        return self._epoch.seconds(capped, ahead, busy_share, prediction.first_batch_s, restart_s)

    def _ceiling(self) -> float:
        sound = [each for each in self._seen if each.samples_per_s and each.candidate.workers]
        for each in sound:
            expected = self.prediction(each.candidate).samples_per_s / self.model.measured.ranks
            if (
                each.candidate.workers > self.model.measured.workers
                and each.samples_per_s < SHORTFALL * expected
            ):
                return max(other.samples_per_s for other in sound)
        return math.inf

    def _correction(self, candidate: Candidate) -> float:
        """Return measured over modelled time, interpolated between the nearest measured worker
        counts. Zero workers are left out."""
        points = sorted(
            (
                math.log(each.candidate.workers),
                math.log(each.epoch_s / self._modelled_s(each.candidate)),
            )
            for each in self._seen
            if each.samples_per_s
            and each.candidate.workers
            and each.candidate.method == candidate.method
        )
        if not (points and candidate.workers):
            return 1.0
        counts, errors = zip(*points, strict=True)
        error = float(np.interp(math.log(candidate.workers), counts, errors))
        same = any(each.candidate.workers == candidate.workers for each in self._seen)
        return math.exp(error) if same or abs(error) > TRUSTED else 1.0

    def _options(self, like: Candidate) -> list[Candidate]:
        counts = [
            count
            for count in sorted({*WORKER_COUNTS, like.workers})
            if count in self._limits.workers
        ]
        factors = {like.prefetch, *PREFETCH_FACTORS}
        if not self._fits(like):
            factors.add(1)
        persistence: set[bool | None] = (
            {None} if like.persistent is None else {like.persistent, True}
        )
        options = [
            replace(like, workers=count, prefetch=factor, persistent=persistent)
            for count in counts
            if count
            for factor in sorted(factors)
            for persistent in sorted(persistence, key=bool)
        ]
        return [replace(like, workers=0), *options] if 0 in counts else options

    def _fits(self, candidate: Candidate) -> bool:
        setting, limits = self.prediction(candidate).setting, self._limits
        queued = setting.workers * setting.prefetch * setting.ranks * self.model.costs.batch_bytes
        memory = self.prediction(candidate).peak_memory_bytes or 0
        return memory <= limits.memory_bytes and queued <= limits.shared_bytes

    def _may_work(self, candidate: Candidate) -> bool:
        """Return whether `candidate` is worth a trial. A failure rules out all that ask for as
        much, and a hang may rule out its start method."""
        alike = [
            each
            for each in self._seen
            if each.candidate.method == candidate.method
            and bool(each.candidate.workers) == bool(candidate.workers)
        ]
        failures = [each for each in alike if each.problem]
        if failures == alike and any(each.has_hung for each in failures):
            return False
        if any(
            candidate.workers >= each.candidate.workers
            and candidate.prefetch >= each.candidate.prefetch
            for each in failures
        ):
            return False
        return self._fits(candidate) or any(each.candidate == candidate for each in self._seen)


def cheapest_of_the_best(seen: list[Observation], start: Candidate) -> Observation | None:
    sound = [each for each in seen if not each.problem]
    if not sound:
        return None
    best = min(sound, key=lambda each: each.epoch_s)
    limit = best.epoch_s * (1 + min(2 * EQUAL, max(EQUAL, best.noise)))
    equal = [each for each in sound if each.epoch_s <= limit]
    return min(equal, key=lambda each: (each.candidate != start, each.candidate.price(start)))
