"""Computes 95% confidence intervals for rates and their ratios."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

from dlprof.records import schema

Interval = tuple[float, float]

# Neighbouring rounds are correlated, so they are joined into at most this many blocks.
MAX_BLOCKS = 24
RESAMPLES = 2000
ERROR_RATE = 0.05
ANGLES = 4000


@functools.cache
def student_t(degrees: int, error_rate: float = ERROR_RATE) -> float:
    """Return the two-sided critical value of Student's t. As a function of an angle, its density is
    a power of the cosine, which is integrated from the tail."""
    angles = np.linspace(math.pi / 2, 0, ANGLES)
    density = np.cos(angles) ** (degrees - 1)
    tail = np.append(0, np.cumsum(density[1:] + density[:-1]))
    return math.sqrt(degrees) * math.tan(np.interp(error_rate * tail[-1], tail, angles))


def rate_interval(samples: Sequence[float], seconds: Sequence[float]) -> Interval | None:
    """Return the interval of total samples over total seconds, from consecutive stretches.

    Blocks are resampled with Dirichlet weights. Each side gets one more copy of its most extreme
    block, since a run that met one stall could as well have met two. Student's interval takes
    over where it is wider, which is when the blocks are few.
    """
    blocks = min(len(samples), MAX_BLOCKS)
    if blocks < 2 or not sum(samples):
        return None
    starts = np.arange(blocks) * len(samples) // blocks
    work, time = (np.add.reduceat(np.asarray(x, float), starts) for x in (samples, seconds))
    cost = time.sum() / work.sum()
    excess = time - cost * work
    error = student_t(blocks - 1) * excess.std(ddof=1) / math.sqrt(blocks) / work.mean()
    weights = np.random.default_rng(0).exponential(size=(RESAMPLES, blocks + 1))

    def resampled_cost(extra: int, quantile: float) -> float:
        # Not a matrix product, which would wake BLAS's threads on the cores being measured.
        spent, done = ((weights * np.append(x, x[extra])).sum(axis=1) for x in (time, work))
        return float(np.quantile(spent / done, quantile))

    slowest = max(resampled_cost(int(excess.argmax()), 0.975), cost + error)
    fastest = min(resampled_cost(int(excess.argmin()), 0.025), cost**2 / (cost + error))
    return float(1 / slowest), float(1 / fastest)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Return the interval of the mean of independent values, such as the rates of repeats."""
    if len(values) < 2:
        return None
    error = student_t(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return max(0.0, fmean(values) - error), fmean(values) + error


def half_width(rate: float | None, interval: Sequence[float] | None) -> float | None:
    """Return half of the interval's width, as a share of `rate`."""
    return (interval[1] - interval[0]) / 2 / rate if rate and interval else None


def ratio_interval(top: schema.Rate, bottom: schema.Rate) -> Interval | None:
    """Return the interval of one rate over another, taking their errors as independent."""
    top_rate, top_ends = top["samples_per_s"], top["samples_per_s_ci95"]
    bottom_rate, bottom_ends = bottom["samples_per_s"], bottom["samples_per_s_ci95"]
    if not (top_rate and top_ends and bottom_rate and bottom_ends):
        return None
    top_down, top_up = (math.log(max(end / top_rate, 1e-9)) for end in top_ends)
    bottom_down, bottom_up = (math.log(max(end / bottom_rate, 1e-9)) for end in bottom_ends)
    ratio = top_rate / bottom_rate
    down, up = math.hypot(top_down, bottom_up), math.hypot(top_up, bottom_down)
    return ratio / math.exp(down), ratio * math.exp(up)


def ratio_of_means(
    top: Sequence[float], bottom: Sequence[float], least: float = 0.0
) -> tuple[float, Interval | None]:
    """Return the ratio of two means of positive repeats, and its interval of at least ±`least`."""
    logs = [[math.log(value) for value in each] for each in (top, bottom)]
    ratio, degrees = fmean(top) / fmean(bottom), len(top) + len(bottom) - 2
    if min(len(top), len(bottom)) < 2:
        return ratio, None
    pooled = sum((len(each) - 1) * stdev(each) ** 2 for each in logs) / degrees
    error = max(least, student_t(degrees) * math.sqrt(pooled * (1 / len(top) + 1 / len(bottom))))
    return ratio, (ratio / math.exp(error), ratio * math.exp(error))
