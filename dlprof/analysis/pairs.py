"""Estimates B's speed against A's from pairs of runs, as a sequential test.

The result is tested after every pair, so each test may only spend a part of the 5% chance of
error. The early ones spend little, and the last one has what is left.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, linear_regression
from typing import NamedTuple

from dlprof.analysis.interval import Interval, student_t
from dlprof.records import known, schema

# The outcome `level` rules out a change of this much.
MARGIN = 0.05
# No interval is narrower, since a few pairs can agree by luck.
NARROWEST = 0.01
MIN_PAIRS = 3
# Summed over all tests, and over those before the last. The rest of the 5% is for non-normal noise.
ERROR_RATE, EARLY_ERROR_RATE = 0.04, 0.015
# The cores' own speed is taken out from this many pairs on, as that costs a degree of freedom.
FIRST_CORRECTED = 6
# A side that keeps more cores busy may slow them itself, and that must not be taken out.
ALIKE_CORES = 0.15


class TimedRun(NamedTuple):
    """The measurements of one run of A or B."""

    rate: float
    core_speed: float | None = None  # during the run, in any unit
    busy_cores: float | None = None
    epoch_rate: float | None = None  # with the restarts; it counts if every run has one


Pair = tuple[TimedRun, TimedRun]


@dataclass(frozen=True)
class SpeedupEstimate:
    """B's speed against A's, as estimated from the pairs so far."""

    pairs: int
    rates: tuple[float, float]  # of A and B, at one speed of the cores
    is_by_epochs: bool
    interval: Interval | None
    outcome: schema.ProofOutcome
    is_corrected: bool = False  # for the speed of the cores
    standard_error: float | None = None  # of the speedup's logarithm
    margin: float = MARGIN  # the change that was to be ruled out

    @property
    def speedup(self) -> float:
        return self.rates[1] / self.rates[0]

    @property
    def smallest_change(self) -> float | None:
        """Return the smallest change in speed that would have stood out from the noise."""
        return self.interval[1] / self.speedup - 1 if self.interval else None

    def pairs_needed(self) -> int:
        """Estimate the pairs needed to show the apparent change, or to rule out one of `margin`."""
        if self.standard_error is None:
            return 2 * MIN_PAIRS
        change = abs(math.log(self.speedup))
        room = max(change, math.log1p(self.margin) - change)
        # With three standard errors of room, a second try is likely to get there.
        return max(self.pairs + 2, math.ceil(self.pairs * (3 * self.standard_error / room) ** 2))


def estimate_speedup(
    pairs: Sequence[Pair], is_last: bool, margin: float = MARGIN, narrowest: float = NARROWEST
) -> SpeedupEstimate:
    count = len(pairs)
    is_by_epochs = all(turn.epoch_rate for pair in pairs for turn in pair)
    logs = [
        [
            math.log(turn.epoch_rate if is_by_epochs and turn.epoch_rate else turn.rate)
            for turn in pair
        ]
        for pair in pairs
    ]
    gains, middle = [b - a for a, b in logs], fmean(map(fmean, logs))

    def rates(gain: float) -> tuple[float, float]:
        return math.exp(middle - gain / 2), math.exp(middle + gain / 2)

    if count < (2 if is_last else MIN_PAIRS):
        return SpeedupEstimate(count, rates(fmean(gains)), is_by_epochs, None, "undecided")
    drifts = _drifts(pairs)
    gain, error = _corrected(gains, drifts) if drifts else _mean(gains)
    degrees = count - (2 if drifts else 1)
    reach = max(narrowest, student_t(degrees, _error_rate(count, is_last)) * error)
    interval = math.exp(gain - reach), math.exp(gain + reach)
    outcome = outcome_of(interval, margin)
    return SpeedupEstimate(
        count, rates(gain), is_by_epochs, interval, outcome, bool(drifts), error, margin
    )


def _error_rate(count: int, is_last: bool) -> float:
    """Return the error rate for the test after `count` pairs. All add up to at most ERROR_RATE."""

    def spent_by(look: int) -> float:
        return EARLY_ERROR_RATE * max(0.0, 1 - (MIN_PAIRS - 1) / look)

    return (ERROR_RATE if is_last else spent_by(count)) - spent_by(count - 1)


def outcome_of(interval: Interval, margin: float = MARGIN) -> schema.ProofOutcome:
    low, high = interval
    if 1 / (1 + margin) < low and high < 1 + margin:
        return "level"
    return "faster" if low > 1 else "slower" if high < 1 else "undecided"


def _drifts(pairs: Sequence[Pair]) -> list[float] | None:
    """Return each pair's log ratio of B's core speed to A's. Return None if too few are known, or
    if B may have caused the difference itself."""
    drifts = [
        math.log(b.core_speed / a.core_speed) for a, b in pairs if a.core_speed and b.core_speed
    ]
    if len(drifts) < max(FIRST_CORRECTED, len(pairs)) or len(set(drifts)) == 1:
        return None
    busy_a, busy_b = (known(turn.busy_cores for turn in side) for side in zip(*pairs, strict=True))
    if not (busy_a and busy_b):
        return None
    are_alike = math.isclose(fmean(busy_a), fmean(busy_b), rel_tol=ALIKE_CORES)
    return drifts if are_alike else None


def _mean(gains: list[float]) -> tuple[float, float]:
    """Return the mean gain and its standard error."""
    mean, count = fmean(gains), len(gains)
    variance = sum((gain - mean) ** 2 for gain in gains) / (count - 1)
    return mean, math.sqrt(variance / count)


def _corrected(gains: list[float], drifts: list[float]) -> tuple[float, float]:
    """Regress the gains on the drifts. Return the gain at zero drift, and its standard error."""
    count, centre = len(gains), fmean(drifts)
    slope, gain = linear_regression(drifts, gains)
    misses = (each - gain - slope * drift for each, drift in zip(gains, drifts, strict=True))
    variance = sum(miss**2 for miss in misses) / (count - 2)
    spread = sum((drift - centre) ** 2 for drift in drifts)
    return gain, math.sqrt(variance * (1 / count + centre**2 / spread))
