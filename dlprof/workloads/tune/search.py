"""Chooses which loader settings are measured, and in what order."""

import math
import multiprocessing
from dataclasses import replace
from typing import Any

from dlprof.analysis.model.costs import costs_of
from dlprof.analysis.model.predict import LoaderModel
from dlprof.analysis.tuning import (
    EQUAL,
    Candidate,
    EpochEstimator,
    Limits,
    Observation,
    cheapest_of_the_best,
)
from dlprof.analysis.views import View
from dlprof.config.options import flattened
from dlprof.config.script import is_from_script
from dlprof.workloads.tune.bench import Bench
from dlprof.workloads.tune.recommend import FEWEST_PAIRS

MAX_STEPS = 6
MOST_WORKERS, WORKERS_A_CORE = 32, 2
# The share of the machine's memory, and of its shared memory, that a candidate may fill.
MEMORY_SHARE = 0.8
# The model is least sure of a loader without workers, so that is tried if it looks this close,
# or if the hand-over, whose whole cost the probes cannot see, takes this share of a batch's making.
WORTH_TRYING, COSTLY_HANDOVER = 1.4, 0.3


class Search:
    """Measures the candidates that the loader model favours, and returns the best."""

    def __init__(self, bench: Bench, listed: dict[str, list[Any]]) -> None:
        self._bench, self._listed = bench, listed
        self._seen: dict[Any, list[Observation]] = {}  # by the values of the listed keys
        self._guides: dict[Any, EpochEstimator] = {}

    def run(self) -> Observation | None:
        bench = self._bench
        like = bench.start
        self._try(like, probes=True)
        if not bench.first and like.workers and 0 in self._limits().workers:
            self._try(replace(like, workers=0), probes=True)
        if not bench.first:
            return None
        like = self._choose_listed(like)
        self._climb(like)
        self._try_other_methods(like)
        self._try_no_workers(like)
        best = self.best()
        if (
            best
            and best.candidate.pinned is not None
            and "cuda" in (bench.first.loader.get("device") or "")
        ):
            self._try(replace(best.candidate, pinned=not best.candidate.pinned))
        return self.best()

    def best(self) -> Observation | None:
        return cheapest_of_the_best(self._bench.seen, self._bench.start)

    def _try(self, candidate: Candidate, probes: bool = False) -> bool:
        """Measure `candidate`. Return False if it is known, or the time is needed to confirm."""
        bench, seen = self._bench, self._seen.setdefault(candidate.listed, [])
        is_known = any(
            each.candidate.changes(bench.start) == candidate.changes(bench.start) for each in seen
        )
        confirming = 2 * FEWEST_PAIRS if bench.seen else 0
        if is_known or not bench.has_time_for(1 + confirming):
            return False
        guide = self._guides.get(candidate.listed)
        # A model from a trial without workers has only guessed at the hand-over.
        probes |= guide is None or (bool(candidate.workers) and not guide.model.measured.workers)
        observation, view = bench.try_out(
            candidate, probes, guide.epoch_s(candidate) if guide else None
        )
        seen.append(observation)
        if probes and view:
            self._learn(view, candidate.listed)
        return True

    def _learn(self, view: View, listed: Any) -> None:
        if costs := costs_of(view):
            self._guides[listed] = EpochEstimator(
                LoaderModel(costs), self._bench.epoch, self._limits(), self._seen[listed]
            )

    def _choose_listed(self, like: Candidate) -> Candidate:
        """Choose, for each listed key, the value with the shortest predicted epoch once tuned."""
        own = flattened(self._bench.config)
        for key, values in self._listed.items():
            options = [like]
            for value in (value for value in values if value != own[key]):
                options.append(replace(like, listed=(*like.listed, (key, _hashable(value)))))
                self._try(options[-1], probes=True)
            promised = [self._promise(option) for option in options]
            like = next(
                o
                for o, s in zip(options, promised, strict=True)
                if s <= min(promised) * (1 + EQUAL)
            )
        return like

    def _promise(self, like: Candidate) -> float:
        if (guide := self._guides.get(like.listed)) is None:
            return min((each.epoch_s for each in self._seen.get(like.listed, ())), default=math.inf)
        favourite = guide.favourite(like, self._bench.start)
        return guide.epoch_s(favourite) if favourite else math.inf

    def _climb(self, like: Candidate) -> None:
        for _ in range(MAX_STEPS):
            guide = self._guides.get(like.listed)
            favourite = guide.favourite(like, self._bench.start) if guide else self._doubled(like)
            if favourite is None or not self._try(favourite):
                return

    def _doubled(self, like: Candidate) -> Candidate | None:
        """Return `like` with twice the best worker count, for a loader that has no model."""
        best = cheapest_of_the_best(self._seen[like.listed], self._bench.start)
        count = max(1, 2 * best.candidate.workers) if best else None
        return replace(like, workers=count) if count and count in self._limits().workers else None

    def _try_other_methods(self, like: Candidate) -> None:
        """Try fork, which starts quickest, or spawn if fork is in use and fails."""
        if like.persistent is None:  # its workers are not processes
            return
        with_workers = [each for each in self._seen[like.listed] if each.candidate.workers]
        has_failed = with_workers and not any(each.samples_per_s for each in with_workers)
        may_lack_main_guard = is_from_script(self._bench.config["dataset"])
        best = self.best()
        if like.method == "fork" and has_failed and not may_lack_main_guard:
            self._climb(replace(like, method="spawn"))
        elif like.method != "fork" and "fork" in multiprocessing.get_all_start_methods() and best:
            tried = (
                best.candidate
                if best.candidate.workers
                else replace(like, workers=max(1, like.workers))
            )
            if (
                self._try(replace(tried, method="fork"), probes=True)
                and not self._bench.seen[-1].problem
            ):
                self._climb(replace(like, method="fork"))

    def _try_no_workers(self, like: Candidate) -> None:
        guide, best, alone = self._guides.get(like.listed), self.best(), replace(like, workers=0)
        if not (guide and 0 in self._limits().workers):
            return
        is_waiting = best and guide.prediction(best.candidate).wait_share > 4 * EQUAL
        looks_close = best and guide.epoch_s(alone) < WORTH_TRYING * best.epoch_s
        costs = guide.model.costs
        is_unsure = costs.sharing_s + costs.handling_s > COSTLY_HANDOVER * costs.make_s
        if not best or (is_waiting and (looks_close or is_unsure)):
            self._try(alone)

    def _limits(self) -> Limits:
        bench, environment = self._bench, self._bench.environment
        most = max(
            MOST_WORKERS,
            round(WORKERS_A_CORE * environment["usable_cores"] / bench.config["ranks"]),
        )
        is_threads = bench.config["loader"]["_target_"].endswith("SpdlLoader")
        memory = MEMORY_SHARE * (environment["memory_limit_bytes"] or environment["ram_bytes"])
        return Limits(
            range(1 if is_threads else 0, most + 1),
            min(memory, bench.max_memory or memory),
            MEMORY_SHARE * (environment["shm_free_bytes"] or math.inf),
        )


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
