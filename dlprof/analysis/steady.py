"""Finds the steady state among one rank's windows, and the rate in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from dlprof.analysis.interval import Interval, rate_interval
from dlprof.records import group, schema

# Fewer windows than this say too little about a trend to be called steady.
MIN_WINDOWS = 3
# A stretch this long stands on its own, however long the backlog took to drain before it.
LONG_STRETCH = 20
# A backlog that falls more slowly than twice this, in seconds a second, is level.
LEVEL = 0.0025
# Workers that are busy for less than this share of the time are keeping up.
IDLE = 0.5

Block = schema.Window | schema.Epoch


@dataclass(frozen=True)
class Estimate:
    basis: schema.Basis
    blocks: Sequence[Block]
    drained_s: float = 0.0  # time that the consumer saved by using up a backlog

    @property
    def samples(self) -> int:
        return sum(block["samples"] for block in self.blocks)

    @property
    def seconds(self) -> float:
        return float(sum(block["duration_s"] for block in self.blocks))

    @property
    def rate(self) -> float | None:
        """The lower of what was consumed and what was produced."""
        return self.samples / (self.seconds + self.drained_s) if self.blocks else None

    @cached_property
    def interval(self) -> Interval | None:
        consumed = rate_interval(
            [b["samples"] for b in self.blocks], [b["duration_s"] for b in self.blocks]
        )
        if consumed is None:
            return None
        # The truth lies between the produced and the consumed rate.
        return consumed[0] * self.seconds / (self.seconds + self.drained_s), consumed[1]


def estimate(windows: list[schema.Window], epochs: list[schema.Epoch]) -> Estimate:
    body = [window for window in windows if window["phase"] == "body"]
    body = [window for window in body if window.get("settled")] or body
    stretches = list(group(body, lambda window: window["epoch"]).values())
    steady = [window for stretch in stretches for window in _settled(stretch)]
    if len(steady) >= MIN_WINDOWS:
        return Estimate("steady", steady)
    if stretches:
        drained = sum((s[0]["lead_start_s"] or 0) - (s[-1]["lead_end_s"] or 0) for s in stretches)
        return Estimate("body", body, 0.0 if _has_idle_workers(body) else max(0.0, drained))
    whole = [epoch for epoch in epochs if epoch["complete"] or epoch.get("restarted")]
    # The first epoch also pays for what happens only once.
    return Estimate("epochs" if whole else "nothing", whole[1:] or whole)


def _has_idle_workers(windows: list[schema.Window]) -> bool:
    """Then the queue is full, and its lead falls only because the steps have become quicker."""
    by_worker = zip_longest(*(each["worker_busy_s"] or () for each in windows), fillvalue=0.0)
    busiest_s = max(map(sum, by_worker), default=0.0)
    return 0 < busiest_s < IDLE * sum(each["duration_s"] for each in windows)


def is_whole(epoch: schema.Epoch, length: int | None) -> bool:
    return epoch["complete"] or epoch["batches"] == length


def _settled(stretch: list[schema.Window]) -> list[schema.Window]:
    """The windows of one epoch from where its backlog no longer falls.

    The lead is how long finished batches had been waiting when they were asked for. The stretch
    settles at the first window whose lead is no higher than the mean of those still to come.
    """
    later_leads = sum((w["lead_end_s"] or 0) * w["duration_s"] for w in stretch)
    later_seconds = sum(w["duration_s"] for w in stretch)
    for skipped, window in enumerate(stretch):
        if (window["lead_start_s"] or 0) <= later_leads / later_seconds + LEVEL * later_seconds:
            kept = stretch[skipped:]
            # The last few windows of a steady fall can look level by chance.
            return kept if len(kept) >= min(skipped, LONG_STRETCH) else []
        later_leads -= (window["lead_end_s"] or 0) * window["duration_s"]
        later_seconds -= window["duration_s"]
    return []


def total_rate(estimates: list[Estimate]) -> tuple[float | None, Interval | None]:
    """Over ranks. Their errors add in full, since ranks share storage and wait for each other."""
    rates = [each.rate for each in estimates if each.rate is not None]
    intervals = [each.interval for each in estimates if each.interval]
    if not rates or len(rates) < len(estimates):
        return None, None
    if len(intervals) < len(estimates):
        return sum(rates), None
    return sum(rates), (sum(low for low, _ in intervals), sum(high for _, high in intervals))
