"""The sentence that a report begins with, and what the run could not check."""

from collections.abc import Iterator
from dataclasses import replace

from dlprof import units
from dlprof.analysis.diagnosis.case import Case
from dlprof.records import Record, group

# Growth shows only in a run at least this long.
GROWTH_S = 2.5
NEED_PROC = (
    *("copy_on_access", "memory_growth", "descriptor_growth"),
    *("thread_oversubscription", "narrow_affinity"),
)


def verdict(case: Case, findings: list[Record], ceiling: Record) -> Record:
    is_rated = bool(case.result["samples_per_s"] and case.batch_s)
    headroom = (ceiling.get("headroom") or case.headroom) if is_rated and case.has_step else None
    problems = [each for each in findings if each["severity"] != "info" or not case.has_step]
    is_checked = is_rated and bool(case.one("effort")) and not case.error
    is_explained = (headroom or 1) < case.usual_headroom
    is_healthy = is_checked and not problems and is_explained
    message = "No problem found. " * is_healthy + (_speed(case, headroom) if is_rated else "")
    if is_checked and not is_healthy and not findings:
        message += " No single cause stands out."
    return {
        "message": message or "The run ended before the loader had a rate.",
        "healthy": is_healthy,
        "wait_share": case.result["wait_share"],
        "headroom": headroom,
    }


def _speed(case: Case, headroom: float | None) -> str:
    if headroom is None:
        hint = " Give yours as workload.step_time=SECONDS." * case.is_settable("workload.step_time")
        return (
            f"The loader makes a batch every {units.seconds(case.batch_s)}, so a quicker step "
            f"would wait for it.{hint}"
        )
    waits = f"Training waits for data {units.percent(case.result['wait_share'])} of the time."
    if headroom >= 1.05:
        if (
            case.workers
            and not case.are_workers_the_limit
            and case.handover("receive_s") > case.result["wait_mean_s"] / 2
        ):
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


def unchecked(case: Case) -> Iterator[Record]:
    """Each has the codes, why they went unchecked, and what would check them."""
    is_watched = "watched" in case.header
    prefix = "measure." * bool(case.config("dataset"))  # profile() takes bare keywords

    def gap(codes: list[str], reason: str, override: str, watched: str) -> Record:
        return {
            "codes": codes,
            "reason": reason,
            "fix": watched if is_watched else prefix + override,
        }

    if not case.one("effort"):
        if not case.config("measure").get("probes", True):
            yield gap([], "anything inside the workers, without probes", "probes=true", "")
        return
    if case.one("effort")["queued_share"] is None:
        reason = "this system has no /proc to read them from"
        yield {"codes": list(NEED_PROC), "reason": reason, "fix": "run it on Linux"}
    by_epoch = ["worker_restart"] * bool(case.workers and not case.loader["persistent_workers"])
    by_epoch += ["same_order"] * bool(case.loader["shuffles"])
    if by_epoch and len(group(case.select("epoch"), "epoch")) < 2:
        cut = f" {prefix}max_batches=50" * ((case.loader["length"] or 1000) > 200)
        yield gap(by_epoch, "only one epoch ran", f"epochs=2{cut}", "watch two epochs")
    times = [reading["time_s"] for reading in case.select("process")]
    if times and max(times) - min(times) < GROWTH_S:
        yield gap(
            ["memory_growth", "descriptor_growth"],
            "the run was too short",
            "min_seconds=10",
            "watch for longer",
        )
