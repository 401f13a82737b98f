"""Confirms a search's winner against the starting settings, and says what to do."""

from statistics import fmean

from dlprof import units
from dlprof.analysis.interval import Interval, ratio_of_means
from dlprof.analysis.tuning.candidates import Observation
from dlprof.analysis.tuning.guide import EQUAL
from dlprof.records import schema
from dlprof.workloads.tune.bench import Bench, as_overrides

FEWEST_PAIRS, MOST_PAIRS = 2, 5
USUAL_TRIALS = 8
KEEP = "Keep the settings that you have"
STEADIER = "Try an idle machine, or raise measure.min_seconds and workload.budget_seconds"


def recommend(bench: Bench, winner: Observation) -> schema.Recommendation:
    """The winner's own trial is left out, since winning was partly luck."""
    start = bench.seen[0]
    if winner.candidate == bench.start:
        if len(bench.seen) == 1 and not bench.has_time_for(1 + 2 * FEWEST_PAIRS):
            return _keep(bench, f"there was no time to try others. {_more_time(bench)}")
        return _keep(bench, "no others promise a gain beyond noise")
    if start.problem:
        again = bench.measure("confirm tuned", winner.candidate)[0]
        if again.problem:
            return _keep(
                bench, f"the one alternative failed when it was run again ({again.problem})"
            )
        message = (
            f"Your settings are ruled out: {start.problem.rstrip('.')}. These ran twice without "
            "that."
        )
        return _record(bench, message, [again], confirmed=True)
    before: list[Observation] = []
    after: list[Observation] = []
    speedup, interval = 1.0, None
    while len(after) < MOST_PAIRS and not _is_decided(interval) and bench.has_time_for(2):
        turns = [("confirm start", start, before), ("confirm tuned", winner, after)]
        for label, each, results in turns[:: -1 if len(after) % 2 else 1]:
            results.append(bench.measure(label, each.candidate, repeat=len(results))[0])
        if problem := after[-1].problem or before[-1].problem:
            return _keep(
                bench, f"a run failed while the best other was being confirmed ({problem})"
            )
        speedup, interval = ratio_of_means(
            [o.epoch_s for o in before], [o.epoch_s for o in after], least=EQUAL
        )
    promising = " ".join(as_overrides(winner.candidate.changes(bench.start)))
    if interval is None:
        return _keep(bench, f"time ran out before {promising} was confirmed. {_more_time(bench)}")
    bounds = f"{units.interval(interval, units.ratio)}, from {len(after)} pairs of fresh runs"
    if interval[0] <= 1:
        gave = f"{units.times(speedup)} ({bounds})"
        if _is_decided(interval):
            return _keep(bench, f"the best other gave {gave}, which is no gain beyond noise")
        way_out = _more_time(bench) if len(after) < MOST_PAIRS else STEADIER
        return _keep(
            bench, f"{promising} gave {gave}, so the runs varied too much to tell. {way_out}"
        )
    message = f"These settings make an epoch {units.times(speedup)} faster ({bounds})."
    return _record(bench, message, after, True) | {"speedup": speedup, "speedup_ci95": interval}


def _more_time(bench: Bench) -> str:
    seconds = max(2 * bench.budget_s, USUAL_TRIALS * bench.trial_s)
    return f"Try workload.budget_seconds={round(seconds)}"


def _is_decided(interval: Interval | None) -> bool:
    return interval is not None and (interval[0] > 1 or interval[1] < 1 + 2 * EQUAL)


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
