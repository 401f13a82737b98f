"""The hooks in DataLoader through which a plan chooses samples, workers and random states."""

from collections.abc import Callable
from typing import Any

from dlprof.probes import torch_internals
from dlprof.probes.hooks import for_good, patched
from dlprof.watching.hooks import inside
from dlprof.watching.recording import draws, plan

Method = Callable[[Any], Any]


def attach() -> None:
    """Before the probes' own hooks, so that these are nearer to the dataset."""
    hooks: dict[str, Any] = {
        "dataloader._BaseDataLoaderIter._next_index": _index_hook,
        "_utils.fetch._MapDatasetFetcher.fetch": draws.fetch_hook,
        "_utils.fetch._IterableDatasetFetcher.fetch": draws.fetch_hook,
    }
    if plan().is_aligned:
        hooks |= {
            "DataLoader._get_iterator": _one_worker_hook,
            "_utils.fetch._IterableDatasetFetcher.__init__": draws.stream_hook,
        }
    for path, wrap in hooks.items():
        torch_internals.hook(path, wrap, for_good)


def _index_hook(torchs_next: Method) -> Method:
    def next_index(self: Any) -> Any:
        take = inside.epoch and inside.epoch.take
        if not (take and take.takes_indices_of(self)):
            return torchs_next(self)
        return take.next_indices(self, lambda: torchs_next(self))

    return next_index


def _one_worker_hook(torchs_get: Method) -> Method:
    def get_iterator(self: Any) -> Any:
        take = inside.epoch and inside.epoch.take
        if not (take and take.has_one_worker):
            return torchs_get(self)
        with patched(self, "num_workers", min(1, self.num_workers)):
            return torchs_get(self)

    return get_iterator
