"""What spawn and forkserver pickle for each worker, and which attributes make it large."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from multiprocessing import reduction
from time import perf_counter_ns
from typing import Any

import numpy as np
import torch

from dlprof.probes.search import fields
from dlprof.probes.sources import layers

WORTH_A_LOOK = 1 << 20
ITEMS_WEIGHED = 8
DEPTH = 4
ATTRIBUTES_KEPT = 5


@contextmanager
def weighing_pickles(dataset: Any) -> Iterator[dict[str, Any]]:
    """Fills in a `pickle` record, if a worker is pickled meanwhile. Nothing is pickled twice."""
    found: dict[str, Any] = {}
    dump = reduction.dump

    def weighed(value: Any, file: Any, *args: Any) -> None:
        began = perf_counter_ns()
        dump(value, file, *args)
        if isinstance(file, io.BytesIO):
            found.update(size_bytes=file.tell(), dump_s=(perf_counter_ns() - began) / 1e9)

    reduction.dump = weighed  # type: ignore[assignment]
    try:
        yield found
    finally:
        reduction.dump = dump
    if found:
        found["attributes"] = {}
        with suppress(Exception):  # an object too odd to weigh only loses its name
            found["attributes"] = _largest_attributes(dataset, found["size_bytes"])


def _largest_attributes(dataset: Any, total: int) -> dict[str, int]:
    if total < WORTH_A_LOOK:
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
        items = list(islice(value.values() if isinstance(value, dict) else value, ITEMS_WEIGHED))
        return (
            sum(_estimate(item, depth - 1) + 2 for item in items) * len(value) / (len(items) or 1)
        )
    return sum(_estimate(item, depth - 1) for item in islice(fields(value).values(), 32))
