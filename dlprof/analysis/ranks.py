"""Breaks a result down by rank and by machine."""

from collections.abc import Iterator
from statistics import fmean, median

from dlprof.analysis.result import device_idle_share, rank_estimates, timed_windows, wait_share
from dlprof.analysis.times import batch_times
from dlprof.analysis.views import View
from dlprof.records import Record, by_label, group, highest, known, schema, select

# Rates closer than this are those of ranks that wait for each other.
IN_STEP = 0.01
MIN_STEPS = 20


def rank_records(records: list[Record]) -> Iterator[schema.Rank]:
    """Yield a `rank` record for each rank, from the records of one trial and loader."""
    estimates, by_rank = rank_estimates(records), by_label(records, "rank")
    for loader in sorted(select(records, schema.Loader), key=lambda loader: loader["rank"]):
        rank = loader["rank"]
        own, estimate = by_rank[rank], estimates.get(rank)
        windows = select(own, schema.Window)
        yield {
            "kind": "rank",
            "rank": rank,
            "node": loader["node"],
            "batches": sum(window["batches"] for window in windows),
            "samples": sum(window["samples"] for window in windows),
            "samples_per_s": estimate.rate if estimate else None,
            "samples_per_s_ci95": estimate.interval if estimate else None,
            "steady": bool(estimate and estimate.basis == "steady"),
            "dataset_build_s": loader["dataset_build_s"],
            "first_batch_s": highest(each["first_batch_s"] for each in select(own, schema.Startup)),
            "wait_share": wait_share([estimate]) if estimate and estimate.rate else None,
            "device_idle_share": device_idle_share([estimate]) if estimate else None,
            **batch_times(timed_windows(own, {rank: estimate} if estimate else {})),
        }


def lost_share(rank: schema.Rank | schema.Result) -> float:
    """Return the device's idle share if that is known, and otherwise the host's wait share."""
    idle = rank["device_idle_share"]
    return (rank["wait_share"] or 0.0) if idle is None else idle


def slowest_first(ranks: list[schema.Rank]) -> list[schema.Rank]:
    """Sort ranks by rate, or by their wait for data if shared gradients give them all one rate."""
    rates = [rank["samples_per_s"] or 0.0 for rank in ranks]
    if max(rates) <= min(rates) * (1 + IN_STEP):
        return sorted(ranks, key=lambda rank: -lost_share(rank))
    return sorted(ranks, key=lambda rank: rank["samples_per_s"] or 0.0)


def straggler_wait_s(view: View) -> float | None:
    """Return a step's longest wait less its mean wait, or None unless ranks wait for each other."""
    rates = known(rank["samples_per_s"] for rank in view.select(schema.Rank))
    if len(rates) < 2 or max(rates) > min(rates) * (1 + 10 * IN_STEP):
        return None
    batches = (batch for batch in view.select(schema.Batch) if batch["index"] > view.workers)
    by_step = group(batches, lambda batch: (batch["epoch"], batch["index"]))
    steps = [step for step in by_step.values() if len(step) == len(rates)]
    if len(steps) < MIN_STEPS:
        return None
    if view.result["device_idle_share"] is not None:  # hosts run ahead, each by its own amount
        waits = [known(batch["idle_s"] for batch in step) for step in steps]
    elif median(map(_spread_of_ends, steps)) <= (view.batch_s or 0) / 4:
        waits = [[batch["wait_s"] for batch in step] for step in steps]
    else:
        return None
    return fmean([max(each) - fmean(each) for each in waits if each] or [0.0])


def _spread_of_ends(step: list[schema.Batch]) -> float:
    """Return how far apart the ranks end a step, which is large if they are not synchronised."""
    ends = [batch["time_s"] + batch["wait_s"] + (batch["step_s"] or 0) for batch in step]
    return max(ends) - min(ends)


def node_records(records: list[Record]) -> Iterator[schema.Node]:
    loaders = group(select(records, schema.Loader), lambda each: each["node"])
    for node, usage in group(select(records, schema.Usage), lambda each: each["node"]).items():
        yield {
            "kind": "node",
            "node": node,
            "ranks": sorted(loader["rank"] for loader in loaders.get(node, ())),
            "peak_memory_bytes": highest(each["peak_memory_bytes"] for each in usage),
            "peak_shm_bytes": highest(each["peak_shm_bytes"] for each in usage),
            "machine_used_bytes": highest(each["machine_used_bytes"] for each in usage),
            "machine_total_bytes": highest(each["machine_total_bytes"] for each in usage),
        }
