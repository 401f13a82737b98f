"""Decides when a measurement has gone on long enough."""

from dataclasses import dataclass

from dlprof.analysis.interval import half_width
from dlprof.analysis.steady import Estimate, total_rate
from dlprof.measure import Measure

# A handful of blocks can agree closely and still have missed every stall.
MIN_BLOCKS = 20
# Ramps, restarts and a draining backlog may stretch a run to this many times max_seconds.
PATIENCE = 2.0
# Whole epochs to time for a dataset that has no steady state: the first, and two to compare.
SMALL_EPOCHS = 3


@dataclass(frozen=True)
class Decision:
    reason: str | None
    remaining_s: float | None = None


def decide(ranks: list[Estimate], running_s: float, epochs: int, measure: Measure) -> Decision:
    """`running_s` counts from the first batch, and `epochs` are the complete ones."""
    shortest = min(measure.min_seconds, measure.max_seconds)
    bases = {rank.basis for rank in ranks}
    if "nothing" in bases:
        return Decision(None)
    if "epochs" in bases:
        is_enough = epochs >= SMALL_EPOCHS and running_s >= shortest
        return Decision("too_small" if is_enough or running_s >= measure.max_seconds else None)
    seconds = min(rank.seconds for rank in ranks)
    blocks = min(len(rank.blocks) for rank in ranks)
    patience_left = PATIENCE * measure.max_seconds - running_s
    needed = measure.max_seconds
    if bases == {"steady"}:
        needed = max(shortest, seconds * MIN_BLOCKS / blocks)
        if seconds >= shortest and blocks >= MIN_BLOCKS:
            width = half_width(*total_rate(ranks)) or 0.0
            if width <= measure.precision:
                return Decision("precise")
            needed = seconds * (width / measure.precision) ** 2
        if seconds >= measure.max_seconds:
            return Decision("max_seconds")
    elif seconds >= measure.max_seconds:
        needed = float("inf")
    if patience_left <= 0 and blocks >= 2:
        return Decision("max_seconds")
    left = needed if needed == float("inf") else min(needed, measure.max_seconds) - seconds
    return Decision(None, max(0.0, min(left, patience_left)))
