"""Rules on what can run out or keeps growing: memory, shared memory and open files."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.diagnosis.case import Case, Finding
from dlprof.analysis.diagnosis.spots import Spot, spot_at
from dlprof.errors import NO_DESCRIPTORS
from dlprof.records import group, highest, measured, schema

MIB = 1 << 20
COPIED_BYTES = 24 * MIB
# Memory is ample until this share of it is in use.
TIGHT = 0.5
SHM_TIGHT = 0.7
SHM_ERROR = re.compile(r"Shared memory ran out")


class BatchFootprint(NamedTuple):
    bytes: float = 0.0
    shared_bytes: float = 0.0
    storages: float = 0.0


def copy_on_access(case: Case) -> Finding | None:
    """Report a large collection that forked workers copy. Some of any heap is copied anyway."""
    collection = case.loader["largest_collection"]
    readings = [each for each in case.select(schema.Memory) if each["role"] == "worker"]
    if case.loader["start_method"] != "fork" or not (collection and readings):
        return None
    copied = min(measured(highest(each["copied_bytes"] for each in readings)), collection["bytes"])
    if copied < COPIED_BYTES:
        return None
    workers, (used, limit) = case.workers * case.local_ranks, memory_of(case)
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
        spot=spot_at(collection.get("frame")),
    )


def shm_shortage(case: Case) -> Finding | None:
    """Report too little /dev/shm for full queues, which any pause such as a checkpoint causes."""
    free, size = case.header["environment"]["shm_free_bytes"], batch_footprint(case).shared_bytes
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


def batch_footprint(case: Case) -> BatchFootprint:
    """Return a batch's sizes, or zeros, since these rules must work before any is measured."""
    if not (handover := case.one(schema.Handover)):
        return BatchFootprint()
    sizes = handover["batch_bytes"], handover["batch_shared_bytes"], handover["batch_storages"]
    return BatchFootprint(*(size or 0.0 for size in sizes))


def memory_of(case: Case) -> tuple[float, float]:
    """Return the bytes in use and the limit, of the container or else of the machine."""
    environment, usage = case.header["environment"], case.select(schema.Usage)
    if limit := environment["memory_limit_bytes"]:
        return measured(highest(each["peak_memory_bytes"] for each in usage)), limit
    return measured(highest(each["machine_used_bytes"] for each in usage)), environment["ram_bytes"]


HEAP_GROWTH_BYTES, DESCRIPTOR_GROWTH = 16 * MIB, 24
# A sound heap swings, and at first creeps up, by about this many batches.
SETTLING_BATCHES = 4
# An allocator may take this long to warm up, so shorter growth gives no forecast.
LASTING_S, LASTING_BATCHES = 20.0, 32
MUCH_BYTES = 1e9
SOON_S, WITHIN_A_RUN_S = 600, 86400


@dataclass(frozen=True)
class Growth:
    """A steady rise in one process's heap or open files."""

    last: schema.Process
    per_s: float
    amount: float
    lasted_s: float

    @property
    def who(self) -> str:
        return (
            "The main process" if self.last["role"] == "main" else f"Worker {self.last['worker']}"
        )


class _Point(NamedTuple):
    time_s: float
    amount: int


class _Cause(NamedTuple):
    sentence: str
    fix: str
    spot: Spot | None


def memory_growth(case: Case) -> Finding | None:
    slack = HEAP_GROWTH_BYTES + SETTLING_BATCHES * batch_footprint(case).bytes
    growths = _growths(case, lambda reading: reading["heap_bytes"], slack)
    if not growths:
        return None
    worst, (used, limit) = growths[0], memory_of(case)
    is_main = worst.last["role"] == "main"
    per_s = worst.per_s * case.local_ranks * (1 if is_main else case.workers or 1)
    left_s = max(0.0, limit - used) / per_s
    severity, outlook = _outlook(case, worst, left_s, "memory")
    cause = None if is_main and case.workers else _cause(case)
    is_warming_up = case.result["batches"] < LASTING_BATCHES and worst.amount < MUCH_BYTES
    if worst.lasted_s < LASTING_S or is_warming_up:
        is_telling = cause is not None or worst.amount >= MUCH_BYTES
        severity = "warning" if is_telling and severity != "info" else "info"
        outlook = f"That is over only {units.duration(worst.lasted_s)}, too short for a forecast."
    owner = "dataset"
    if is_main:
        owner = "training loop" if case.workers else "dataset or the training loop"
    said = (
        f"{worst.who} has grown by {units.size(worst.amount)}, at {units.size(worst.per_s)} a "
        f"second. {outlook}"
    )
    return Finding(
        severity,
        f"{said} {cause.sentence}" if cause else said,
        cause.fix if cause else f"bound the cache, or drop what is kept, in the {owner}",
        {
            "role": worst.last["role"],
            "bytes_per_s": per_s,
            "left_s": left_s,
            "grown_bytes": worst.amount,
        },
        spot=cause.spot if cause else None,
    )


def _cause(case: Case) -> _Cause | None:
    growing = max(case.clues("growing"), key=lambda each: int(each["detail"]), default=None)
    off = next(iter(case.clues("collector_off")), None)
    if growing:
        name, spot = growing["name"], spot_at(growing["frame"])
        where = f" ({spot.place})" if spot else ""
        also = " The garbage collector is off too." if off else ""
        sentence = f"What grows is {name}{where}: it has {int(growing['detail']):,} items.{also}"
        return _Cause(sentence, f"bound {name}, or drop it; each worker has its own copy", spot)
    if off:
        sentence = "The garbage collector is off, so objects that refer to each other stay."
        return _Cause(sentence, "call gc.enable() in worker_init_fn", spot_at(off["frame"]))
    return None


def kept_batches(case: Case) -> Finding | None:
    kept = case.one(schema.Kept)
    if kept is None or not case.batch_s:
        return None
    # One epoch is all that a loop is known to keep, until it has kept more.
    most, horizon = case.epoch_batches, "an epoch"
    if most is None or kept["batches"] > most:
        most, horizon = round(WITHIN_A_RUN_S / case.batch_s), "a day"
    if case.loader["dataset_length"] and not case.has_worker_processes and not _main_grows(case):
        return None  # the dataset's own tensors
    eventual, limit = most * kept["batch_bytes"], _descriptor_limit(case)
    holds_files = case.has_worker_processes and limit and most * kept["storages"] > limit
    if eventual < MUCH_BYTES and not holds_files:
        return None
    files = f" Each also holds an open file, of at most {limit:,}." if holds_files else ""
    spot = spot_at(kept["frame"])
    is_cycle = spot is not None and "cycle(" in spot.line["source"]
    return Finding(
        "critical" if re.search(NO_DESCRIPTORS, case.error) else "warning",
        f"The loop keeps {units.size(kept['batch_bytes'])} of every batch, and has for "
        f"{kept['batches']:,} batches. That comes to {units.size(eventual)} in {horizon}.{files}",
        "write `while True: yield from loader`, since itertools.cycle stores every batch"
        if is_cycle
        else "keep only what you need of a batch, and clone() that",
        {
            "batches": kept["batches"],
            "batch_bytes": kept["batch_bytes"],
            "eventual_bytes": eventual,
        },
        explains=("descriptor_growth", "memory_growth"),
        spot=spot,
    )


def _main_grows(case: Case) -> bool:
    return bool(_growths(case, lambda reading: reading["heap_bytes"], HEAP_GROWTH_BYTES))


def _descriptor_limit(case: Case) -> int | None:
    return highest(each["descriptor_limit"] for each in case.select(schema.Process))


def descriptor_growth(case: Case) -> Finding | None:
    queued = 2 * (case.loader["prefetch_factor"] or 0) * batch_footprint(case).storages
    growths = _growths(case, lambda reading: reading["descriptors"], DESCRIPTOR_GROWTH + queued)
    fix = "close the files that a sample opens, and clone() the tensors of any batch that you keep"
    if re.search(NO_DESCRIPTORS, case.error):
        if not growths and batch_footprint(case).storages > DESCRIPTOR_GROWTH:
            fix = "put fewer tensors in a batch"
        limit = _descriptor_limit(case)
        message = "A process ran out of file descriptors" + (f", at {limit:,}." if limit else ".")
        return Finding("critical", message, f"{fix}; or raise ulimit -n", {"limit": limit})
    if not growths:
        return None
    worst = growths[0]
    count, limit = measured(worst.last["descriptors"]), measured(worst.last["descriptor_limit"])
    left_s = max(0, limit - count) / worst.per_s
    severity, outlook = _outlook(case, worst, left_s, f"the limit of {limit:,}")
    cause = None if worst.last["role"] == "main" and case.workers else _cause(case)
    return Finding(
        severity,
        f"{worst.who} has {count:,} open files, and {units.number(worst.per_s)} more each second. "
        + (f"{outlook} {cause.sentence}" if cause else outlook),
        fix,
        {
            "role": worst.last["role"],
            "descriptors": count,
            "per_s": worst.per_s,
            "limit": limit,
            "left_s": left_s,
        },
        explains=("memory_growth",),
        spot=cause.spot if cause else None,
    )


def _growths(
    case: Case, figure: Callable[[schema.Process], int | None], least: float
) -> list[Growth]:
    """Find the processes whose floor rose from each third of the run to the next, fastest first."""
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
            lasted_s = points[-1].time_s - points[0].time_s
            found.append(Growth(own[-1], after, points[-1].amount - early.amount, lasted_s))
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
