"""Inspects a worker's dataset between batches, for faults that timing cannot show."""

import gc
import io
import multiprocessing.synchronize
import os
import re
import stat
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from dlprof.instrument.core.guard import quietly
from dlprof.instrument.core.source import find_unique_line, frame_at, lines_of, matching, methods
from dlprof.instrument.objects.batches import leaves
from dlprof.instrument.objects.digests import sample_elements
from dlprof.instrument.objects.holdings import (
    Holding,
    find_assignment,
    holdings,
    names_used_per_sample,
)
from dlprof.instrument.objects.walk import fields
from dlprof.instrument.worker.library_lines import library_clues
from dlprof.records import schema
from dlprof.system.code_owners import is_installed
from dlprof.wire.journal import Journal

# Each count is twice as far from the start as the one before.
FIRST_S = 0.5
LEAST_GROWTH = 4
CONTAINERS = (list, dict, set, deque)
CACHE = type(lru_cache(len))


class GrowthCounter:
    """Finds containers and caches that keep growing, and a disabled garbage collector."""

    def __init__(self) -> None:
        self._began, self._after_s = perf_counter(), FIRST_S
        self._counts: dict[str, int] = {}
        self._lines: dict[str, schema.Frame | None] = {}

    @property
    def is_due(self) -> bool:
        return perf_counter() - self._began > self._after_s

    def take(self, roots: list[Any]) -> Iterator[schema.Clue]:
        self._after_s = 2 * (perf_counter() - self._began)
        before, self._counts = self._counts, {}
        for holding in holdings(roots):
            if (name := holding.name) in self._counts or (count := _items(holding.value)) is None:
                continue
            self._counts[name] = count
            if count >= before.get(name, count) + LEAST_GROWTH:
                if name not in self._lines:
                    self._lines[name] = _find_fill_line(holding)
                yield _clue("growing", name, str(count), self._lines[name])
        if before and not gc.isenabled():
            if "gc" not in self._lines:
                self._lines["gc"] = find_unique_line(r"\bgc\.disable\(")
            yield _clue("collector_off", "gc", "", self._lines["gc"])


def _clue(remark: schema.Remark, name: str, detail: str, at: schema.Frame | None) -> schema.Clue:
    return {"kind": "clue", "remark": remark, "name": name, "detail": detail, "frame": at}


def _items(value: Any) -> int | None:
    if type(value) is CACHE:
        return int(value.cache_info().currsize)
    base: Any = next((each for each in CONTAINERS if issubclass(type(value), each)), None)
    return base.__len__(value) if base else None


def _find_fill_line(holding: Holding) -> schema.Frame | None:
    if type(holding.value) is CACHE:
        if line := find_assignment(holding.owner, holding.attribute, like=r"None|\.cache\("):
            return line
        code = getattr(holding.value.__wrapped__, "__code__", None)
        return frame_at(code, code.co_firstlineno) if code else None
    adding = r"(\[.*\]\s*=[^=]|(\[.*\])?\.(append|add|extend|update|setdefault|insert)|\s*\+=)"
    pattern = rf"\b{re.escape(holding.attribute)}{adding}"
    own = matching(pattern, lines_of(methods(holding.owner).values())) if holding.owner else []
    later = [line for line in own if line["function"] != "__init__"]
    return later[0] if later else find_unique_line(pattern)


BUFFERED = (io.BufferedReader, io.BufferedRandom)
# Another worker may move the file position between the two readings.
TRIES = 5


class _Inherited(NamedTuple):
    owner: type | None
    attribute: str
    name: str
    file: str
    position: int


class SharedOffsets:
    """Finds inherited open files whose position the workers share.

    Create it before a worker's first sample. It keeps no file object, so it keeps no file open.
    """

    def __init__(self, roots: list[Any]) -> None:
        self._files: dict[int, _Inherited] = {}
        held = list(holdings(roots))
        used = names_used_per_sample(held, roots)
        for each in held:
            if issubclass(type(each.value), multiprocessing.synchronize.SemLock):
                self._files = {}  # the workers may take turns with it
                return
            if each.owner is None and each.attribute not in used:
                continue  # such as the training loop's log
            # An archive, say, is reported under the user's name for it, not its inner file's.
            inner = fields(each.value).values() if is_installed(type(each.value)) else ()
            for descriptor in filter(None, map(_descriptor, (each.value, *inner))):
                if descriptor not in self._files and (file := quietly(_parents_file, descriptor)):
                    position = os.lseek(descriptor, 0, os.SEEK_CUR)
                    found = _Inherited(each.owner, each.attribute, each.name, file, position)
                    self._files[descriptor] = found

    def __bool__(self) -> bool:
        return bool(self._files)

    def moved(self) -> Iterator[schema.Clue]:
        """Yield a clue, once, for each file whose position has moved in the parent too."""
        for descriptor, each in list(self._files.items()):
            if any(quietly(_has_moved_for_both, descriptor, each) for _ in range(TRIES)):
                del self._files[descriptor]
                opening = rf"^{re.escape(each.attribute)}\s*=.*\("
                yield {
                    "kind": "clue",
                    "remark": "shared_offset",
                    "name": each.name,
                    "detail": each.file,
                    "frame": find_assignment(each.owner, each.attribute)
                    or find_unique_line(opening),
                }


def _descriptor(value: Any) -> int | None:
    """Return the descriptor of a file that is open for reading and not appending, or None."""
    value = quietly(getattr, value, "buffer") if type(value) is io.TextIOWrapper else value
    value = quietly(getattr, value, "raw") if type(value) in BUFFERED else value
    is_open = type(value) is io.FileIO and not value.closed
    return value.fileno() if is_open and value.readable() and "a" not in value.mode else None


def _parents_file(descriptor: int) -> str | None:
    """Return the file's path, if the parent process has it open under the same descriptor."""
    own, link = os.fstat(descriptor), f"/proc/{os.getppid()}/fd/{descriptor}"
    is_same = stat.S_ISREG(own.st_mode) and os.path.samestat(own, os.stat(link))
    return os.readlink(link) if is_same else None


def _has_moved_for_both(descriptor: int, inherited: _Inherited) -> bool:
    if _parents_file(descriptor) != inherited.file:
        return False
    parents = int(Path(f"/proc/{os.getppid()}/fdinfo/{descriptor}").read_text().split()[1])
    return inherited.position != parents == os.lseek(descriptor, 0, os.SEEK_CUR)


FOLLOWED, STORES, LEAVES = 12, 6, 6
# A smaller array may be a tally that is meant to change.
LEAST_ELEMENTS = 16
# Filling a cache, or clipping its values, changes a sample only once.
CHANGES, ROUNDING = 2, 1e-3

Key = tuple[str, int, int]  # a store's name, an index, and the place of an array in that item


class StoredSamples:
    """Detects stored samples that change when read, by following a worker's first few indices.

    It holds the user's objects only during a batch.
    """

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
            frame = _find_read_line(next(store for store in stores if store.name == name))
            yield {"kind": "clue", "remark": "mutated", "name": name, "detail": "", "frame": frame}

    def _is_a_store(self, holding: Holding) -> bool:
        """Return whether this stores samples. A reused buffer has rows too, but none is taken."""
        if not (holding.owner and list(_arrays(holding.value, self._due[0]))):
            return False
        is_a_librarys = is_installed(holding.owner) and issubclass(holding.owner, Dataset)
        return is_a_librarys or _find_read_line(holding) is not None


def _elements(stores: list[Holding], indices: list[int]) -> Iterator[tuple[Key, Any]]:
    for store in stores:
        for index in indices:
            for nth, some in enumerate(_arrays(store.value, index)):
                yield (store.name, index, nth), some


def _differ(old: Any, new: Any) -> bool:
    """Return whether the arrays differ by more than the rounding of, say, normalising twice."""
    if old.shape != new.shape:
        return False
    with np.errstate(all="ignore"):
        return bool(np.abs(new - old).max() > ROUNDING * np.abs(old).max())


def _arrays(store: Any, index: int) -> Iterator[Any]:
    """Yield a sorted selection of elements from each array in `store[index]`."""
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
            some = sample_elements(leaf)
            if some is not None and some.dtype.kind in "biuf":
                yield np.sort(some.astype(float))  # to shuffle a set of points does no harm


def _find_read_line(store: Holding) -> schema.Frame | None:
    lines = lines_of(methods(store.owner).values()) if store.owner else ()
    taking = matching(rf"\.{re.escape(store.attribute)}\[\w+\](?!\s*=[^=])", lines)
    uncopied = (line for line in taking if not re.search(r"deepcopy|\]\.clone", line["source"]))
    return next((line for line in uncopied if line["function"] != "__init__"), None)


# A buffer may serve a worker's first samples without moving the file's position.
OFFSET_CHECKS = 64


class Inspector:
    """Runs one worker's inspections. It never keeps `roots`, the dataset and its collate_fn."""

    def __init__(self, journal: Journal, loader: int, worker: int) -> None:
        self._journal, self._loader = journal, loader
        self._growth = GrowthCounter() if worker == 0 else None
        self._stored = StoredSamples()
        self._offsets: SharedOffsets | None = None
        self._checks_left = OFFSET_CHECKS

    def before_first_batch(self, roots: list[Any]) -> None:
        if (worker := get_worker_info()) and worker.num_workers > 1:
            self._offsets = quietly(SharedOffsets, roots)

    def before_batch(self, dataset: Any, index: Any) -> None:
        quietly(self._stored.before_batch, dataset, index)

    def after_batch(self, dataset: Any, collate: Any) -> None:
        """Run the inspections that are due, even after an error, which a shared file may cause."""
        if self._stored.is_looking:
            self._tell(self._stored.after_batch())
        if self._offsets and self._checks_left:
            self._checks_left -= 1
            self._tell(self._offsets.moved())
        if self._growth and self._growth.is_due:
            self._tell(self._growth.take([dataset, collate]))

    def locate_libraries(self, roots: list[Any]) -> None:
        self._tell(library_clues(roots))

    def _tell(self, clues: Iterable[schema.Clue]) -> None:
        found: list[schema.Clue] | None = quietly(list, clues)
        if found:
            self._journal.send({"event": "clues", "loader": self._loader, "all": found})
