"""The rule on the sampler, which runs in the main process however many workers there are."""

from statistics import median

from dlprof import units
from dlprof.analysis.diagnosis.capacity import GENERAL
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case, Finding
from dlprof.analysis.diagnosis.spots import Paths, Spot, where_built
from dlprof.records import schema

NOTICEABLE_IN_SAMPLER, NOTICEABLE_S = 0.1, 0.0005
SLOW_START_S, LARGE_START_BYTES = 2.0, 512 << 20
SYMPTOMS = (*GENERAL, "tiny_samples", "head_of_line", "worker_restart", "slow_start")


def slow_sampler(case: Case) -> Finding | None:
    sampler = case.one(schema.Sampler)
    if sampler is None or case.loader["is_stream"]:
        return None
    return _each_batch(case, sampler) or _at_the_start(case, sampler)


def _each_batch(case: Case, sampler: schema.Sampler) -> Finding | None:
    drawing_s = sampler["batch_s"]
    if not (drawing_s and case.batch_s) or drawing_s < max(
        NOTICEABLE_S, NOTICEABLE_IN_SAMPLER * case.batch_s
    ):
        return None
    share = min(drawing_s / case.batch_s, case.waiting)
    speedup = 1 / (1 - share)
    if case.workers and case.result["make_mean_s"]:
        making_s = case.result["make_mean_s"] * (1 - case.queued_share) / case.workers
        speedup = min(speedup, case.batch_s / making_s)
    if speedup < WORTH_A_WARNING:
        return None
    spot, where = _spot(case, "sampler")
    return case.slowdown(
        speedup,
        f"The sampler takes {units.seconds(drawing_s)} to draw each batch's indices{where}. That "
        f"is {units.percent(share)} of the time, in the main process, where no worker can help.",
        "work out the order once for each epoch, and yield slices of it",
        {"batch_s": drawing_s, "share": share},
        explains=SYMPTOMS,
        spot=spot,
    )


def _at_the_start(case: Case, sampler: schema.Sampler) -> Finding | None:
    start_s, size = sampler["start_s"], sampler["start_bytes"] or 0
    epochs = [each["duration_s"] for each in case.select(schema.Epoch) if each["complete"]]
    speedup = 1 / (1 - min(0.99, start_s / median(epochs))) if len(epochs) > 1 else None
    is_costly = (speedup or 1) >= WORTH_A_WARNING and start_s >= 100 * NOTICEABLE_S
    if not (is_costly or start_s >= SLOW_START_S or size >= LARGE_START_BYTES):
        return None
    spot, where = _spot(case, "sampler_start")
    memory = f" and {units.size(size)}" if size >= LARGE_START_BYTES / 8 else ""
    fix = "do in __init__ what is the same for each epoch, and order indices as one NumPy array"
    if (case.loader["sampler"] or "").startswith("torch."):
        fix = "use a sampler that draws its indices as it goes, without a list of them all"
    return Finding(
        "warning",
        f"The sampler takes {units.seconds(start_s)}{memory} in the main process before an "
        f"epoch's first batch{where}.",
        fix,
        {"start_s": start_s, "start_bytes": sampler["start_bytes"]},
        speedup if is_costly else None,
        explains=("worker_restart", "slow_start"),
        spot=spot,
    )


def _spot(case: Case, work: schema.Work) -> tuple[Spot | None, str]:
    if spot := Paths(case, work).costliest():
        return spot, f", mostly at {spot.place}"
    return where_built(case), ""
