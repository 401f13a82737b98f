"""The private names that are relied on, and whether this torch has them."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# Each private name below torch.utils.data that is used here, with the parameters it must have.
RELIED_ON = {
    "DataLoader._get_iterator": ("self",),
    "_DatasetKind.create_fetcher": ("dataset", "auto_collation", "collate_fn"),
    "_utils.fetch._MapDatasetFetcher.fetch": ("possibly_batched_index",),
    "_utils.fetch._IterableDatasetFetcher.fetch": ("possibly_batched_index",),
    "_utils.worker._worker_loop": ("data_queue", "init_fn", "worker_id"),
    "_utils.pin_memory._pin_memory_loop": ("in_queue", "out_queue"),
    "dataloader._SingleProcessDataLoaderIter._next_data": ("self",),
    "dataloader._MultiProcessingDataLoaderIter._get_data": ("self",),
    "dataloader._MultiProcessingDataLoaderIter._next_data": ("self",),
    "dataloader._MultiProcessingDataLoaderIter._shutdown_workers": ("self",),
}

torch_data: Any = torch.utils.data


def incompatibility() -> str | None:
    """Why this torch cannot be tapped, or None when it can."""
    for path, parameters in RELIED_ON.items():
        try:
            function = functools.reduce(getattr, path.split("."), torch_data)
            fits = set(parameters) <= set(inspect.signature(function).parameters)
        except (AttributeError, TypeError, ValueError):
            fits = False
        if not fits:
            return f"torch {torch.__version__} has no torch.utils.data.{path} that dlprof knows"
    return None


def is_torchs_iterator(iterator: Any) -> bool:
    return issubclass(type(iterator), torch_data.dataloader._BaseDataLoaderIter)


def hook(path: str, wrap: Callable[[Any], Any], undo: ExitStack, below: Any = torch_data) -> None:
    """Put `wrap(function)` in a function's place, unless such a hook is there already."""
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, below)
    function = getattr(owner, name)
    if getattr(function, "dlprof_hook", None) is not wrap:
        hooked: Any = functools.wraps(function)(wrap(function))
        hooked.dlprof_hook = wrap
        undo.callback(setattr, owner, name, function)
        setattr(owner, name, hooked)


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
