"""The private names that are relied on, and whether this torch has them."""

import functools
import inspect
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch

from dlprof.probes import hooks

# Each private name below torch.utils.data that is used here, with the parameters it must have.
RELIED_ON = {
    "DataLoader._get_iterator": ("self",),
    "_DatasetKind.create_fetcher": ("dataset", "auto_collation", "collate_fn"),
    "_utils.fetch._MapDatasetFetcher.fetch": ("possibly_batched_index",),
    "_utils.fetch._IterableDatasetFetcher.fetch": ("possibly_batched_index",),
    "_utils.worker._worker_loop": ("data_queue", "init_fn", "worker_id"),
    "_utils.pin_memory._pin_memory_loop": ("in_queue", "out_queue"),
    "dataloader._BaseDataLoaderIter._reset": ("self", "loader"),
    "dataloader._BaseDataLoaderIter._next_index": ("self",),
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


def is_worker_loop(target: Any) -> bool:
    """torch's own, or a library's copy of it."""
    if target is torch_data._utils.worker._worker_loop:
        return True
    if type(target) is not FunctionType or target.__name__ != "_worker_loop":
        return False
    return set(RELIED_ON["_utils.worker._worker_loop"]) <= set(inspect.signature(target).parameters)


def hook(path: str, wrap: hooks.Wrap, undo: ExitStack, below: Any = torch_data) -> None:
    *owners, name = path.split(".")
    hooks.hook(functools.reduce(getattr, owners, below), name, wrap, undo)
