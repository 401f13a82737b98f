"""Workers outlive an epoch, for as long as the dataset stays as they saw it.

At each epoch they are seeded as new ones would be (`guards/feed.py`).
"""

from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Fix, Specimen, Suggestion

BY_HAND = """\
DataLoader(..., persistent_workers=True)
# Such workers never see a later change to the dataset, such as set_epoch()."""


@dataclass(frozen=True)
class KeepWorkers(Fix):
    name = "keep_workers"
    needs_indices = True
    moves_samples = True

    @classmethod
    def suggest(cls, specimen: Specimen) -> Suggestion | None:
        return Suggestion(cls(), "keep workers between epochs", "loader", BY_HAND)

    def settings(self) -> dict[str, Any]:
        return {"persistent_workers": True}
