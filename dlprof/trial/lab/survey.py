"""Asks each fix whether it has anything to work on, where the loader makes its batches."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import get_worker_info

from dlprof.fixes import FIXES, spelled
from dlprof.fixes.base import Fix, Specimen, Suggestion, has_indices, start_method
from dlprof.fixes.cache import Cache
from dlprof.fixes.keep_workers import KeepWorkers
from dlprof.fixes.runtime.describing import Part
from dlprof.fixes.runtime.state import parts_of
from dlprof.fixes.runtime.twin import plain_read, with_settings
from dlprof.probes.guard import quietly
from dlprof.trial.lab import hazards
from dlprof.wire import lab

FEW_SAMPLES = 4


def survey(loader: Any, _fixes: list[Fix], beat: Callable[[], None]) -> lab.Survey:
    """In a worker if it has any, since its `worker_init_fn` may be what opens the data."""
    twin = with_settings(loader, [])
    batches = list(islice(loader.batch_sampler, 2)) if has_indices(loader) else []
    twin.num_workers = min(1, loader.num_workers)
    if batches:  # or its worker would go on to survey the next
        vars(twin)["batch_sampler"] = batches[:1]
    twin.collate_fn = _Surveyor(
        loader.dataset,
        loader.collate_fn,
        batches,
        bool(loader.num_workers and loader.worker_init_fn),
        hazards.snapshot(loader.dataset, loader.collate_fn),
        parts_of(loader.dataset) if batches else {},
        beat if start_method(loader) == "fork" else _no_beat,
    )
    found: lab.Survey = next(iter(twin))
    if not loader.num_workers:
        found["state"] = found["state"] or hazards.steering(loader.dataset)
    return found


@dataclass(frozen=True)
class _Surveyor:
    """It stands in for the collate function."""

    dataset: Any
    collate: Callable[[Any], Any]
    batches: list[Any]
    has_worker_init: bool
    untouched: dict[str, Any]  # a snapshot from before the first sample
    parts: dict[str, Part]  # and its state then
    beat: Callable[[], None]

    def __call__(self, samples: Any) -> lab.Survey:
        dataset = getattr(get_worker_info(), "dataset", self.dataset)
        few = list(islice(self.batches[-1], FEW_SAMPLES)) if self.batches else None
        read = (lambda: plain_read(dataset)(few)) if few else None
        batch, size = self.collate(samples), len(list(self.batches[0])) if self.batches else 1
        specimen = Specimen(
            dataset, self.collate, read, batch, few or [], size, self.parts, self.beat
        )
        # The cache's experiment leaves hooks and counters behind, so it comes last.
        kinds = sorted(FIXES.values(), key=lambda kind: issubclass(kind, Cache))
        if hazards.snapshot(dataset, self.collate) != self.untouched:
            kinds.remove(KeepWorkers)  # what it loads in each epoch may have changed
        state = hazards.changing_state(specimen, self.has_worker_init) if read else None
        apart = hazards.reaching_the_loop(specimen) if read else None
        if apart == hazards.SEEDS and not get_worker_info():
            state = state or apart
        found = (quietly(kind.suggest, specimen) for kind in kinds)
        suggestions = list(map(_as_sent, filter(None, found)))
        apart = "it has a worker_init_fn" if self.has_worker_init else apart
        return {"suggestions": suggestions, "state": state, "apart": apart}


def _as_sent(suggestion: Suggestion) -> lab.Suggested:
    return {**suggestion._asdict(), "fix": spelled(suggestion.fix)}  # type: ignore[typeddict-item]


def _no_beat() -> None:
    """For a spawned worker, which cannot be sent the real one."""
