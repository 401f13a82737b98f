"""Settings to try, and the time of an epoch under them."""

from dataclasses import dataclass
from statistics import median
from typing import Any

from dlprof.analysis.interval import half_width
from dlprof.analysis.views import View
from dlprof.records import measured, schema

# An epoch of a stream that never ended is taken to have this many batches.
ENDLESS_BATCHES = 1000
KEYS = {
    "workers": "loader.num_workers",
    "prefetch": "loader.prefetch_factor",
    "persistent": "loader.persistent_workers",
    "pinned": "loader.pin_memory",
    "method": "mp_context.method",
}


@dataclass(frozen=True)
class Candidate:
    workers: int
    prefetch: int
    persistent: bool | None  # None for a loader that has no such setting
    pinned: bool | None
    method: str | None
    listed: tuple[tuple[str, Any], ...] = ()  # the user's own keys

    def changes(self, start: "Candidate") -> dict[str, Any]:
        """As dotted keys. Those that mean nothing without workers are then left out."""
        names = KEYS if self.workers else ("workers", "pinned")
        own = {KEYS[n]: getattr(self, n) for n in names if getattr(self, n) != getattr(start, n)}
        return own | dict(self.listed)

    def price(self, start: "Candidate") -> tuple[int, int, int]:
        return self.workers, self.workers * self.prefetch, len(self.changes(start))


@dataclass(frozen=True)
class Epoch:
    """What one rank goes through, so many times."""

    samples: float
    count: int

    def seconds(
        self, rate: float, ahead: float, busy_share: float, first_s: float, restart_s: float
    ) -> float:
        """`ahead` samples are nearly made when the first batch comes, and only need their steps."""
        body = max(self.samples - ahead, self.samples * busy_share) / rate
        return body + (first_s + (self.count - 1) * restart_s) / self.count


@dataclass(frozen=True)
class Observation:
    candidate: Candidate
    problem: str | None = None  # why it is ruled out
    has_hung: bool = False
    samples_per_s: float = 0.0  # steady, of one rank
    epoch_s: float = float("inf")
    noise: float = 0.0
    memory_bytes: int | None = None


def epoch_of(view: View, count: int) -> Epoch:
    batches = view.epoch_batches or ENDLESS_BATCHES
    cut = view.config("measure").get("max_batches") or batches
    return Epoch(view.batch_size * min(batches, cut), count)


def observe(candidate: Candidate, view: View, epoch: Epoch) -> Observation:
    result = view.result
    rate = measured(result["samples_per_s"]) / result["ranks"]
    first_s, busy_share = measured(result["first_batch_s"]), 1 - measured(result["wait_share"])
    restarts = [each["first_batch_s"] for each in view.select(schema.Epoch) if each["epoch"]]
    keeps_workers = candidate.persistent or not candidate.workers
    restart_s = median(restarts or [(result["make_mean_s"] or 0.0) if keeps_workers else first_s])
    if result["basis"] == "epochs":  # the rate is already that of the later epochs, whole
        seconds = epoch.samples / rate + max(0.0, first_s - restart_s) / epoch.count
    else:
        ahead = max(1, candidate.workers) * view.batch_size
        seconds = epoch.seconds(rate, ahead, busy_share, first_s, restart_s)
    noise = half_width(result["samples_per_s"], result["samples_per_s_ci95"]) or 0.0
    return Observation(candidate, None, False, rate, seconds, noise, result["peak_memory_bytes"])
