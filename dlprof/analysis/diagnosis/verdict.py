"""The sentence that a report begins with, and what the run could not check."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from dlprof import units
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


def verdict(
    case: Case, findings: list[schema.Finding], ceiling: schema.Ceiling | None
) -> schema.Verdict:
    is_rated = bool(case.result["samples_per_s"] and case.batch_s)
    headroom = None
    if is_rated and case.has_step:
        headroom = (ceiling["headroom"] if ceiling else None) or case.headroom
    problems = [each for each in findings if each["severity"] != "info" or not case.has_step]
    is_checked = is_rated and case.is_probed and not case.error
    is_explained = (headroom or 1) < case.usual_headroom
    is_healthy = is_checked and not problems and is_explained
    message = _speed(case, headroom) if is_rated else "The run ended before the loader had a rate."
    if is_healthy:
        message = f"No problem found. {message}"
    if is_checked and not is_healthy and not findings:
        message += " No single cause stands out."
    return {
        "kind": "verdict",
        "message": message,
        "healthy": is_healthy,
        "wait_share": case.result["wait_share"],
        "headroom": headroom,
    }


def _speed(case: Case, headroom: float | None) -> str:
    if headroom is None:
        has_key = case.is_settable("workload.step_time")
        hint = " Give yours as workload.step_time=SECONDS." if has_key else ""
        return (
            f"The loader makes a batch every {units.seconds(case.batch_s)}, so a quicker step "
            f"would wait for it.{hint}"
        )
    waits = f"Training waits for data {units.percent(case.result['wait_share'])} of the time."
    if headroom >= 1.05:
        if _is_mostly_receiving(case):
            waits = f"{waits[:-1]}, mostly to take over batches that are ready."
        return f"{waits} A perfect loader would make it up to {units.times(headroom)} faster."
    if not (case.model and case.workers):
        return waits
    alone = case.model.predict(replace(case.model.measured, step_s=0.0)).samples_per_s
    spare = alone / case.model.predict(case.model.measured).samples_per_s
    return (
        f"{waits} The loader could go about {units.times(spare)} as fast."
        if spare >= 1.1
        else waits
    )


def _is_mostly_receiving(case: Case) -> bool:
    handover, wait_s = case.one(schema.Handover), case.result["wait_mean_s"]
    if not (handover and handover["receive_s"] and wait_s) or case.are_workers_the_limit:
        return False
    return handover["receive_s"] > wait_s / 2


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
