"""Rules on what can run out: memory, shared memory and descriptors."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.diagnosis.case import Case, Finding
from dlprof.errors import NO_DESCRIPTORS
from dlprof.records import group, highest, measured, schema

MIB = 1 << 20
COPIED_BYTES = 24 * MIB
# Memory is ample until this share of it is in use.
TIGHT = 0.5
HEAP_GROWTH_BYTES, DESCRIPTOR_GROWTH = 16 * MIB, 24
# A sound heap swings, and at first creeps up, by about this many batches.
SETTLING_BATCHES = 4
SOON_S, WITHIN_A_RUN_S = 600, 86400
SHM_TIGHT = 0.7
SHM_ERROR = re.compile(r"Shared memory ran out")


@dataclass(frozen=True)
class Growth:
    last: schema.Process
    per_s: float
    amount: float

    @property
    def who(self) -> str:
        return (
            "The main process" if self.last["role"] == "main" else f"Worker {self.last['worker']}"
        )


class _Point(NamedTuple):
    time_s: float
    amount: int


class _BatchSize(NamedTuple):
    bytes: float = 0.0
    shared_bytes: float = 0.0
    storages: float = 0.0


def copy_on_access(case: Case) -> Finding | None:
    """Any forked worker copies some of the heap, so the dataset must also have much to copy."""
    collection = case.loader["largest_collection"]
    readings = [each for each in case.select(schema.Memory) if each["role"] == "worker"]
    if case.loader["start_method"] != "fork" or not (collection and readings):
        return None
    copied = min(measured(highest(each["copied_bytes"] for each in readings)), collection["bytes"])
    if copied < COPIED_BYTES:
        return None
    workers, (used, limit) = case.workers * case.local_ranks, _memory(case)
    eventual, is_built_in = workers * collection["bytes"], case.is_settable("dataset.serialize")
    is_tight = eventual > used / 10 and used + eventual - workers * copied > TIGHT * limit
    fix = "keep the records in one NumPy array or tensor"
    return Finding(
        "warning" if is_tight else "info",
        f"{collection['name']} holds {collection['items']:,} Python objects, and each forked "
        f"worker copies those that it reads: up to {units.size(copied)} so far, and about "
        f"{units.size(eventual)} for all workers in the end.",
        "dataset.serialize=true" if is_built_in else fix,
        {"copied_bytes": copied, "eventual_bytes": eventual, "limit_bytes": limit}
        | {"name": collection["name"]},
        overrides={"dataset.serialize": True} if is_built_in else {},
    )


def memory_growth(case: Case) -> Finding | None:
    slack = HEAP_GROWTH_BYTES + SETTLING_BATCHES * _batch(case).bytes
    growths = _growths(case, lambda reading: reading["heap_bytes"], slack)
    if not growths:
        return None
    worst, (used, limit) = growths[0], _memory(case)
    is_main = worst.last["role"] == "main"
    per_s = worst.per_s * case.local_ranks * (1 if is_main else case.workers or 1)
    left_s = max(0.0, limit - used) / per_s
    severity, outlook = _outlook(case, worst, left_s, "memory")
    owner = "dataset"
    if is_main:
        owner = "training loop" if case.workers else "dataset or the training loop"
    return Finding(
        severity,
        f"{worst.who} has grown by {units.size(worst.amount)}, at {units.size(worst.per_s)} a "
        f"second. {outlook}",
        f"bound the cache, or drop what is kept, in the {owner}",
        {
            "role": worst.last["role"],
            "bytes_per_s": per_s,
            "left_s": left_s,
            "grown_bytes": worst.amount,
        },
    )


def descriptor_growth(case: Case) -> Finding | None:
    queued = 2 * (case.loader["prefetch_factor"] or 0) * _batch(case).storages
    growths = _growths(case, lambda reading: reading["descriptors"], DESCRIPTOR_GROWTH + queued)
    fix = "close the files that a sample opens, and clone() the tensors of any batch that you keep"
    if re.search(NO_DESCRIPTORS, case.error):
        if not growths and _batch(case).storages > DESCRIPTOR_GROWTH:
            fix = "put fewer tensors in a batch"
        limit = highest(each["descriptor_limit"] for each in case.select(schema.Process))
        message = "A process ran out of file descriptors" + (f", at {limit:,}." if limit else ".")
        return Finding("critical", message, f"{fix}; or raise ulimit -n", {"limit": limit})
    if not growths:
        return None
    worst = growths[0]
    count, limit = measured(worst.last["descriptors"]), measured(worst.last["descriptor_limit"])
    left_s = max(0, limit - count) / worst.per_s
    severity, outlook = _outlook(case, worst, left_s, f"the limit of {limit:,}")
    return Finding(
        severity,
        f"{worst.who} has {count:,} open files, and {units.number(worst.per_s)} more each second. "
        f"{outlook}",
        fix,
        {
            "role": worst.last["role"],
            "descriptors": count,
            "per_s": worst.per_s,
            "limit": limit,
            "left_s": left_s,
        },
        explains=("memory_growth",),
    )


def shm_shortage(case: Case) -> Finding | None:
    """Every queue fills up as soon as the consumer pauses, as for a checkpoint."""
    free, size = case.header["environment"]["shm_free_bytes"], _batch(case).shared_bytes
    prefetch = case.loader["prefetch_factor"] or 2
    need = (
        size * (case.workers * prefetch + 2) * case.local_ranks if case.has_worker_processes else 0
    )
    has_run_out = bool(SHM_ERROR.search(case.error)) and (not free or not need or need > free / 4)
    if not has_run_out and (not free or need < SHM_TIGHT * free):
        return None
    message = f"/dev/shm has {units.size(free)} free."
    if need:
        message = f"Batches in flight need up to {units.size(need)} of shared memory, and {message}"
    if has_run_out:
        message = f"Shared memory ran out, which shows as a bus error or a failed write. {message}"
    fits = size and size * (case.workers + 2) * case.local_ranks < SHM_TIGHT * (free or 0)
    room = f"docker run --shm-size={max(1, round(2 * need / 2**30 + 0.5))}g"
    return Finding(
        "critical" if has_run_out or need > measured(free) else "info",
        message,
        f"give /dev/shm more room ({room}), or "
        + (case.typed(prefetch_factor=1) if fits else "use fewer workers or smaller batches"),
        {"needed_bytes": need or None, "free_bytes": free},
        overrides=case.overrides(prefetch_factor=1) if fits else {},
    )


def _batch(case: Case) -> _BatchSize:
    """These rules must also work before any batch is weighed, so then they allow for none."""
    if not (handover := case.one(schema.Handover)):
        return _BatchSize()
    sizes = handover["batch_bytes"], handover["batch_shared_bytes"], handover["batch_storages"]
    return _BatchSize(*(size or 0.0 for size in sizes))


def _growths(
    case: Case, figure: Callable[[schema.Process], int | None], least: float
) -> list[Growth]:
    """The processes whose floor rose from each third of the run to the next, the fastest first."""
    first_batch = min(
        (w["time_s"] for w in case.select(schema.Window) if w["index"] or w["epoch"]), default=0
    )
    readings = (
        p
        for p in case.select(schema.Process)
        if figure(p) is not None and p["time_s"] > first_batch
    )
    found = []
    for own in group(readings, lambda each: (each["node"], each["pid"])).values():
        points = [_Point(each["time_s"], measured(figure(each))) for each in own]
        if len(points) < 4 or points[-1].time_s - points[0].time_s < 1.5:
            continue
        cuts = [round(len(points) * third / 3) for third in range(4)]
        early, middle, late = (
            min(reversed(points[cuts[n] : cuts[n + 1]]), key=lambda p: p.amount) for n in range(3)
        )
        before, after = _slope(early, middle), _slope(middle, late)
        is_rising = after > 0 and min(before, after) > max(before, after) / 4
        has_risen_lately = points[-1].amount > points[-3].amount
        is_still_rising = has_risen_lately and _slope(points[-4], points[-1]) > after / 4
        if is_rising and is_still_rising and late.amount - early.amount >= least:
            found.append(Growth(own[-1], after, points[-1].amount - early.amount))
    return sorted(found, key=lambda growth: -growth.per_s)


def _slope(start: _Point, end: _Point) -> float:
    return (end.amount - start.amount) / max(1e-3, end.time_s - start.time_s)


def _outlook(case: Case, growth: Growth, left_s: float, what: str) -> tuple[schema.Severity, str]:
    is_restarted = growth.last["role"] == "worker" and not case.loader["persistent_workers"]
    if (
        is_restarted
        and case.epoch_batches
        and case.batch_s
        and case.epoch_batches * case.batch_s < left_s
    ):
        return "info", "The workers end with each epoch, before that matters."
    severity: schema.Severity = (
        "critical" if left_s < SOON_S else "warning" if left_s < WITHIN_A_RUN_S else "info"
    )
    return severity, f"At that rate, {what} runs out in {units.duration(left_s)}."


def _memory(case: Case) -> tuple[float, float]:
    """What is in use, and what there is: of the container, or else the machine."""
    environment, usage = case.header["environment"], case.select(schema.Usage)
    if limit := environment["memory_limit_bytes"]:
        return measured(highest(each["peak_memory_bytes"] for each in usage)), limit
    return measured(highest(each["machine_used_bytes"] for each in usage)), environment["ram_bytes"]
