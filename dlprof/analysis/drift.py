"""Finds patterns over a long run: a slowdown and what grew with it, and stalls that recur."""

from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.views import View
from dlprof.records import group, schema

# This many periods are compared at each end of a run. The start-up's period is left out.
ENDS = 3
SLOWER, LASTING = 1.25, 1.1  # in the median of the last ones, and in each of them
# A change begins and ends at these shares of its size, and is sudden if that takes so few periods.
BEGUN, DONE, SUDDEN = 0.15, 0.85, 3

Figure = Callable[[schema.Period], float | None]


class Change(NamedTuple):
    before_s: float
    after_s: float
    since_s: float
    is_sudden: bool


class Drift(NamedTuple):
    """A slowdown during a run, and the step or stage that grew with it."""

    batch: Change | None  # None while the workers still keep up
    cause: str | None
    of_cause: Change | None

    @property
    def message(self) -> str:
        said = "The workers are slowing down, though the training does not feel it yet."
        if self.batch:
            slower = units.times(self.batch.after_s / self.batch.before_s)
            said = (
                f"The run slowed down {_when(self.batch)}, and a batch now takes {slower} as long."
            )
        if not (self.cause and self.of_cause):
            return f"{said} Neither the step nor one stage accounts for it."
        before, after = map(units.seconds, self.of_cause[:2])
        when = "" if self.batch else f", {_when(self.of_cause)}"
        return f"{said} {self.cause} grew from {before} to {after}{when}."


def _when(change: Change) -> str:
    since = units.clock(change.since_s)
    return f"at {since}" if change.is_sudden else f"gradually from {since} on"


def drift(view: View) -> Drift | None:
    if not (trend := view.one(schema.Trend)):
        return None
    periods = trend["periods"][1:]
    batch, step = _change(periods, lambda p: p["batch_s"]), _change(periods, lambda p: p["step_s"])
    if batch and step and _growth(step) >= _growth(batch) / 2:
        return Drift(batch, "The training step itself", step)
    sample = _change(periods, lambda p: sum(p["stages"].values()) or None)
    names = dict.fromkeys(name for period in periods for name in period["stages"]) if sample else {}
    stages = {name: change for name in names if (change := _change(periods, _stage(name)))}
    if not stages:
        return Drift(batch, None, None) if batch else None
    name = max(stages, key=lambda each: _growth(stages[each]))
    return Drift(batch, f"A sample's stage {name!r}", stages[name])


def _stage(name: str) -> Figure:
    return lambda period: period["stages"].get(name)


def _growth(change: Change) -> float:
    return change.after_s - change.before_s


def _change(periods: list[schema.Period], figure: Figure) -> Change | None:
    known = [(each["time_s"], value) for each in periods if (value := figure(each)) is not None]
    if len(known) < 2 * ENDS:
        return None
    times, values = zip(*known, strict=True)
    before, after = median(values[:ENDS]), median(values[-ENDS:])
    if after <= SLOWER * before or min(values[-ENDS:]) < LASTING * before:
        return None
    smooth = [median(values[max(0, nth - 1) : nth + 2]) for nth in range(len(values))]
    shares = [(each - before) / (after - before) for each in smooth]
    begun = min(len(times) - 1, 1 + max((n for n, s in enumerate(shares) if s < BEGUN), default=0))
    done = next((n for n, share in enumerate(shares) if n >= begun and share > DONE), len(times))
    return Change(before, after, times[begun], done - begun < SUDDEN)


FEWEST_GAPS = 3
# Stalls recur if this share of the gaps between them is within this much of the median gap.
MOST, WITHIN = 0.75, 0.1


class Moment(NamedTuple):
    rank: int
    worker: int
    batch: int
    time_s: float


class Recurrence(NamedTuple):
    batches: float | None  # None if the stalls recur by time, not by batch count
    seconds: float
    is_per_worker: bool


def recurrence(moments: list[Moment], workers: int) -> Recurrence | None:
    """Return the period of the stalls on the rank that has the most, or None if they have none. The
    period may be one worker's, as when each reads its own shards."""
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
