"""The fixes that cache data on a local disk.

`choosing.py` finds what to cache, and `running.py` stores and serves it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from dlprof.config.options import Positive, Rule
from dlprof.fixes.base import (
    Candidate,
    Fix,
    FixContext,
    LoaderHooks,
    Phase,
    Refusal,
    why_not_one_by_one,
)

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
    """Caches the part of a sample that is the same every time, or the objects that it downloads."""

    name = "cache"
    phase = Phase.BATCH
    group = "cache"
    warms_up = True
    needs_indices = True
    defers_images = True

    keeps: Keeps = SAMPLES
    steps: Counts = None  # how many transforms of each list are kept. Without it, all are

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.cache import choosing

        if context.profile["epochs"] > 1 and (found := choosing.best(context)):
            yield found

    def refusal(self, loader: Any) -> str | None:
        return super().refusal(loader) or why_not_one_by_one(loader.dataset)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks | Refusal:
        from dlprof.fixes.cache import running

        return running.install(self, loader, fixes)


@dataclass(frozen=True)
class SmallCopies(Cache):
    """Caches shrunken copies of images that are far larger than their random crops need."""

    name = "small_copies"
    sameness = "close"
    depends_on = (*Fix.depends_on, "libraries", "samples")

    shortest_side: Positive = 672

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.cache import choosing

        if context.profile["epochs"] > 1 and (found := choosing.small_copies(context)):
            yield found

    def refusal(self, loader: Any) -> str | None:
        if self.keeps != SAMPLES or self.steps is None:
            return "it needs steps, to say where the random crop comes"
        return super().refusal(loader)
