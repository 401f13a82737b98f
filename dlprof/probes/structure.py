"""Walks batches of any structure: tensors, arrays, mappings, sequences and dataclasses."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from dlprof.probes.search import fields
from dlprof.shapes import image_layout

MIN_SIDE = 16  # of a picture
WIDE = ("float32", "float64")


def members(value: Any) -> list[tuple[Any, Any]] | None:
    """Keys and values of a container, or None for a leaf. The container's own methods are not
    called: a lazy one would load its data, or draw random numbers."""
    kind = type(value)
    if issubclass(kind, list | tuple):
        return list(enumerate((list if issubclass(kind, list) else tuple).__iter__(value)))
    if issubclass(kind, Mapping):
        inside = (value, *fields(value).values())  # a UserDict, or a TensorDict, has a dict inside
        return next(
            (list(dict.items(each)) for each in inside if issubclass(type(each), dict)), None
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [
            (field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)
        ]
    return None


def leaves(value: Any) -> Iterator[Any]:
    parts = None if isinstance(value, torch.Tensor) else members(value)
    if parts is None:
        yield value.dlprof_as_sent() if hasattr(type(value), "dlprof_as_sent") else value
    else:
        for _, part in parts:
            yield from leaves(part)


class Weight(NamedTuple):
    bytes: int  # that handing the batch over moves
    storages: int
    shared_bytes: int  # the part that goes through shared memory
    unused_bytes: int  # the part that is moved only because tensors are views of it


def weigh(batch: Any) -> Weight:
    storages: dict[int, int] = {}
    unused: dict[int, int] = {}
    pickled = 0
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor):
            if leaf.layout is torch.strided:
                storage = leaf.untyped_storage()
                address, size = storage.data_ptr(), storage.nbytes()
                storages[address] = size
                if not storage.is_shared():  # else only its name is sent
                    unused[address] = max(0, unused.get(address, size) - leaf.nbytes)
        elif isinstance(leaf, np.ndarray):
            pickled += leaf.nbytes
        elif isinstance(leaf, str | bytes):
            pickled += len(leaf)
        elif isinstance(leaf, int | float):
            pickled += 8
    shared = sum(storages.values())
    return Weight(pickled + shared, len(storages), shared, sum(unused.values()))


class Pictures(NamedTuple):
    frames: int
    pixels: int
    float_bytes: int  # of colour pictures that are float32 or float64


def pictures(batch: Any) -> Pictures:
    """What looks like images or video frames, with their channels first or last."""
    frames = pixels = float_bytes = 0
    for leaf in leaves(batch):
        is_an_array = isinstance(leaf, torch.Tensor | np.ndarray)
        if is_an_array and (layout := image_layout(leaf.shape, MIN_SIDE)):
            own = math.prod(leaf.shape) // layout.channels
            frames, pixels = frames + own // (layout.height * layout.width), pixels + own
            float_bytes += leaf.nbytes * (layout.channels == 3 and str(leaf.dtype).endswith(WIDE))
    return Pictures(frames, pixels, float_bytes)
