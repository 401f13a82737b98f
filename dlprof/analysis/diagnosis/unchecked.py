"""What a run could not check."""

from collections.abc import Iterable, Iterator

from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case
from dlprof.records import schema

# Growth shows only in a run at least this long.
GROWTH_S = 2.5
AT_THE_END = ("duplicate_samples", "repeated_randomness", "same_order")
NEED_PROC = (
    "copy_on_access",
    "memory_growth",
    "descriptor_growth",
    "thread_oversubscription",
    "narrow_affinity",
    "shared_offset",
)
# What an adapter may be unable to tell, with the rules that need it.
UNTOLD: dict[schema.Untold, tuple[str, tuple[str, ...]]] = {
    "samples": (
        "its samples",
        (
            "duplicate_samples",
            "repeated_randomness",
            "same_order",
            "oversized_source",
            "sparse_keyframes",
            "repeated_work",
            "wasted_reads",
            "shared_offset",
            "stale_epoch",
            "mutated_samples",
            "slow_sampler",
            "slow_start",
        ),
    ),
    "handover": (
        "the hand-over",
        (
            "slow_collate",
            "tiny_samples",
            "many_tensors",
            "slow_pinning",
            "wide_dtype",
            "view_handover",
        ),
    ),
    "schedule": ("each batch's worker", ("head_of_line",)),
}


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
    # A loader of an unknown make may turn out to have a DataLoader inside.
    untold = list(UNTOLD)
    if case.one(schema.Handover):
        untold = [topic for topic in case.loader.get("cannot_tell", []) if topic == "schedule"]
    if hidden := [code for topic in untold for code in UNTOLD[topic][1]]:
        what = " or ".join(", ".join(UNTOLD[topic][0] for topic in untold).rsplit(", ", 1))
        yield gap(hidden, f"this loader does not show {what}", "")
        abstained = [code for code in abstained if code not in hidden]
    is_unfinished = case.result["stop_reason"] == "unfinished" and not case.one(schema.Fingerprint)
    if is_unfinished and (late := [code for code in AT_THE_END if code not in hidden]):
        yield gap(late, "these are checked only when a run ends", "let it end")
        hidden += late
    if abstained:
        yield gap(abstained, "a figure that they need is missing from this run", "measure again")
    if (
        "repeated_work" not in hidden
        and case.without(1) >= WORTH_A_WARNING
        and not case.one(schema.TracedLine)
    ):
        yield gap(["repeated_work", "wasted_reads"], "no line of the dataset was traced", "")
    by_epoch = []
    if case.workers and case.loader["persistent_workers"] is False:
        by_epoch.append("worker_restart")
    if case.loader["shuffles"] and "same_order" not in hidden:
        by_epoch.append("same_order")
    if case.workers and case.loader["persistent_workers"] and "stale_epoch" not in hidden:
        by_epoch.append("stale_epoch")
    keeps_its_dataset = case.loader["persistent_workers"] or not case.workers
    if keeps_its_dataset and not case.loader["is_stream"] and "mutated_samples" not in hidden:
        by_epoch.append("mutated_samples")
    if by_epoch and len({epoch["epoch"] for epoch in case.select(schema.Epoch)}) < 2:
        is_long = (case.loader["length"] or 1000) > 200
        cut = f" {prefix}max_batches=50" if is_long else ""
        fix = "watch two epochs" if prefix is None else f"{prefix}epochs=2{cut}"
        yield gap(by_epoch, "only one epoch ran", fix)
    times = [reading["time_s"] for reading in case.select(schema.Process)]
    if times and max(times) - min(times) < GROWTH_S:
        fix = "watch for longer" if prefix is None else f"{prefix}min_seconds=10"
        yield gap(["memory_growth", "descriptor_growth"], "the run was too short", fix)
