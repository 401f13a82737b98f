"""Finds the steady state among a rank's windows, its rate, and when it has been measured enough."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, cast

from dlprof.analysis.interval import Interval, half_width, rate_interval
from dlprof.analysis.times import TIMES, histogram_of
from dlprof.config.sections import Measure
from dlprof.records import group, schema, total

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
    """One rank's rate, with the windows or epochs that it is based on."""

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
        """Return the lower of the rates at which samples were consumed and produced."""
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
    """Return whether the workers mostly idle. If so, the queue is full, and its lead falls only
    because the steps have become quicker."""
    by_worker = zip_longest(*(each["worker_busy_s"] or () for each in windows), fillvalue=0.0)
    busiest_s = max(map(sum, by_worker), default=0.0)
    return 0 < busiest_s < IDLE * sum(each["duration_s"] for each in windows)


def is_whole(epoch: schema.Epoch, length: int | None) -> bool:
    return epoch["complete"] or epoch["batches"] == length


def _settled(stretch: list[schema.Window]) -> list[schema.Window]:
    """Return the windows of one epoch from where its backlog no longer falls.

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
    """Sum the ranks' rates. Errors add in full, as ranks share storage and wait for each other."""
    rates = [each.rate for each in estimates if each.rate is not None]
    intervals = [each.interval for each in estimates if each.interval]
    if not rates or len(rates) < len(estimates):
        return None, None
    if len(intervals) < len(estimates):
        return sum(rates), None
    return sum(rates), (sum(low for low, _ in intervals), sum(high for _, high in intervals))


# A handful of blocks can agree closely and still have missed every stall.
MIN_BLOCKS = 20
# Without measure.max_seconds, a window lasts this long; or longer, to gather MIN_BLOCKS.
BRIEF_S = 4.0
LONGEST_S = 20.0
# An interval wider than this is too vague to act on. The window then runs on to LONGEST_S, since
# stopping as soon as it narrowed would favour the stretches that were lucky.
VAGUE = 0.15
# Ramps, restarts and a draining backlog may stretch a run to this many times max_seconds.
PATIENCE = 2.0
# Whole epochs to time for a dataset that has no steady state: the first, and two to compare.
SMALL_EPOCHS = 3
# One of a pair of runs needs no interval of its own, and so fewer blocks.
TURN_BLOCKS = 8
# Such a run finishes two epochs if one takes no longer than this, since restarts then matter.
SHORT_EPOCH_S = 5.0


@dataclass(frozen=True)
class Decision:
    """Whether to stop measuring. `reason` is None to go on."""

    reason: str | None
    remaining_s: float | None = None
    activity: str = "measuring"  # says what it waits for, to explain an ETA that stands still


def decide_stop(ranks: list[Estimate], running_s: float, epochs: int, measure: Measure) -> Decision:
    """Decide whether to stop, `running_s` after the first batch and with `epochs` complete."""
    bases = {rank.basis for rank in ranks}
    if "nothing" in bases:
        return Decision(None, activity="warming up")
    brief, longest = _time_limits(measure)
    shortest = min(measure.min_seconds, longest)
    if "epochs" in bases:
        is_enough = epochs >= SMALL_EPOCHS and running_s >= shortest
        return Decision("too_small" if is_enough or running_s >= longest else None)
    seconds = min(rank.seconds for rank in ranks)
    blocks = min(len(rank.blocks) for rank in ranks)
    remaining, activity = PATIENCE * longest - running_s, "waiting for a steady state"
    if bases == {"steady"}:
        needed = max(shortest, seconds * MIN_BLOCKS / blocks)
        is_slow = needed > brief and blocks < MIN_BLOCKS
        activity = f"measuring round {blocks} of {MIN_BLOCKS}" if is_slow else "measuring"
        if seconds >= shortest and blocks >= MIN_BLOCKS:
            width = half_width(*total_rate(ranks)) or 0.0
            if width <= measure.precision:
                return Decision("precise")
            is_extended = width > VAGUE or seconds > 1.25 * max(brief, needed)
            needed = longest if is_extended else brief
            activity = "measuring for longer, as the rate varies" if needed > brief else "measuring"
        remaining = min(remaining, min(needed, longest) - seconds)
    reason = "max_seconds" if remaining <= 0 and blocks >= 2 else None
    return Decision(reason, max(0.0, remaining), activity)


def decide_pair_stop(
    ranks: list[Estimate], epochs: int, epoch_s: float | None, measure: Measure
) -> Decision:
    """Decide whether to stop one of a pair of runs. Start-up does not count, however long it is."""
    seconds = min(rank.seconds for rank in ranks)
    blocks = min(len(rank.blocks) for rank in ranks)
    if blocks >= 2 and seconds >= _time_limits(measure)[1]:
        return Decision("max_seconds")
    is_settled = all(rank.basis in ("steady", "epochs") for rank in ranks) and blocks >= TURN_BLOCKS
    awaits_epochs = epoch_s is not None and epoch_s <= SHORT_EPOCH_S and epochs < 2
    has_a_rate = (is_settled and not awaits_epochs) or epochs >= SMALL_EPOCHS
    # Short epochs are mostly ramp and tail, and it is their whole time that is compared.
    seconds = max(seconds, (epochs - 1) * (epoch_s or 0.0))
    return Decision("turn_over" if has_a_rate and seconds >= measure.min_seconds else None)


def _time_limits(measure: Measure) -> tuple[float, float]:
    """Return how long to measure at most: with enough blocks, and while there are too few."""
    if measure.max_seconds:
        return measure.max_seconds, measure.max_seconds
    # Halving an interval takes four times as long.
    brief = BRIEF_S * max(1.0, Measure.precision / measure.precision) ** 2
    return max(brief, measure.min_seconds), max(brief, measure.min_seconds, LONGEST_S)


SUMMED = (
    *("duration_s", "batches", "samples", "images", "wait_s", "transfer_s", "step_s", "make_s"),
    *("receive_s", "pin_s", "ready_s", "lag_s"),
)


def thin_windows(windows: list[schema.Window], most: int) -> list[schema.Window]:
    found = estimate(windows, [])
    if len(windows) <= most or found.basis != "steady":
        return windows
    steady = cast(list[schema.Window], found.blocks)
    stride, chosen = -(-len(steady) // most), set(map(id, steady))
    joined = [_joined(steady[at : at + stride], "body") for at in range(0, len(steady), stride)]
    others = group((each for each in windows if id(each) not in chosen), lambda e: e["phase"])
    joined += [_joined(own, "ramp" if phase == "body" else phase) for phase, own in others.items()]
    return sorted(joined, key=lambda each: each["time_s"])


def _joined(windows: list[schema.Window], phase: schema.Phase) -> schema.Window:
    """Join windows into one. Leads are dropped, since the steady windows are known by now."""
    loose: list[Any] = windows
    joined = loose[0] | {key: total(each[key] for each in loose) for key in SUMMED}
    idle = [each["idle_s"] for each in windows]
    busy = [each["worker_busy_s"] for each in windows]
    histograms = {name: histogram_of(windows, name) for name in TIMES}
    joined |= {
        "phase": phase,
        "idle_s": None if None in idle else total(idle),
        "lead_start_s": None,
        "lead_end_s": None,
        "worker_busy_s": [
            sum(own[worker] for own in busy if worker < len(own))
            for worker in range(max(map(len, busy)))
        ],
        "histograms": {name: each.stored() for name, each in histograms.items() if each.count},
    }
    return cast(schema.Window, joined)
