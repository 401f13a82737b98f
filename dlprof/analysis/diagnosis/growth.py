"""Rules on what keeps growing: a heap, open files, or the batches that a loop keeps."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.diagnosis.case import Case, Finding
from dlprof.analysis.diagnosis.resources import MIB, batch_size_of, memory_of
from dlprof.analysis.diagnosis.spots import Spot, at
from dlprof.errors import NO_DESCRIPTORS
from dlprof.records import group, highest, measured, schema

HEAP_GROWTH_BYTES, DESCRIPTOR_GROWTH = 16 * MIB, 24
# A sound heap swings, and at first creeps up, by about this many batches.
SETTLING_BATCHES = 4
# An allocator may take this long to warm up, so shorter growth gives no forecast.
LASTING_S, LASTING_BATCHES = 20.0, 32
MUCH_BYTES = 1e9
SOON_S, WITHIN_A_RUN_S = 600, 86400


@dataclass(frozen=True)
class Growth:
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
    slack = HEAP_GROWTH_BYTES + SETTLING_BATCHES * batch_size_of(case).bytes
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
        name, spot = growing["name"], at(growing["frame"])
        where = f" ({spot.place})" if spot else ""
        also = " The garbage collector is off too." if off else ""
        sentence = f"What grows is {name}{where}: it has {int(growing['detail']):,} items.{also}"
        return _Cause(sentence, f"bound {name}, or drop it; each worker has its own copy", spot)
    if off:
        sentence = "The garbage collector is off, so objects that refer to each other stay."
        return _Cause(sentence, "call gc.enable() in worker_init_fn", at(off["frame"]))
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
    spot = at(kept["frame"])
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
    queued = 2 * (case.loader["prefetch_factor"] or 0) * batch_size_of(case).storages
    growths = _growths(case, lambda reading: reading["descriptors"], DESCRIPTOR_GROWTH + queued)
    fix = "close the files that a sample opens, and clone() the tensors of any batch that you keep"
    if re.search(NO_DESCRIPTORS, case.error):
        if not growths and batch_size_of(case).storages > DESCRIPTOR_GROWTH:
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
