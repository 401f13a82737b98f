"""Computes quick sizes and checksums of values and samples, which findings use to spot repeats."""

import zlib
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch

from dlprof.instrument.objects.batches import leaves
from dlprof.instrument.objects.walk import fields, is_a
from dlprof.records import schema

ITEMS, DEPTH, ELEMENTS, FEW_ELEMENTS = 24, 3, 4093, 251
SCALARS = (NoneType, bool, int, float, np.generic, PurePath, np.dtype, torch.dtype)
CONSTANTS = (type, FunctionType, BuiltinFunctionType, ModuleType, Enum)
CONTAINERS = (list, tuple, set, frozenset, dict)


class Digest(NamedTuple):
    checksum: int | None  # None for a value that cannot be compared
    bytes: int


def digest(value: Any, depth: int = DEPTH) -> Digest:
    """Estimate a value's checksum and size from some of its items, without running user code."""
    kind = type(value)
    if kind in (str, bytes, bytearray):
        return Digest(_checksum(len(value), value[:: len(value) // ELEMENTS | 1]), len(value))
    if issubclass(kind, SCALARS):
        return Digest(_checksum(value), 8)
    if issubclass(kind, CONSTANTS):
        return Digest(id(value), 0)
    if kind is np.ndarray or kind is torch.Tensor:
        return _of_array(value)
    if base := next((each for each in CONTAINERS if issubclass(kind, each)), None):
        return _of_container(value, base, depth) if depth else Digest(None, 0)
    return Digest(None, _size_of_object(value))


def combine_digests(digests: Iterable[Digest]) -> Digest:
    checksums, sizes = zip(Digest(0, 0), *digests, strict=True)
    return Digest(None if None in checksums else _checksum(*checksums), sum(sizes))


def dtype_of_largest(values: Iterable[Any]) -> str:
    arrays = [each for each in values if type(each) in (np.ndarray, torch.Tensor)]
    largest = max(arrays, key=lambda each: each.nbytes, default=None)
    return "" if largest is None else str(largest.dtype).removeprefix("torch.")


def oversized_storage_bytes(value: Any) -> int:
    """Return the bytes of a tensor's storage if the tensor views under half of it, or else 0."""
    if type(value) is not torch.Tensor or value.layout is not torch.strided:
        return 0
    size: int = value.untyped_storage().nbytes()
    return size if size > 2 * value.nbytes else 0


def excerpt(leaf: Any) -> bytes:
    """Return a few bytes from across one leaf of a sample, enough to recognise it."""
    if isinstance(leaf, torch.Tensor) or type(leaf) is np.ndarray:
        plain = leaf.as_subclass(torch.Tensor) if isinstance(leaf, torch.Tensor) else leaf
        some = sample_elements(plain, FEW_ELEMENTS)
        return b"" if some is None else bytes(some.tobytes())
    if isinstance(leaf, str | bytes):
        leaf = leaf[:: len(leaf) // FEW_ELEMENTS | 1]
    return repr(leaf).encode() if isinstance(leaf, str | bytes | int | float | np.number) else b""


def sample_elements(array: Any, elements: int = ELEMENTS) -> Any:
    """Return a NumPy copy of evenly spaced elements, or None if they cannot be read cheaply."""
    if type(array) is np.ndarray:
        if array.dtype.hasobject or not array.size or _is_mapped(array):
            return None
        return array.flat[:: array.size // elements | 1]
    if not (array.is_cpu and array.layout is torch.strided and array.numel()):
        return None
    # From a copy, since a tensor that NumPy has viewed can never be resized again.
    spread = torch.arange(0, array.numel(), array.numel() // elements | 1, device="cpu")
    some = array.detach().take(spread)
    return (some.abs() if some.is_complex() else some).double().numpy()


def _of_array(array: Any) -> Digest:
    if (some := sample_elements(array)) is None:
        return Digest(None, 0)
    # Two sparse masks may differ in none of the elements that were looked at.
    is_blank = len(some) > 1 and bool((some == some[0]).all())
    checksum = _checksum(tuple(array.shape), zlib.crc32(some.tobytes()))
    return Digest(None if is_blank else checksum, array.nbytes)


def _is_mapped(array: Any) -> bool:
    """Return whether the array is memory-mapped, so that reading it would read its file."""
    while issubclass(type(array), np.ndarray):
        array = array.base
    return type(array).__name__ == "mmap"


def _of_container(value: Any, base: Any, depth: int) -> Digest:
    count = base.__len__(value)
    if base in (list, tuple):
        items = base.__getitem__(value, slice(None, None, count // ITEMS | 1))
    else:
        items = list(islice(dict.items(value) if base is dict else base.__iter__(value), ITEMS))
    inner = depth if base is dict else depth - 1  # a dict's pairs do not count as a level
    some = combine_digests([digest(count), *(digest(item, inner) for item in items)])
    return Digest(some.checksum, some.bytes * count // max(1, len(items)))


def _size_of_object(value: Any) -> int:
    """Estimate the bytes in an image, a table, or a response with its body."""
    library, own = type(value).__module__.partition(".")[0], fields(value)
    if library == "PIL" and is_a(value, "Image"):
        return 0 if own.get("tile") else value.width * value.height * len(value.getbands())
    if library == "pyarrow" and hasattr(value, "get_total_buffer_size"):
        return int(value.nbytes)
    if library == "pandas" and is_a(value, "NDFrame"):
        return 8 * int(value.size)
    return sum(len(each) for each in own.values() if type(each) is bytes)


def _checksum(*values: Any) -> int:
    return zlib.crc32(repr(values).encode())


SAMPLES, LATER_SAMPLES = 64, 4096
LEAVES = 64
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff")


class Fingerprinter:
    """Checksums some samples of one worker's epoch: its first ones, or later ones.

    Where that is safe it identifies a sample by its file, since augmentation changes the content.
    """

    def __init__(self, locate: Callable[[Any], str | None] | None, room: int = SAMPLES) -> None:
        self._locate = locate
        self.room = room
        self.data: Any = None  # what went into collate
        self.files: list[str | None] = []  # what a reader opened for each sample

    def checksums(self, index: Any) -> schema.Checksums:
        """Return the checksums and indices of the samples in the batch that was just made."""
        is_batched = isinstance(index, list)
        indices = (index if is_batched else [index])[: self.room]
        is_split = is_batched and isinstance(self.data, list)
        samples = self.data[: self.room] if is_split else [self.data]
        files = self.files + [None] * len(samples)
        self.data, self.files, self.room = None, [], max(0, self.room - len(indices))
        prints = [
            self._print(sample, each if is_split else None, file)
            for sample, each, file in zip(samples, indices, files, strict=False)
        ]
        numbers = [int(each) for each in indices if isinstance(each, int | np.integer)]
        return {"samples": prints, "indices": numbers}

    def _print(self, sample: Any, index: Any, opened: str | None) -> int:
        file = self._locate(index) if self._locate and index is not None else None
        file = file or (opened if (opened or "").lower().endswith(IMAGE_SUFFIXES) else None)
        if file:
            return zlib.crc32(f"{file} {index}".encode(errors="replace"))
        return zlib.crc32(b"|".join(map(excerpt, islice(leaves(sample), LEAVES))))
