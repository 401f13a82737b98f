"""Asks each fix whether it has anything to work on, where the loader makes its batches."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info

from dlprof.fixes import FIXES, spelled
from dlprof.fixes.base import Fix, Specimen, has_indices
from dlprof.fixes.runtime.fingerprint import Pipeline
from dlprof.fixes.runtime.twin import plain_read, with_settings
from dlprof.probes.generators import Generators
from dlprof.probes.guard import quietly
from dlprof.wire import lab

FEW_SAMPLES = 4


def survey(loader: Any, _fixes: list[Fix], beat: Callable[[], None]) -> lab.Survey:
    """In a worker if it has any, since its `worker_init_fn` may be what opens the data."""
    twin = with_settings(loader, [])
    batches = list(islice(loader.batch_sampler, 2)) if has_indices(loader) else []
    is_reseeded = bool(loader.num_workers and loader.worker_init_fn)
    twin.num_workers = min(1, loader.num_workers)
    twin.collate_fn = _Surveyor(loader.dataset, loader.collate_fn, batches, is_reseeded)
    found: lab.Survey = next(iter(twin))
    return found


@dataclass(frozen=True)
class _Surveyor:
    """It stands in for the collate function."""

    dataset: Any
    collate: Callable[[Any], Any]
    batches: list[Any]
    is_reseeded: bool

    def __call__(self, samples: Any) -> lab.Survey:
        dataset = getattr(get_worker_info(), "dataset", self.dataset)
        few = list(islice(self.batches[-1], FEW_SAMPLES)) if self.batches else None
        read = (lambda: plain_read(dataset)(few)) if few else None
        specimen = Specimen(dataset, self.collate, read, self.collate(samples))
        state = self._changing_state(specimen)
        found = (quietly(kind.suggest, specimen) for kind in FIXES.values())
        suggestions: list[lab.Suggested] = [
            {"fix": spelled(e.fix), "title": e.title, "about": e.about, "by_hand": e.by_hand}
            for e in found
            if e
        ]
        return {"suggestions": suggestions, "state": state}

    def _changing_state(self, specimen: Specimen) -> str | None:
        """The first batch has been made, so what is only opened once is no change."""
        if not specimen.read:
            return None
        parts = SimpleNamespace(
            dataset=specimen.dataset, collate_fn=self.collate, worker_init_fn=None
        )
        before, generators = Pipeline(parts).values, Generators([specimen.dataset, self.collate])
        self.collate(specimen.read())
        after = Pipeline(parts).values
        if changed := [path for path in before if repr(before[path]) != repr(after.get(path))]:
            return f"{changed[0]} changes as samples are read"
        if owned := [] if self.is_reseeded else generators.owned_and_used():
            return f"each worker would repeat the draws of {owned[0]}"
        return None
