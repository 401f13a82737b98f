"""Writes the verdict that leads a report, and lists what the run could not check."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from dlprof import units
from dlprof.analysis.diagnosis.capacity import CROWDED
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case
from dlprof.analysis.diagnosis.resources import MUCH_BYTES
from dlprof.analysis.drift import drift
from dlprof.analysis.loss import MOST_LOST, time_lost
from dlprof.analysis.views import View
from dlprof.analysis.wall_time import busy_s, evaluations, lost_in_steps_s
from dlprof.records import group, schema

NOTICEABLE = 1.05
WORTH_NAMING = 0.05  # of the training's time


@dataclass(frozen=True)
class Gain:
    """The speed-ups that perfect data would give. They are None without a step to speed up."""

    lost: float  # the share of the training's time
    training: float | None
    whole_run: float | None  # above `training` only if evaluation also waits a lot


def gain_of(case: Case, others: Sequence[View], ceiling: schema.Ceiling | None) -> Gain:
    training_s = busy_s(case)
    lost = min(MOST_LOST, case.loss.total + lost_in_steps_s(case, others) / (training_s or 1))
    if not (case.batch_s and case.has_step):
        return Gain(lost, None, None)
    training = (ceiling["headroom"] if ceiling else None) or 1 / (1 - lost)
    evaluated = [(busy_s(view), time_lost(view).total) for view in evaluations(case, others)]
    whole_s = training_s + sum(seconds for seconds, _ in evaluated)
    left_s = training_s / training + sum(seconds * (1 - share) for seconds, share in evaluated)
    whole_run = whole_s / left_s
    return Gain(lost, training, whole_run if whole_run > NOTICEABLE * training else training)


def verdict(case: Case, findings: list[schema.Finding], gain: Gain) -> schema.Verdict:
    is_rated = case.batch_s is not None
    problems = [each for each in findings if each["severity"] != "info" or not case.has_step]
    is_checked = is_rated and case.is_probed and not case.error
    is_explained = (gain.whole_run or 1) < case.usual_headroom
    doubt = _why_not_healthy(case)
    is_healthy = is_checked and is_explained and not (problems or doubt)
    message = _speed(case, gain) if is_rated else "The run ended before the loader had a rate."
    if is_healthy:
        message = f"No problem found. {message}"
    elif is_checked and is_explained and not problems:
        message += f" {doubt}"
    elif is_checked and not (findings or case.loss.blind_spot):
        message += " No single cause stands out."
    least = 0.0 if case.loss.blind_spot else gain.lost
    return {
        "kind": "verdict",
        "message": message,
        "healthy": is_healthy,
        "wait_share": gain.lost if is_rated else None,
        "least_wait_share": least if is_rated else None,
        "basis": case.loss.basis,
        "headroom": gain.whole_run,
    }


def _why_not_healthy(case: Case) -> str | None:
    """Return why a run without a warning still cannot be called healthy, or None."""
    if alarm := case.one(schema.Forecast):
        return f"An alarm was raised during the run ({alarm['code']}), though not at its end."
    if _most_growth(case) >= MUCH_BYTES:
        return "A worker has grown by over a gigabyte."
    if slowing := drift(case):
        subject = "Training has" if slowing.batch else "The workers have"
        return f"{subject} slowed down in the course of the run."
    if not case.result["steady"]:
        return "The rate was not steady, so a longer run may show more."
    return None


def _most_growth(case: Case) -> int:
    """Return the most bytes by which any worker's heap grew, steadily or at once."""
    heaps = group(
        (p for p in case.select(schema.Process) if p["role"] == "worker" and p["heap_bytes"]),
        lambda each: (each["node"], each["pid"]),
    ).values()
    return max(
        ((own[-1]["heap_bytes"] or 0) - (own[0]["heap_bytes"] or 0) for own in heaps), default=0
    )


def _speed(case: Case, gain: Gain) -> str:
    if gain.training is None or gain.whole_run is None:
        has_key = case.is_settable("workload.step_time")
        hint = " Give yours as workload.step_time=SECONDS." if has_key else ""
        return (
            f"The loader makes a batch every {units.seconds(case.batch_s)}, so a quicker step "
            f"would wait for it.{hint}"
        )
    share, factor = units.percent(gain.lost), units.times(gain.training)
    if case.loss.blind_spot:
        said = (
            f"Training loses between 0% and {share} of its time to data, so perfect data would "
            f"make it between 1x and {factor} as fast. The true share is unknown: "
            f"{case.loss.blind_spot}."
        )
    elif gain.training >= NOTICEABLE:
        perfect = "Perfect data" if case.loss.in_loop >= WORTH_NAMING else "A perfect loader"
        said = f"{_losing(case, gain)}. {perfect} would make it up to {factor} faster."
    else:
        said = f"{_losing(case, gain)}.{_room_to_spare(case)}"
    if gain.lost < 0.5 and _shares_cores_with_the_step(case):
        said += " The step shares its cores with the workers, so cheaper loading may gain more."
    if gain.whole_run > gain.training:
        said += (
            " Evaluation waits for its data too, so the two together could be up to "
            f"{units.times(gain.whole_run)} faster."
        )
    return said


def _shares_cores_with_the_step(case: Case) -> bool:
    """Return whether workers queue for a core, though neither they nor other programs fill them."""
    if not (case.workers and case.is_probed) or case.cores_of_others is None:
        return False
    has_room = case.workers * case.local_ranks + case.cores_of_others <= case.cores + 0.1
    return case.loss.basis == "host" and has_room and case.queued_share >= CROWDED


def _losing(case: Case, gain: Gain) -> str:
    loss, share = case.loss, units.percent(gain.lost)
    if loss.in_loop >= WORTH_NAMING:
        return (
            f"Training loses {share} of its time to data, and "
            f"{units.percent(min(loss.in_loop, gain.lost))} is data work in its own loop"
        )
    waits = f"Training waits for data {share} of the time"
    if loss.basis == "device":
        waits = f"The GPU is idle for lack of data {share} of the time"
    if loss.total - loss.waiting >= WORTH_NAMING:
        return f"{waits}, with the starts of its epochs counted"
    if gain.training and gain.training >= NOTICEABLE and _is_mostly_receiving(case):
        return f"{waits}, mostly to take over batches that are ready"
    return waits


def _room_to_spare(case: Case) -> str:
    if not (case.model and case.workers):
        return ""
    alone = case.model.predict(replace(case.model.measured, step_s=0.0)).samples_per_s
    spare = alone / case.model.predict(case.model.measured).samples_per_s
    return f" The loader could go about {units.times(spare)} as fast." if spare >= 1.1 else ""


def _is_mostly_receiving(case: Case) -> bool:
    handover, wait_s = case.one(schema.Handover), case.result["wait_mean_s"]
    if not (handover and handover["receive_s"] and wait_s) or case.are_workers_the_limit:
        return False
    return handover["receive_s"] > wait_s / 2


def verdict_from_outside(seen: schema.Outside) -> schema.Verdict:
    """Build the verdict of `attach`. It is only a bound, as a GPU may work while the host waits."""
    share, interval = seen["wait_share"], seen["wait_share_ci95"]
    message = f"The share of time that is lost to data is unknown: {seen['why_unknown']}."
    headroom = None if share is None else 1 / (1 - min(MOST_LOST, share))
    if headroom and interval:
        message = (
            f"Training waits for data {units.percent(share)} of the time "
            f"({units.span(interval, units.percent)}). A perfect loader would make it at most "
            f"{units.times(headroom)} as fast."
        )
    return {
        "kind": "verdict",
        "message": message,
        "healthy": False,
        "wait_share": share,
        "least_wait_share": None if share is None else 0.0,
        "basis": "bounds",
        "headroom": headroom,
    }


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
# What an adapter may be unable to report, with the rules that need it.
UNREPORTED: dict[schema.Untold, tuple[str, tuple[str, ...]]] = {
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
    """Yield the rules that could not be checked, with the reason and what would check them."""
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
    # A loader of an unknown type may turn out to have a DataLoader inside.
    untold = list(UNREPORTED)
    if case.one(schema.Handover):
        untold = [topic for topic in case.loader.get("cannot_tell", []) if topic == "schedule"]
    if hidden := [code for topic in untold for code in UNREPORTED[topic][1]]:
        what = " or ".join(", ".join(UNREPORTED[topic][0] for topic in untold).rsplit(", ", 1))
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
