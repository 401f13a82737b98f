"""The DataLoader hooks through which a recording chooses samples, workers and random states."""

from typing import Any

from dlprof.instrument.core.hooks import Call, patched
from dlprof.instrument.dataloader import hooks
from dlprof.instrument.dataloader.hooks import Layer
from dlprof.instrument.script.hooks import inside
from dlprof.instrument.script.recording import draws, plan


def attach() -> None:
    hooks.NEXT_INDICES.subscribe(Layer.RECORDING, _choose_indices)
    hooks.FETCH_BY_INDEX.subscribe(Layer.RECORDING, draws.fetch)
    hooks.FETCH_FROM_STREAM.subscribe(Layer.RECORDING, draws.fetch)
    if plan().is_aligned:
        hooks.CREATE_ITERATOR.subscribe(Layer.RECORDING, _limit_workers)
        hooks.START_STREAM.subscribe(Layer.RECORDING, draws.seed_stream)


def _choose_indices(proceed: Call, iterator: Any) -> Any:
    take = inside.epoch and inside.epoch.take
    if not (take and take.takes_indices_of(iterator)):
        return proceed(iterator)
    return take.next_indices(iterator, lambda: proceed(iterator))


def _limit_workers(proceed: Call, loader: Any) -> Any:
    take = inside.epoch and inside.epoch.take
    if not (take and take.has_one_worker):
        return proceed(loader)
    with patched(loader, "num_workers", min(1, loader.num_workers)):
        return proceed(loader)
