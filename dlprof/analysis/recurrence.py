"""Whether stalls come on a period."""

from itertools import pairwise
from statistics import median
from typing import NamedTuple

from dlprof.records import group

FEWEST_GAPS = 3
# They recur if this share of the gaps between them is within this much of the median gap.
MOST, WITHIN = 0.75, 0.1


class Moment(NamedTuple):
    rank: int
    worker: int
    batch: int
    time_s: float


class Recurrence(NamedTuple):
    batches: float | None  # None if they go by the clock
    seconds: float
    is_per_worker: bool


def recurrence(moments: list[Moment], workers: int) -> Recurrence | None:
    """On the rank that has the most. Each worker may have a period, as with its own shards."""
    own = max(group(moments, lambda each: each.rank).values(), key=len)
    # Workers that stall in the same round make one stall.
    apart = own[:1] + [b for a, b in pairwise(own) if b.batch - a.batch >= workers]
    by_worker = max(group(own, lambda each: each.worker).values(), key=len)
    for series, is_per_worker in ((apart, False), (by_worker, True)):
        batches = [float(b.batch - a.batch) for a, b in pairwise(series)]
        seconds = [b.time_s - a.time_s for a, b in pairwise(series)]
        if _are_even(batches):
            return Recurrence(median(batches), median(seconds), is_per_worker)
        if _are_even(seconds):
            return Recurrence(None, median(seconds), is_per_worker)
    return None


def _are_even(gaps: list[float]) -> bool:
    if len(gaps) < FEWEST_GAPS:
        return False
    usual = median(gaps)
    return sum(abs(each - usual) <= WITHIN * usual for each in gaps) >= MOST * len(gaps)
