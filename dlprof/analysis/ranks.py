"""Each rank's and each machine's part in a result."""

from collections.abc import Iterator

from dlprof.analysis.result import rank_estimates, time_statistics, timed_windows, wait_share
from dlprof.records import Record, group, highest, select, total

# Rates closer than this are those of ranks that wait for each other.
IN_STEP = 0.01


def rank_records(records: list[Record]) -> Iterator[Record]:
    """`records` are those of one trial and one loader."""
    estimates, by_rank = rank_estimates(records), group(records, "rank")
    for loader in sorted(select(records, "loader"), key=lambda loader: loader["rank"]):
        rank = loader["rank"]
        own, estimate = by_rank[rank], estimates.get(rank)
        windows = select(own, "window")
        yield {
            "rank": rank,
            "node": loader["node"],
            "batches": total(windows, "batches") or 0,
            "samples": total(windows, "samples") or 0,
            "samples_per_s": estimate and estimate.rate,
            "samples_per_s_ci95": estimate and estimate.interval,
            "steady": bool(estimate and estimate.basis == "steady"),
            "dataset_build_s": loader.get("dataset_build_s"),
            "first_batch_s": highest(select(own, "startup"), "first_batch_s"),
            "wait_share": wait_share([estimate]) if estimate and estimate.rate else None,
            **time_statistics(timed_windows(own, {rank: estimate} if estimate else {})),
        }


def slowest_first(ranks: list[Record]) -> list[Record]:
    """Ranks that share gradients all have one rate, and the slowest waits longest for its data."""
    rates = [rank["samples_per_s"] or 0.0 for rank in ranks]
    if max(rates) <= min(rates) * (1 + IN_STEP):
        return sorted(ranks, key=lambda rank: -(rank["wait_share"] or 0.0))
    return sorted(ranks, key=lambda rank: rank["samples_per_s"] or 0.0)


def node_records(records: list[Record]) -> Iterator[Record]:
    loaders = group(select(records, "loader"), "node")
    keys = ("peak_memory_bytes", "peak_shm_bytes", "machine_used_bytes", "machine_total_bytes")
    for node, usage in group(select(records, "usage"), "node").items():
        ranks = sorted(loader["rank"] for loader in loaders.get(node, ()))
        yield {"node": node, "ranks": ranks} | {key: highest(usage, key) for key in keys}
