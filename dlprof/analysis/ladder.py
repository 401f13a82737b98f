"""Finds where throughput is lost, from a ladder: trials that each add one part of the pipeline.

Each rung has a cost: the time of all its workers that one sample takes. What a rung adds to the
cost of the one below is that part's share of the whole.
"""

from collections.abc import Iterator
from itertools import pairwise

from dlprof import units
from dlprof.analysis.interval import ratio_interval
from dlprof.records import measured, schema


def losses(records: list[schema.Rung], workers: int | None) -> list[schema.Loss]:
    """Return what each rung adds, largest first. A loss within the noise is not `significant`."""
    rungs = {rung["name"]: rung for rung in records if rung["samples_per_s"]}
    parts = list(_parts(rungs, workers))
    climbed = [rungs[name] for name, _, _ in parts]
    costs = [0.0, *map(_cost, climbed)]
    added = [cost - below for below, cost in pairwise(costs)]
    whole = sum(max(0.0, cost) for cost in added)
    found: list[schema.Loss] = []
    for nth, (name, part, words) in enumerate(parts):
        is_clear = nth == 0 or _is_slower(climbed[nth], climbed[nth - 1])
        share = max(0.0, added[nth]) / whole
        amount = f"{units.percent(share)} of the time, {units.seconds(added[nth])} a sample"
        found.append(
            {
                "kind": "loss",
                "part": part,
                "rung": name,
                "cost_s": added[nth],
                "significant": is_clear,
                "share": share,
                "message": f"{words}: {amount if is_clear else 'no loss beyond noise'}.",
            }
        )
    return sorted(found, key=lambda loss: (not loss["significant"], -loss["share"]))


def _parts(rungs: dict[str, schema.Rung], workers: int | None) -> Iterator[tuple[str, str, str]]:
    """Return (rung, part, description) for each measured rung up to the configured loader."""
    top = "loader" if workers is None else f"workers_{workers}"
    mapping = "Transforms and mapping" if "dataset" in rungs else "Reading and transforming samples"
    steps = [("dataset", "reading", "Reading raw records"), ("mapper", "mapping", mapping)]
    steps.append(("workers_0", "collating", "Collating batches"))
    sharing = (
        "Running in a worker, with one thread"
        if workers == 1
        else f"{workers} workers contending for cores, storage or a lock"
    )
    if "no_ipc" in rungs:
        steps += [
            ("no_ipc", "workers", sharing),
            (top, "handover", "Handing batches to the main process"),
        ]
    elif workers != 0:
        steps.append((top, "workers", sharing if workers else "The loader"))
    if "all_ranks" in rungs:
        steps.append(
            (
                "all_ranks",
                "ranks",
                f"{rungs['all_ranks']['ranks']} ranks contending with each other",
            )
        )
    return (step for step in steps if step[0] in rungs)


def _total_workers(rung: schema.Rung) -> int:
    return max(1, rung["workers"] or 1) * rung["ranks"]


def _cost(rung: schema.Rung) -> float:
    return _total_workers(rung) / measured(rung["samples_per_s"])


def _is_slower(rung: schema.Rung, below: schema.Rung) -> bool:
    if interval := ratio_interval(rung, below):
        return interval[1] < _total_workers(rung) / _total_workers(below)
    return _cost(rung) > _cost(below)
