"""The part of a sample that is the same every time is kept on a local disk.

`choosing.py` finds that part, and `running.py` keeps and serves it.
"""

import os
from dataclasses import dataclass
from typing import Annotated, Any

from dlprof.config.options import Positive, Rule
from dlprof.fixes.base import Fix, Specimen, Suggestion, reads_in_batches

SAMPLES, DOWNLOADS = "samples", "downloads"
# Where this is set, nothing is served, so that a run is like a first epoch.
REFILL_VARIABLE = "DLPROF_CACHE_REFILL"

Keeps = Annotated[str, Rule(f"{SAMPLES} or {DOWNLOADS}", lambda v: v in (SAMPLES, DOWNLOADS))]
Counts = Annotated[
    Any,
    Rule(
        "a list of whole numbers, such as [2]",
        lambda v: type(v) is list and all(type(each) is int and each >= 0 for each in v),
    ),
]


@dataclass(frozen=True)
class Cache(Fix):
    name = "cache"
    needs_indices = True
    defers_images = True

    keeps: Keeps = SAMPLES
    steps: Counts = None  # how many transforms of each list are kept. Without it, all are

    @classmethod
    def suggest(cls, specimen: Specimen) -> Suggestion | None:
        from dlprof.fixes.cache import choosing

        return choosing.best(specimen) if specimen.read else None

    def refusal(self, loader: Any) -> str | None:
        if os.name != "posix":
            return "it needs Linux or macOS"
        return super().refusal(loader) or reads_in_batches(loader.dataset)

    def for_epoch(self, loader: Any) -> Fix:
        from dlprof.fixes.cache import running

        return running.for_epoch(self, loader)


@dataclass(frozen=True)
class SmallCopies(Cache):
    """Of images that are far larger than their random crops need."""

    name = "small_copies"
    sameness = "close"
    depends_on = (*Fix.depends_on, "libraries", "samples")

    shortest_side: Positive = 672

    @classmethod
    def suggest(cls, specimen: Specimen) -> Suggestion | None:
        from dlprof.fixes.cache import choosing

        return choosing.small_copies(specimen) if specimen.read else None

    def refusal(self, loader: Any) -> str | None:
        if self.keeps != SAMPLES or self.steps is None:
            return "it needs steps, to say where the random crop comes"
        if sum(isinstance(each, Cache) for each in loader.dlprof_fixes) > 1:
            return "the loader has a cache already"
        return super().refusal(loader)
