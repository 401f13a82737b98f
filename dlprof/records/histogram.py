"""Histograms of durations, with bins 2% wide, so that percentiles are within 1%."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dlprof.records.schema import StoredHistogram

GROWTH = 1.02


class Histogram:
    """Counts durations. Bin `b` holds those nearest to `GROWTH ** b` nanoseconds."""

    def __init__(self, stored: Iterable[StoredHistogram] = ()) -> None:
        bins: list[int] = []
        counts: list[int] = []
        for part in stored:
            bins += part["bins"]
            counts += part["counts"]
        sums = np.bincount(bins, counts) if bins else np.zeros(0)
        used = sums.nonzero()[0]
        self._counts = Counter(
            dict(zip(used.tolist(), sums[used].astype(int).tolist(), strict=True))
        )

    @property
    def count(self) -> int:
        return self._counts.total()

    def add(self, nanoseconds: NDArray[np.int64]) -> None:
        bins = np.rint(np.log(np.maximum(nanoseconds, 1)) / math.log(GROWTH))
        self._counts.update(bins.astype(int).tolist())

    def stored(self) -> StoredHistogram:
        bins = sorted(self._counts)
        return {"bins": bins, "counts": [self._counts[b] for b in bins]}

    def buckets(self) -> list[tuple[float, int]]:
        """Return each bin's duration in seconds and its count, shortest first."""
        return [(1e-9 * GROWTH**b, count) for b, count in sorted(self._counts.items())]

    def percentile(self, percent: float) -> float | None:
        remaining = self.count * percent / 100
        for seconds, count in self.buckets():
            remaining -= count
            if remaining <= 0:
                return seconds
        return None

    def deviation(self) -> float | None:
        if self.count < 2:
            return None
        seconds, counts = zip(*self.buckets(), strict=True)
        return math.sqrt(max(0.0, float(np.cov(seconds, fweights=counts))))
