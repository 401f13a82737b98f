"""Looks at a maker's dataset between batches, for what timing cannot show."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from dlprof.probes.census import Census
from dlprof.probes.guard import quietly
from dlprof.probes.offsets import Offsets
from dlprof.probes.source import only_mention
from dlprof.probes.stored_samples import StoredSamples
from dlprof.probes.transforms import find_steps
from dlprof.records import schema
from dlprof.system.code_owners import is_installed
from dlprof.wire.journal import Journal

# A buffer may serve a worker's first samples without moving the file's position.
OFFSET_CHECKS = 64
MAX_TRANSFORMS = 32


class Inspector:
    """`roots` are the dataset and its collate_fn, which it never keeps."""

    def __init__(self, journal: Journal, loader: int, worker: int) -> None:
        self._journal, self._loader = journal, loader
        self._census = Census() if worker == 0 else None
        self._stored = StoredSamples()
        self._offsets: Offsets | None = None
        self._checks_left = OFFSET_CHECKS

    def before_first_batch(self, roots: list[Any]) -> None:
        if (worker := get_worker_info()) and worker.num_workers > 1:
            self._offsets = quietly(Offsets, roots)

    def before_batch(self, dataset: Any, index: Any) -> None:
        quietly(self._stored.before_batch, dataset, index)

    def after_batch(self, dataset: Any, collate: Any) -> None:
        """Or after its fault, which a shared file may have caused."""
        if self._stored.is_looking:
            self._tell(self._stored.after_batch())
        if self._offsets and self._checks_left:
            self._checks_left -= 1
            self._tell(self._offsets.moved())
        if self._census and self._census.is_due:
            self._tell(self._census.take([dataset, collate]))

    def locate_transforms(self, roots: list[Any]) -> None:
        self._tell(_transforms(roots))

    def _tell(self, clues: Iterable[schema.Clue]) -> None:
        found: list[schema.Clue] | None = quietly(list, clues)
        if found:
            self._journal.send({"event": "clues", "loader": self._loader, "all": found})


def _transforms(roots: list[Any]) -> Iterator[schema.Clue]:
    """A library's transform runs no line of the user's, so its line is the one that builds it."""
    kinds = {type(step.transform) for step in find_steps(roots)}
    for name in sorted(kind.__name__ for kind in kinds if is_installed(kind))[:MAX_TRANSFORMS]:
        if line := only_mention(rf"\b{name}\("):
            yield {"kind": "clue", "remark": "transform", "name": name, "detail": "", "frame": line}
