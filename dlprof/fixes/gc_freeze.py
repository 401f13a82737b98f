"""A worker's garbage collector leaves alone what was there at its start."""

import gc
from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Fix, Specimen, Suggestion


@dataclass(frozen=True)
class GcFreeze(Fix):
    name = "gc_freeze"
    depends_on = ()
    findings = ("gc_pauses",)

    @classmethod
    def suggest(cls, specimen: Specimen) -> Suggestion | None:
        by_hand = "DataLoader(..., worker_init_fn=lambda worker: gc.freeze())"
        return Suggestion(cls(), "gc.freeze() in workers", "loader", by_hand)

    def start_worker(self, dataset: Any) -> None:
        gc.freeze()
