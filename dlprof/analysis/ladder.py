"""Says where a ladder loses its throughput.

Each rung has a cost: the time of all its workers that one sample takes. What a rung adds to the
cost of the one below is that part's share of the whole.
"""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.interval import ratio_interval
from dlprof.records import Record


def losses(records: list[Record], workers: int | None) -> list[Record]:
    """Largest first. A part whose cost is within the noise has `significant` false."""
    rungs = {rung["name"]: rung for rung in records if rung["samples_per_s"]}
    parts = list(_parts(rungs, workers))
    found: list[Record] = []
    below = None
    for name, part, words in parts:
        added = _cost(rungs[name]) - (_cost(below) if below else 0.0)
        is_clear = below is None or _is_slower(rungs[name], below)
        found.append(
            {"part": part, "rung": name, "words": words, "cost_s": added, "significant": is_clear}
        )
        below = rungs[name]
    whole = sum(max(0.0, loss["cost_s"]) for loss in found)
    for loss in found:
        loss["share"] = max(0.0, loss["cost_s"]) / whole
        amount = (
            f"{units.percent(loss['share'])} of the time, {units.seconds(loss['cost_s'])} a sample"
        )
        loss["message"] = (
            f"{loss.pop('words')}: {amount if loss['significant'] else 'no loss beyond noise'}."
        )
    return sorted(found, key=lambda loss: (not loss["significant"], -loss["share"]))


def _parts(rungs: dict[str, Record], workers: int | None) -> Iterator[tuple[str, str, str]]:
    """The measured rungs that lead to the configured loader, with what each adds."""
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


def _makers(rung: Record) -> int:
    return int(max(1, rung["workers"] or 1) * rung["ranks"])


def _cost(rung: Record) -> float:
    return float(_makers(rung) / rung["samples_per_s"])


def _is_slower(rung: Record, below: Record) -> bool:
    interval = ratio_interval(rung, below)
    highest = interval[1] if interval else rung["samples_per_s"] / below["samples_per_s"]
    return bool(highest < _makers(rung) / _makers(below))
