"""Notes which records of a long list or dict a batch reads, so that only those are compared."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dlprof.fixes.guards.memory import Contents
from dlprof.fixes.runtime.describing import describe

Keys = list[Any] | None  # None for all of them
USES = (
    *("iter", "reversed", "setitem", "delitem", "add", "iadd", "mul", "or", "eq", "ne"),
    *("repr", "reduce_ex"),
)


@dataclass
class LongCollection:
    label: str
    original: Any
    contents: Contents  # of its table
    is_constant: bool  # its items can only be replaced, and not changed in place
    holders: list[Any] = field(default_factory=list)  # each a dict and a key, or None

    def checksum(self, keys: Keys) -> bytes | None:
        """Return None if those items are missing, cannot be read, or can change unseen."""
        if isinstance(self.original, dict) and not all(key in self.original for key in keys or ()):
            return None
        if self.is_constant:
            return None if self.contents.has_changed(keys) else b"as it was"
        items = self.original if keys is None else [self.original[key] for key in keys]
        part = describe(items)
        return None if part.unreadable or part.unsteady else part.checksum


class Reads:
    """What one batch reads of a collection, with the checksums from before it did."""

    def __init__(self, collection: LongCollection) -> None:
        self.collection = collection
        self._before: dict[Any, bytes | None] = {}

    @property
    def keys(self) -> Keys:
        return None if ... in self._before else list(self._before)

    def items(self) -> list[Any]:
        """Return those that were read, unless they are constants."""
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


class _Noting:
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
    return value._held if type(value) is _Noting else value


def _passed_on(name: str) -> Any:
    return lambda self, *args: getattr(self._whole(), name)(*args)


for _name in USES:
    setattr(_Noting, f"__{_name}__", _passed_on(f"__{_name}__"))


@contextmanager
def noting_reads(collections: list[LongCollection]) -> Iterator[list[Reads]]:
    """It changes the dataset meanwhile, so that must be a worker's copy."""
    found, replaced = list(map(Reads, collections)), []
    for reads in found:
        holders = reads.collection.holders
        if None in holders or type(reads.collection.original) not in (list, tuple, dict):
            reads.note()
            continue
        for space, name in holders:
            replaced.append((space, name, noting := _Noting(space[name], reads)))
            space[name] = noting
    try:
        yield found
    finally:
        for space, name, noting in replaced:
            if space.get(name) is noting:
                space[name] = noting._held
