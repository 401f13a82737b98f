"""Walks batches of any structure: tensors, arrays, mappings, sequences and dataclasses."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

ATOMS = (str, bytes, int, float, bool, type(None))


def members(value: Any) -> list[tuple[Any, Any]] | None:
    """Keys and values of a container, or None for a leaf."""
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [
            (field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)
        ]
    return None


def leaves(value: Any) -> Iterator[Any]:
    parts = None if isinstance(value, torch.Tensor) else members(value)
    if parts is None:
        yield value
    else:
        for _, part in parts:
            yield from leaves(part)


def weigh(batch: Any) -> tuple[int, int]:
    """The bytes that handing `batch` over moves, and its number of tensor storages."""
    storages: dict[int, int] = {}
    pickled = 0
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor):
            if leaf.layout is torch.strided:
                storage = leaf.untyped_storage()
                storages[storage.data_ptr()] = storage.nbytes()
        elif isinstance(leaf, np.ndarray):
            pickled += leaf.nbytes
        elif isinstance(leaf, str | bytes):
            pickled += len(leaf)
        elif isinstance(leaf, int | float):
            pickled += 8
    return pickled + sum(storages.values()), len(storages)


def count_indices(index: Any) -> int:
    """The samples that one item of a sampler stands for. A tuple is one compound index."""
    if isinstance(index, list | range) or getattr(index, "ndim", 0) > 0:
        return len(index)
    if isinstance(index, slice) and index.stop is not None:
        return len(range(index.start or 0, index.stop, index.step or 1))
    return 1


def count_samples(batch: Any, expected: int | None = None) -> int:
    """The samples in a batch that came with no indices, judged by its structure.

    Fields that share a leading dimension are a batch of that size. A scalar beside them, or a
    lone image, is a single sample. Any other list holds a sample per item.
    """
    if isinstance(batch, torch.Tensor | np.ndarray):
        is_image = batch.ndim == 3 and _has_channels(batch.shape) and len(batch) != expected
        return 1 if is_image or batch.ndim == 0 else len(batch)
    parts = [part for _, part in members(batch) or ()]
    if not parts:
        return 1
    is_sequence = isinstance(batch, list | tuple)
    if is_sequence and all(type(part) is type(parts[0]) for part in parts):
        if isinstance(parts[0], ATOMS):
            return len(parts)
        if members(parts[0]) is not None and not _are_columns(parts):
            is_views = expected not in (None, len(parts))
            return (
                expected
                if is_views and count_samples(parts[0], expected) == expected
                else len(parts)
            )
    sizes = [_leading(part, expected) for part in parts]
    sized = [size for size in sizes if size is not None]
    if is_sequence and len(parts) > 2 and _are_alike(parts) and expected not in sized:
        return len(parts)
    if not sized or (len(sized) == 1 and len(parts) > 1 and sized[0] != expected):
        lone = next((part for part, size in zip(parts, sizes, strict=True) if size), None)
        return sized[0] if getattr(lone, "ndim", 0) >= 4 else 1  # images beside a note
    agreed = max(sized, key=sized.count)
    return agreed if len(sized) == 1 or sized.count(agreed) > 1 else 1


def _has_channels(shape: Any) -> bool:
    return bool(shape[0] in (1, 3) and min(shape[1:]) > 4) or (
        shape[2] == 3 and min(shape[:2]) > 32
    )


def _leading(field: Any, expected: int | None) -> int | None:
    if isinstance(field, torch.Tensor | np.ndarray):
        return len(field) if field.ndim else None
    return count_samples(field, expected) if members(field) else None


def _are_alike(parts: list[Any]) -> bool:
    """Tensors of one type and rank: more likely samples than the fields of a batch."""
    return len({(getattr(p, "dtype", type(p)), getattr(p, "ndim", None)) for p in parts}) == 1


def _are_columns(parts: list[Any]) -> bool:
    """Equally long lists that each hold one type, as `zip(*samples)` makes them."""
    return (
        isinstance(parts[0], list | tuple)
        and len(parts) <= 3
        and all(len(p) == len(parts[0]) and len(set(map(type, p))) == 1 for p in parts)
    )
