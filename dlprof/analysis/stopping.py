"""Decides when a measurement has gone on long enough."""

from dataclasses import dataclass

from dlprof.analysis.interval import half_width
from dlprof.analysis.steady import Estimate, total_rate
from dlprof.config.measure import Measure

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
# It sees two epochs to their end if one takes no longer than this, since restarts then matter.
SHORT_EPOCH_S = 5.0


@dataclass(frozen=True)
class Decision:
    reason: str | None
    remaining_s: float | None = None
    activity: str = "measuring"  # with what it waits for, which is why an ETA can stand still


def decide(ranks: list[Estimate], running_s: float, epochs: int, measure: Measure) -> Decision:
    """`running_s` counts from the first batch, and `epochs` are the complete ones."""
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


def decide_turn(
    ranks: list[Estimate], epochs: int, epoch_s: float | None, measure: Measure
) -> Decision:
    """For one of a pair of runs. Start-up does not count, however long it takes."""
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
    """The longest steady window once there are blocks enough, and while there are not."""
    if measure.max_seconds:
        return measure.max_seconds, measure.max_seconds
    # Halving an interval takes four times as long.
    brief = BRIEF_S * max(1.0, Measure.precision / measure.precision) ** 2
    return max(brief, measure.min_seconds), max(brief, measure.min_seconds, LONGEST_S)
