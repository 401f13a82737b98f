"""Runs the tuner's search for a loader's workers, with quick timings instead of full trials."""

import math
from collections.abc import Callable

from dlprof.analysis.tuning import Candidate, Observation, epoch_of
from dlprof.analysis.views import View
from dlprof.config.script import TARGET
from dlprof.fixes.base import Fix
from dlprof.workloads.fix.lab import LabError, LabHung
from dlprof.workloads.fix.trials import LoaderTrials
from dlprof.workloads.tune.bench import Bench
from dlprof.workloads.tune.search import Search

EPOCHS = 10
# Once this share of the cores is busy, a gain from more workers would only be noise.
BUSY = 0.85

MakeFix = Callable[[int, int | None], Fix]  # from the number of workers and their prefetch factor


class _QuickBench(Bench):
    def __init__(
        self,
        trials: LoaderTrials,
        kept: list[Fix],
        view: View,
        is_its_own: bool,
        has_time: Callable[[], bool],
        make: MakeFix,
    ) -> None:
        """The watched `view` feeds the model only if it is of this loader, and no fix is kept."""
        self.config = {
            "dataset": {"_target_": TARGET},
            "loader": {"_target_": ""},
            "ranks": view.local_ranks,
        }
        self.environment, self.max_memory = view.header["environment"], None
        self.seen, self.first, self.epoch = [], view, epoch_of(view, EPOCHS)
        loader = trials.loader
        self.start = Candidate(
            loader["num_workers"], loader["prefetch_factor"] or 2, None, None, "fork"
        )
        self._trials, self._kept, self._has_time, self._make = trials, kept, has_time, make
        self._view = view if is_its_own and not kept else None
        self.share = cores_of_a_rank(view)
        self._most_workers = math.inf
        self._whole_epochs = trials.has_short_epochs(kept)

    def has_time_for(self, trials: int) -> bool:
        return self._has_time()

    def as_fix(self, candidate: Candidate) -> Fix:
        is_default = not candidate.workers or candidate.prefetch == self.start.prefetch
        return self._make(candidate.workers, None if is_default else candidate.prefetch)

    def try_out(
        self, candidate: Candidate, probes: bool, expected_s: float | None = None
    ) -> tuple[Observation, View | None]:
        fixes = [*self._kept, self.as_fix(candidate)]
        fixes = [fix for fix in fixes if candidate.workers or not fix.needs_workers]
        try:
            if candidate.workers > self._most_workers:
                raise LabError("the cores are busy already")
            timing = self._trials.timing(fixes, self._whole_epochs)
            assert self.first
            if timing["busy_cores"] > BUSY * self.share:
                self._most_workers = min(self._most_workers, max(candidate.workers, self.share))
            rate = timing["batches_per_s"] * self.first.batch_size
            observation = Observation(candidate, None, False, rate, self.epoch.samples / rate)
        except LabError as problem:
            observation = Observation(candidate, str(problem), isinstance(problem, LabHung))
        self.seen.append(observation)
        return observation, self._view if candidate == self.start else None


def best_workers(
    trials: LoaderTrials,
    kept: list[Fix],
    view: View,
    is_its_own: bool,
    has_time: Callable[[], bool],
    make: MakeFix,
) -> Fix | None:
    """Return the fix for the fastest workers, or None if they are best as they are."""
    bench = _QuickBench(trials, kept, view, is_its_own, has_time, make)
    search = Search(bench, {})
    search.run()
    # Without a model, the tuner only goes up from the start, and while that helps.
    for count in (0, bench.share) if kept else (bench.share,):
        if has_time() and all(each.candidate.workers != count for each in bench.seen):
            bench.try_out(Candidate(count, bench.start.prefetch, None, None, "fork"), False)
    best = search.best()
    return bench.as_fix(best.candidate) if best and best.candidate != bench.start else None


def cores_of_a_rank(view: View) -> int:
    return max(1, math.floor(view.cores / view.local_ranks))
