"""Describes what spawn and forkserver pickle for a worker, and which attributes make it large."""

import pickle
from itertools import islice
from typing import Any

import numpy as np
import torch

from dlprof.instrument.core.guard import quietly
from dlprof.instrument.objects.datasets import layers
from dlprof.instrument.objects.holdings import DEPTH, ITEMS_WEIGHED
from dlprof.instrument.objects.walk import fields, first_items
from dlprof.records import schema

MIN_ITEMISED_BYTES = 1 << 20
ATTRIBUTES_KEPT = 5


def pickle_record(dataset: Any, size_bytes: int, dump_s: float) -> schema.Pickled:
    """Describe the pickle just sent to a worker, without pickling the dataset again."""
    attributes = quietly(_largest_attributes, dataset, size_bytes)
    return {"size_bytes": size_bytes, "dump_s": dump_s, "attributes": attributes or {}}


def _largest_attributes(dataset: Any, total: int) -> dict[str, int]:
    if total < MIN_ITEMISED_BYTES:
        return {}
    parts = list(islice(layers(dataset), 64))
    sizes: dict[str, int] = {}
    for layer in parts:
        for name, value in fields(layer).items():
            if name != "datasets" and not any(value is part for part in parts):
                key = f"{type(layer).__name__}.{name}"
                sizes[key] = sizes.get(key, 0) + round(_estimate(value, DEPTH))
    # One far larger than the whole pickle is left out by a __getstate__.
    likely = [(name, min(size, total)) for name, size in sizes.items() if 0 < size < 4 * total]
    return dict(sorted(likely, key=lambda pair: -pair[1])[:ATTRIBUTES_KEPT])


def _estimate(value: Any, depth: int) -> float:
    if isinstance(value, str | bytes | bytearray):
        return len(value) + 3
    if isinstance(value, int | float | None):
        return len(pickle.dumps(value, 2)) - 3
    if isinstance(value, torch.Tensor) or not depth:  # a tensor goes through shared memory
        return 0
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.nbytes
    if type(value).__module__.startswith("pandas") and hasattr(value, "memory_usage"):
        head = value[:256]
        return float(np.sum(head.memory_usage(deep=True))) * len(value) / max(1, len(head))
    if isinstance(value, list | tuple | set | dict | np.ndarray):
        items = first_items(value, ITEMS_WEIGHED)
        return (
            sum(_estimate(item, depth - 1) + 2 for item in items) * len(value) / (len(items) or 1)
        )
    return sum(_estimate(item, depth - 1) for item in islice(fields(value).values(), 32))
