"""Confirms a search's winner against the starting settings, and says what to do."""

from statistics import fmean

from dlprof import units
from dlprof.analysis.pairs import MARGIN, MIN_PAIRS, TimedRun
from dlprof.analysis.tuning import EQUAL, Observation
from dlprof.records import schema
from dlprof.workloads.paired import Side, in_pairs
from dlprof.workloads.tune.bench import Bench, as_overrides

FEWEST_PAIRS, MOST_PAIRS = MIN_PAIRS, 6
USUAL_TRIALS = 10
KEEP = "Keep the settings that you have"
STEADIER = "Try an idle machine, or raise measure.min_seconds and workload.budget_seconds"


def recommend(bench: Bench, winner: Observation) -> schema.Recommendation:
    """Confirm `winner` in fresh runs, since its own trial won partly by luck. Return the advice."""
    start = bench.seen[0]
    if winner.candidate == bench.start:
        if len(bench.seen) == 1 and not bench.has_time_for(1 + 2 * FEWEST_PAIRS):
            return _keep(bench, f"there was no time to try others. {_more_time(bench)}")
        return _keep(bench, "no others promise a gain beyond noise")
    if start.problem:
        again = bench.measure("confirm tuned", winner.candidate)[0]
        ruled_out = f"Your settings are ruled out: {start.problem.rstrip('.')}."
        if again.problem:
            message = f"{ruled_out} The one alternative failed when run again ({again.problem})."
            return _record(bench, message, [start], confirmed=False)
        return _record(bench, f"{ruled_out} These ran twice without that.", [again], confirmed=True)
    return _confirm(bench, start, winner)


class _Failed(Exception):
    """Raised when a confirming run fails. The message is its problem."""


def _confirm(bench: Bench, start: Observation, winner: Observation) -> schema.Recommendation:
    tuned: list[Observation] = []

    def measure(side: Side, pair: int) -> TimedRun:
        label, each = ("confirm start", start) if side == "A" else ("confirm tuned", winner)
        observation = bench.measure(label, each.candidate, repeat=pair)[0]
        if observation.problem:
            raise _Failed(observation.problem)
        if side == "B":
            tuned.append(observation)
        return TimedRun(1 / observation.epoch_s)

    def may_go_on(pairs: int) -> bool:
        return pairs < MOST_PAIRS and bench.has_time_for(2)

    try:
        answers = list(in_pairs(measure, may_go_on, narrowest=EQUAL)) if may_go_on(0) else []
    except _Failed as problem:
        return _keep(bench, f"a run failed while the best other was being confirmed ({problem})")
    promising = " ".join(as_overrides(winner.candidate.changes(bench.start)))
    if not (answers and (interval := answers[-1].interval)):
        return _keep(bench, f"time ran out before {promising} was confirmed. {_more_time(bench)}")
    speedup = answers[-1].speedup
    bounds = f"{units.interval(interval, units.ratio)}, from {len(tuned)} pairs of fresh runs"
    if interval[0] > 1:
        message = f"These settings make an epoch {units.times(speedup)} faster ({bounds})."
        return _record(bench, message, tuned, True) | {"speedup": speedup, "speedup_ci95": interval}
    gave = f"{units.times(speedup)} ({bounds})"
    if interval[1] < 1 + MARGIN:
        return _keep(bench, f"the best other gave {gave}, which is no gain beyond noise")
    way_out = _more_time(bench) if len(tuned) < MOST_PAIRS else STEADIER
    return _keep(bench, f"{promising} gave {gave}, so the runs varied too much to tell. {way_out}")


def _more_time(bench: Bench) -> str:
    seconds = max(2 * bench.budget_s, USUAL_TRIALS * bench.trial_s)
    return f"Try workload.budget_seconds={round(seconds)}"


def _keep(bench: Bench, reason: str) -> schema.Recommendation:
    return _record(bench, f"{KEEP}: {reason}.", bench.seen[:1], confirmed=False) | {"speedup": 1.0}


def _record(
    bench: Bench, message: str, runs: list[Observation], confirmed: bool
) -> schema.Recommendation:
    changes = runs[0].candidate.changes(bench.start)
    return {
        "kind": "recommendation",
        "message": message,
        "overrides": as_overrides(changes),
        "changes": changes,
        "samples_per_s": fmean(each.samples_per_s for each in runs) * bench.config["ranks"] or None,
        "epoch_s": fmean(each.epoch_s for each in runs),
        "epoch_samples": bench.epoch.samples,
        "peak_memory_bytes": runs[0].memory_bytes,
        "speedup": None,
        "speedup_ci95": None,
        "confirmed": confirmed,
    }
