"""Workers outlive an epoch, for as long as the dataset stays as they saw it.

At each epoch they are seeded as new ones would be (`guards/feed.py`).
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Candidate, Fix, FixContext, SearchState

KEEPING_BY_HAND = """\
DataLoader(..., persistent_workers=True)
# Such workers never see a later change to the dataset, such as set_epoch()."""


@dataclass(frozen=True)
class KeepWorkers(Fix):
    name = "keep_workers"
    needs_indices = True
    moves_samples = True

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        if not context.first_change:  # what new workers load in each epoch may have changed
            yield Candidate(cls(), "keep workers between epochs", "loader", KEEPING_BY_HAND)

    @classmethod
    def choose(cls, found: list[Candidate], search: SearchState) -> Iterable[Candidate]:
        return found if search.restarts_often else []

    def settings(self) -> dict[str, Any]:
        return {"persistent_workers": True}
