"""A worker's garbage collector leaves alone what was there at its start."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks


@dataclass(frozen=True)
class GcFreeze(Fix):
    name = "gc_freeze"
    depends_on = ()

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        if "gc_pauses" in context.profile["findings"]:
            by_hand = "DataLoader(..., worker_init_fn=lambda worker: gc.freeze())"
            yield Candidate(cls(), "gc.freeze() in workers", "loader", by_hand)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        return LoaderHooks(start_worker=_freeze)


def _freeze(_dataset: Any) -> None:
    gc.freeze()
