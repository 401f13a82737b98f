"""Each rank's and each machine's part in a result."""

from collections.abc import Iterator

from dlprof.analysis.result import rank_estimates, timed_windows, wait_share
from dlprof.analysis.times import batch_times
from dlprof.records import Record, by_label, group, highest, schema, select

# Rates closer than this are those of ranks that wait for each other.
IN_STEP = 0.01


def rank_records(records: list[Record]) -> Iterator[schema.Rank]:
    """`records` are those of one trial and one loader."""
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
            **batch_times(timed_windows(own, {rank: estimate} if estimate else {})),
        }


def slowest_first(ranks: list[schema.Rank]) -> list[schema.Rank]:
    """Ranks that share gradients all have one rate, and the slowest waits longest for its data."""
    rates = [rank["samples_per_s"] or 0.0 for rank in ranks]
    if max(rates) <= min(rates) * (1 + IN_STEP):
        return sorted(ranks, key=lambda rank: -(rank["wait_share"] or 0.0))
    return sorted(ranks, key=lambda rank: rank["samples_per_s"] or 0.0)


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
