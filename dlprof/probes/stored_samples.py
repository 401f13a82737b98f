"""Finds arrays that a dataset keeps, and that change each time that their sample is made."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from dlprof.probes.digests import spread_of
from dlprof.probes.holdings import Holding, holdings
from dlprof.probes.source import lines_of, matching, methods
from dlprof.probes.structure import leaves
from dlprof.records import schema
from dlprof.system.code_owners import is_installed

FOLLOWED, STORES, LEAVES = 12, 6, 6
# A smaller array may be a tally that is meant to change.
LEAST_ELEMENTS = 16
# To fill a cache, or to clip its values, changes it only the first time.
CHANGES, ROUNDING = 2, 1e-3

Key = tuple[str, int, int]  # a store's name, an index, and the place of an array in that item


class StoredSamples:
    """Follows a maker's first few indices. It holds the user's objects only during a batch."""

    def __init__(self) -> None:
        self._is_new = True
        self._followed: set[int] = set()  # until they come through unchanged
        self._changes: Counter[Key] = Counter()
        self._stores: list[Holding] = []
        self._due: list[int] = []
        self._before: dict[Key, Any] = {}

    @property
    def is_looking(self) -> bool:
        return bool(self._due)

    def before_batch(self, dataset: Any, indices: Any) -> None:
        if type(indices) is not list:
            return
        if self._is_new:
            self._is_new, self._followed = False, {i for i in indices[:FOLLOWED] if type(i) is int}
        if self._followed:
            self._due = [i for i in indices if type(i) is int and i in self._followed]
        if self._due:
            self._stores = list(islice(filter(self._is_a_store, holdings([dataset])), STORES))
            self._before = dict(_elements(self._stores, self._due))

    def after_batch(self) -> Iterator[schema.Clue]:
        stores, due, self._stores, self._due = self._stores, self._due, [], []
        now = dict(_elements(stores, due))
        changed = [key for key, old in self._before.items() if _differ(old, now.get(key, old))]
        self._changes.update(changed)
        self._followed -= set(due) - {index for _, index, _ in changed}
        if name := next((key[0] for key in changed if self._changes[key] >= CHANGES), None):
            self._followed.clear()
            frame = _taken_at(next(store for store in stores if store.name == name))
            yield {"kind": "clue", "remark": "mutated", "name": name, "detail": "", "frame": frame}

    def _is_a_store(self, holding: Holding) -> bool:
        """A buffer that each sample overwrites has rows too, but no line takes one of them."""
        if not (holding.owner and list(_arrays(holding.value, self._due[0]))):
            return False
        is_a_librarys = is_installed(holding.owner) and issubclass(holding.owner, Dataset)
        return is_a_librarys or _taken_at(holding) is not None


def _elements(stores: list[Holding], indices: list[int]) -> Iterator[tuple[Key, Any]]:
    for store in stores:
        for index in indices:
            for nth, some in enumerate(_arrays(store.value, index)):
                yield (store.name, index, nth), some


def _differ(old: Any, new: Any) -> bool:
    """By more than rounding, as from normalising it a second time."""
    if old.shape != new.shape:
        return False
    with np.errstate(all="ignore"):
        return bool(np.abs(new - old).max() > ROUNDING * np.abs(old).max())


def _arrays(store: Any, index: int) -> Iterator[Any]:
    """Some elements of each of those in one item."""
    kind = type(store)
    is_a_table = kind in (np.ndarray, torch.Tensor) and store.ndim > 1
    if kind is dict:
        item = store.get(index)
    elif (is_a_table or kind in (list, tuple)) and 0 <= index < len(store):
        item = store[index]
    else:
        return
    for leaf in islice(leaves(item), LEAVES):
        if type(leaf) in (np.ndarray, torch.Tensor) and np.prod(leaf.shape) >= LEAST_ELEMENTS:
            some = spread_of(leaf)
            if some is not None and some.dtype.kind in "biuf":
                yield np.sort(some.astype(float))  # to shuffle a set of points does no harm


def _taken_at(store: Holding) -> schema.Frame | None:
    lines = lines_of(methods(store.owner).values()) if store.owner else ()
    taking = matching(rf"\.{re.escape(store.attribute)}\[\w+\](?!\s*=[^=])", lines)
    uncopied = (line for line in taking if not re.search(r"deepcopy|\]\.clone", line["source"]))
    return next((line for line in uncopied if line["function"] != "__init__"), None)
