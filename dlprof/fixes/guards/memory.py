"""Tells whether a large array, list or dict has changed, without reading all of it.

After a fork, parent and child share their pages until one of them writes. Linux shows which pages
are still shared, so only the others are checksummed again. Elsewhere, all of them are.
"""

import ctypes
import mmap
import os
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash

CHUNK_PAGES = 16
FEW_CHUNKS = 4  # these are quicker to read than to ask about
# Flags of a page in /proc/self/pagemap: it is this process's alone, a file's, or swapped out.
MAY_BE_WRITTEN = np.uint64(1 << 56 | 1 << 61 | 1 << 62)


class Contents:
    """The memory of one object as it is now. Look at it before each fork, which hides changes."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        # While the old items live, no new one gets the address of one of them.
        self._items = _copy_of(owner)
        self._place = self._start, self.size, _ = _place_of(owner)
        self._first_page = self._start // mmap.PAGESIZE
        self._pages = -(-(self._start + self.size) // mmap.PAGESIZE) - self._first_page
        self._checksums = list(map(self._checksum, range(-(-self._pages // CHUNK_PAGES))))

    def items(self) -> list[Any]:
        return list(self._items.values() if type(self._items) is dict else self._items)

    def holds(self, address: int) -> bool:
        return address == id(self._owner) or 0 <= address - self._start < self.size

    def has_moved(self) -> bool:
        """Whether it has another address, length or layout."""
        return _place_of(self._owner) != self._place

    def has_changed(self, keys: list[Any] | None = None) -> bool:
        """With `keys`, only those items of a list, a tuple or a dict are compared."""
        if keys is not None:
            now, then = self._owner, self._items
            is_lost = self.has_moved() or (type(then) is dict and not then.keys() >= set(keys))
            return is_lost or any(now[key] is not then[key] for key in keys)
        return self.has_moved() or any(
            self._checksum(chunk) != self._checksums[chunk] for chunk in self._suspects()
        )

    def _suspects(self) -> Any:
        if len(self._checksums) > FEW_CHUNKS:
            with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
                entries = os.pread(file.fileno(), 8 * self._pages, 8 * self._first_page)
                flags = np.frombuffer(entries, np.uint64)
                if len(flags) == self._pages:
                    return set((np.flatnonzero(flags & MAY_BE_WRITTEN) // CHUNK_PAGES).tolist())
        return range(len(self._checksums))

    def _checksum(self, chunk: int) -> int:
        start = (self._first_page + chunk * CHUNK_PAGES) * mmap.PAGESIZE
        end = min(start + CHUNK_PAGES * mmap.PAGESIZE, self._start + self.size)
        start = max(start, self._start)
        return xxhash.xxh3_64_intdigest(ctypes.string_at(start, end - start))


def _copy_of(owner: Any) -> Any:
    """Return a collection's items in a plain one, without running a subclass's code."""
    if isinstance(owner, dict):
        return dict(dict.items(owner))
    if isinstance(owner, list | tuple):
        return list.copy(owner) if isinstance(owner, list) else tuple(tuple.__iter__(owner))
    return (
        owner.ravel().tolist() if isinstance(owner, np.ndarray) and owner.dtype.hasobject else None
    )


def _place_of(owner: Any) -> tuple[int, int, object]:
    """Return the address and size of its contents, and how they are laid out."""
    if isinstance(owner, tuple):  # which cannot change
        return 0, 0, None
    if isinstance(owner, torch.Tensor):
        start, size, shape = owner.data_ptr(), owner.element_size(), tuple(owner.shape)
        strides, form = tuple(size * each for each in owner.stride()), owner.dtype
    elif isinstance(owner, np.ndarray):
        start, size, shape = owner.__array_interface__["data"][0], owner.itemsize, owner.shape
        strides, form = owner.strides, owner.dtype
    else:
        # In CPython, the last field but one of a list or a dict points at its table.
        base: Any = list if isinstance(owner, list) else dict
        field = id(owner) + base.__basicsize__ - 2 * ctypes.sizeof(ctypes.c_void_p)
        size = base.__sizeof__(owner) - type(owner).__basicsize__
        return ctypes.c_size_t.from_address(field).value, size, base.__len__(owner)
    reaches = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
    start += sum(each for each in reaches if each < 0)
    return start, (size + sum(map(abs, reaches))) * all(shape), (shape, strides, form)
