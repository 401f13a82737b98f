"""Detects whether a large array, list or dict has changed, without reading all of it.

After a fork, parent and child share their pages until one of them writes. Linux shows which pages
are still shared, so only the others are checksummed again. Elsewhere, all of them are.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash

from dlprof.fixes.layout import byte_strides, span
from dlprof.fixes.state.checksums import describe

CHUNK_PAGES = 16
FEW_CHUNKS = 4  # so few are quicker to checksum than to look up in pagemap
# Flags of a page in /proc/self/pagemap: it is this process's alone, a file's, or swapped out.
MAY_BE_WRITTEN = np.uint64(1 << 56 | 1 << 61 | 1 << 62)


class Contents:
    """Checksums of one object's memory. Check them before each fork, which hides earlier writes."""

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
        """Return whether the object has another address, length or layout."""
        return _place_of(self._owner) != self._place

    def has_changed(self, keys: list[Any] | None = None) -> bool:
        """Return whether the object has changed. With `keys`, compare only those items."""
        if keys is not None:
            return self.has_moved() or self._has_other_items(keys)
        return self.has_moved() or any(
            self._checksum(chunk) != self._checksums[chunk] for chunk in self._suspects()
        )

    def _has_other_items(self, keys: list[Any]) -> bool:
        now, then = self._owner, self._items
        if isinstance(now, list):  # by address, since touching an item copies its page after a fork
            table = ctypes.c_size_t * len(then)
            now, then = (table.from_address(_place_of(each)[0]) for each in (now, then))
            return any(now[key] != then[key] for key in keys)
        is_lost = type(then) is dict and not then.keys() >= set(keys)
        return is_lost or any(now[key] is not then[key] for key in keys)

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
    if isinstance(owner, torch.Tensor | np.ndarray):
        start, end = span(owner)
        return start, end - start, (tuple(owner.shape), byte_strides(owner), owner.dtype)
    # In CPython, the last field but one of a list or a dict points at its table.
    base: Any = list if isinstance(owner, list) else dict
    field = id(owner) + base.__basicsize__ - 2 * ctypes.sizeof(ctypes.c_void_p)
    size = base.__sizeof__(owner) - type(owner).__basicsize__
    return ctypes.c_size_t.from_address(field).value, size, base.__len__(owner)


Keys = list[Any] | None  # None for all of them
USES = (
    *("iter", "reversed", "setitem", "delitem", "add", "iadd", "mul", "or", "eq", "ne"),
    *("repr", "reduce_ex"),
)


@dataclass
class LongCollection:
    """A collection that is too long to walk, whose items are compared when a batch reads them."""

    label: str
    original: Any
    contents: Contents  # of its table
    is_constant: bool  # its items can only be replaced, and not changed in place
    holders: list[Any] = field(default_factory=list)  # each a dict and a key, or None

    def checksum(self, keys: Keys) -> bytes | None:
        """Checksum the items at `keys`. Return None if missing, unreadable or unverifiable."""
        if isinstance(self.original, dict) and not all(key in self.original for key in keys or ()):
            return None
        if self.is_constant:
            return None if self.contents.has_changed(keys) else b"as it was"
        items = self.original if keys is None else [self.original[key] for key in keys]
        part = describe(items)
        return None if part.unreadable or part.unsteady else part.checksum


class Reads:
    """The items that one batch reads from a collection, with their checksums from before."""

    def __init__(self, collection: LongCollection) -> None:
        self.collection = collection
        self._before: dict[Any, bytes | None] = {}

    @property
    def keys(self) -> Keys:
        return None if ... in self._before else list(self._before)

    def items(self) -> list[Any]:
        """Return the items that were read, unless they are constants."""
        collection, keys = self.collection, self.keys
        if collection.is_constant:
            return []
        return (
            collection.contents.items() if keys is None else [collection.original[k] for k in keys]
        )

    def note(self, key: Any = ...) -> None:
        if key not in self._before and ... not in self._before:
            self._before[key] = self._checksum(key)

    def are_unchanged(self) -> bool:
        return all(known and known == self._checksum(key) for key, known in self._before.items())

    def _checksum(self, key: Any) -> bytes | None:
        if self.collection.is_constant:  # a snapshot sees any change of these
            return b"constant"
        return self.collection.checksum(None if key is ... else [key])


class _ReadTracker:
    """Stands in for a collection. Any use but reading one item counts as reading all."""

    __slots__ = ("_held", "_reads")

    def __init__(self, held: Any, reads: Reads) -> None:
        self._held, self._reads = held, reads

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._held)

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, key: Any) -> bool:
        is_a_key = isinstance(self._held, dict) and key in self._held
        self._reads.note(key if is_a_key else ...)
        return is_a_key or key in self._held

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self._held, dict):
            self._reads.note(key if key in self._held else ...)
            return self._held[key]
        item = self._held[key]
        self._reads.note(... if isinstance(key, slice) else int(key))
        return item

    def get(self, key: Any, default: Any = None) -> Any:
        return self._held[key] if key in self else default

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole(), name)

    def _whole(self) -> Any:
        self._reads.note()
        return self._held


def held_by(value: Any) -> Any:
    """Return the collection that `value` stands in for, or else `value`."""
    return value._held if type(value) is _ReadTracker else value


def _passed_on(name: str) -> Any:
    return lambda self, *args: getattr(self._whole(), name)(*args)


for _name in USES:
    setattr(_ReadTracker, f"__{_name}__", _passed_on(f"__{_name}__"))


@contextmanager
def noting_reads(collections: list[LongCollection]) -> Iterator[list[Reads]]:
    """Note which items of `collections` the block reads. Use only on a worker's dataset copy."""
    found, replaced = list(map(Reads, collections)), []
    for reads in found:
        holders = reads.collection.holders
        if None in holders or type(reads.collection.original) not in (list, tuple, dict):
            reads.note()
            continue
        for space, name in holders:
            replaced.append((space, name, noting := _ReadTracker(space[name], reads)))
            space[name] = noting
    try:
        yield found
    finally:
        for space, name, noting in replaced:
            if space.get(name) is noting:
                space[name] = noting._held
