"""What a run could not check."""

from collections.abc import Iterable, Iterator

from dlprof.analysis.diagnosis.case import Case
from dlprof.records import schema

# Growth shows only in a run at least this long.
GROWTH_S = 2.5
NEED_PROC = (
    "copy_on_access",
    "memory_growth",
    "descriptor_growth",
    "thread_oversubscription",
    "narrow_affinity",
)


def unchecked(case: Case, abstained: list[str]) -> Iterator[schema.Unchecked]:
    """Each has the codes, why they went unchecked, and what would check them."""
    prefix = case.origin.measure_prefix

    def gap(codes: Iterable[str], reason: str, fix: str) -> schema.Unchecked:
        return {"kind": "unchecked", "codes": list(codes), "reason": reason, "fix": fix}

    if not case.is_probed:
        if not case.config("measure").get("probes", True):
            yield gap([], "anything inside the workers, without probes", f"{prefix}probes=true")
        return
    if case.effort["queued_share"] is None:
        yield gap(NEED_PROC, "this system has no /proc to read them from", "run it on Linux")
        abstained = [code for code in abstained if code not in NEED_PROC]
    if abstained:
        yield gap(abstained, "a figure that they need is missing from this run", "measure again")
    by_epoch = []
    if case.workers and not case.loader["persistent_workers"]:
        by_epoch.append("worker_restart")
    if case.loader["shuffles"]:
        by_epoch.append("same_order")
    if by_epoch and len({epoch["epoch"] for epoch in case.select(schema.Epoch)}) < 2:
        is_long = (case.loader["length"] or 1000) > 200
        cut = f" {prefix}max_batches=50" if is_long else ""
        fix = "watch two epochs" if prefix is None else f"{prefix}epochs=2{cut}"
        yield gap(by_epoch, "only one epoch ran", fix)
    times = [reading["time_s"] for reading in case.select(schema.Process)]
    if times and max(times) - min(times) < GROWTH_S:
        fix = "watch for longer" if prefix is None else f"{prefix}min_seconds=10"
        yield gap(["memory_growth", "descriptor_growth"], "the run was too short", fix)
