"""Walks batches of any structure, and counts the samples in them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from dlprof.instrument.objects.walk import fields
from dlprof.shapes import image_layout

MIN_SIDE = 16  # of a picture
WIDE = ("float32", "float64")


def members(value: Any) -> list[tuple[Any, Any]] | None:
    """Return a container's keys and values, or None for a leaf.

    Its own methods are not called, since a lazy container would load data or draw random numbers.
    """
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


class BatchWeight(NamedTuple):
    bytes: int  # that handing the batch over moves
    storages: int
    shared_bytes: int  # the part that goes through shared memory
    unused_bytes: int  # the part that is moved only because tensors are views of it


def weigh(batch: Any) -> BatchWeight:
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
    return BatchWeight(pickled + shared, len(storages), shared, sum(unused.values()))


class ImageTotals(NamedTuple):
    frames: int
    pixels: int
    float_bytes: int  # of colour pictures that are float32 or float64


def count_images(batch: Any) -> ImageTotals:
    """Add up the arrays that look like images or video frames, with channels first or last."""
    frames = pixels = float_bytes = 0
    for leaf in leaves(batch):
        is_an_array = isinstance(leaf, torch.Tensor | np.ndarray)
        if is_an_array and (layout := image_layout(leaf.shape, MIN_SIDE)):
            own = math.prod(leaf.shape) // layout.channels
            frames, pixels = frames + own // (layout.height * layout.width), pixels + own
            float_bytes += leaf.nbytes * (layout.channels == 3 and str(leaf.dtype).endswith(WIDE))
    return ImageTotals(frames, pixels, float_bytes)


# Up to this many equal tensors are the fields of a batch, such as ids, mask and labels.
MAX_FIELDS = 4


def count_indices(index: Any) -> int:
    """Return how many samples one item of a sampler stands for. A tuple is one compound index."""
    if isinstance(index, list | range) or getattr(index, "ndim", 0) > 0:
        return len(index)
    if isinstance(index, slice) and index.stop is not None:
        return len(range(index.start or 0, index.stop, index.step or 1))
    return 1


def count_samples(batch: Any, expected: int | None = None) -> int:
    """Estimate, from its structure, the number of samples in a batch that has no indices.

    Fields that share a leading dimension are a batch of that size. A scalar beside them, or a lone
    image, is a single sample. Any other list holds a sample per item.
    """
    if isinstance(batch, torch.Tensor | np.ndarray):
        return 1 if batch.ndim == 0 or (_is_image(batch) and len(batch) != expected) else len(batch)
    parts = [part for _, part in members(batch) or ()]
    if isinstance(batch, list | tuple) and parts and _holds_samples(parts, expected):
        return len(parts)
    sized = [(part, size) for part in parts if (size := _leading(part, expected)) is not None]
    sizes = [size for _, size in sized]
    if len(sizes) == 1 and len(parts) > 1 and sizes[0] != expected:
        return sizes[0] if getattr(sized[0][0], "ndim", 0) >= 4 else 1  # images beside a note
    agreed = max(sizes, key=sizes.count, default=1)
    return agreed if len(sizes) == 1 or sizes.count(agreed) > 1 else 1


def _holds_samples(parts: list[Any], expected: int | None) -> bool:
    """Return whether a list has an item for each sample, rather than for each field or view."""
    first = parts[0]
    if len({(type(p), getattr(p, "dtype", None), getattr(p, "ndim", None)) for p in parts}) > 1:
        return False
    if expected not in (None, len(parts)) and _leading(first, expected) == expected:
        return False
    if not isinstance(first, torch.Tensor | np.ndarray):
        return not _are_columns(parts)
    are_ragged = first.ndim == 0 or (len(parts) > 2 and len(set(map(len, parts))) > 1)
    return (
        are_ragged
        or len(parts) == expected
        or len(parts) > MAX_FIELDS
        or (len(parts) > 2 and _is_image(first))
    )


def _is_image(array: Any) -> bool:
    """Return whether the array is one image, rather than a batch of, say, keypoints."""
    layout = image_layout(array.shape, least_side=5) if array.ndim == 3 else None
    if layout and layout.channel_axis == -1:
        return layout.channels == 3 and min(layout.height, layout.width) > 32
    return bool(layout and layout.channel_axis)


def _leading(field: Any, expected: int | None) -> int | None:
    if isinstance(field, torch.Tensor | np.ndarray):
        return len(field) if field.ndim else None
    return count_samples(field, expected) if members(field) else None


def _are_columns(parts: list[Any]) -> bool:
    """Return whether the parts are equally long lists of one type each, like `zip(*samples)`."""
    return (
        isinstance(parts[0], list | tuple)
        and len(parts) <= 3
        and all(len(p) == len(parts[0]) and len(set(map(type, p))) == 1 for p in parts)
    )
