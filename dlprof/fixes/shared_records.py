"""Lets workers read a long list of records from one shared buffer.

Reading a Python object writes its reference count, so each forked worker slowly copies the list.
"""

import gc
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks, start_method
from dlprof.instrument.objects.walk import fields

LONG, LOOKED_AT = 50_000, 100
BY_HAND = """\
blobs = [pickle.dumps(record) for record in records]
self.starts = np.cumsum([0, *map(len, blobs)])
self.buffer = b"".join(blobs)
record = pickle.loads(self.buffer[self.starts[index] : self.starts[index + 1]])"""


class Records(Sequence[Any]):
    """Stands in for a list, and unpickles each item from one buffer when it is read."""

    def __init__(self, records: list[Any]) -> None:
        blobs = list(map(pickle.dumps, records))
        self._starts = np.array([0, *accumulate(map(len, blobs))])
        self._buffer = b"".join(blobs)
        self._original = records  # freeing it in a worker would copy all of it
        self._is_original = False  # once the dataset has needed more than to read an item

    def __len__(self) -> int:
        return len(self._original)

    def __getitem__(self, index: Any) -> Any:
        if self._is_original or isinstance(index, slice):
            return self._original[index]
        chosen = range(len(self))[index]
        return pickle.loads(self._buffer[self._starts[chosen] : self._starts[chosen + 1]])

    def __setitem__(self, index: Any, record: Any) -> None:
        self.__getattr__("__setitem__")(index, record)

    def __delitem__(self, index: Any) -> None:
        self.__getattr__("__delitem__")(index)

    def __getattr__(self, name: str) -> Any:
        method = getattr(list, name).__get__(self._original)
        self._is_original = True
        return method


@dataclass(frozen=True)
class SharedRecords(Fix):
    """Replaces the dataset's long lists with `Records` in forked workers."""

    name = "shared_records"
    saves_memory = True

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        lists = {id(records): records for _, _, records in _long_lists(context.dataset)}
        if not lists:
            return
        before = pickle.dumps(list(lists.values()))
        context.read()
        if pickle.dumps(list(lists.values())) == before:  # a change would be lost
            count = max(map(len, lists.values()))
            yield Candidate(cls(), f"share {count:,} records between workers", "dataset", BY_HAND)

    def refusal(self, loader: Any) -> str | None:
        if start_method(loader) != "fork":
            return "it needs forked workers"
        return super().refusal(loader)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        lists = {id(records): records for _, _, records in _long_lists(loader.dataset)}
        shared = {key: Records(records) for key, records in lists.items()}
        return LoaderHooks(start_worker=partial(_share, shared))


def _share(shared: dict[int, Records], dataset: Any) -> None:
    """Replace each long list with its `Records`, found by the list's id, which a fork preserves."""
    gc.freeze()  # a collection writes to every object
    for owner, name, records in list(_long_lists(dataset)):
        fields(owner)[name] = shared.get(id(records), records)


def _long_lists(dataset: Any) -> Iterator[tuple[Any, str, list[Any]]]:
    """Yield (owner, attribute, list) for each long, plain list of a dataset or those it wraps."""
    for name, value in fields(dataset).items():
        if name in ("dataset", "datasets"):
            for inner in value if type(value) is list else [value]:
                yield from _long_lists(inner)
        is_long = type(value) is list and len(value) >= LONG
        if is_long and all(map(_is_plain, value[:: len(value) // LOOKED_AT])):
            yield dataset, name, value


def _is_plain(value: Any) -> bool:
    """Return whether a pickled copy of `value` is as good as the original."""
    if type(value) is dict:
        return all(map(_is_plain, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (str, bytes, int, float, bool, type(None), np.ndarray)
