"""The sample cache, as it runs: the main process picks a shelf at each epoch, and workers use it.

An entry is served only if the dataset's code and state are those of its shelf (`state.py`), and
each file and object that it was made from is as it was (`files.py`, `objects.py`).
"""

import os
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import xxhash

from dlprof.errors import ConfigError
from dlprof.fixes.base import Fix, Read, start_method
from dlprof.fixes.cache import DOWNLOADS, REFILL_VARIABLE, Cache, clients, objects
from dlprof.fixes.cache.cut import left_out
from dlprof.fixes.cache.reader import Maker, SampleReader, making_entries
from dlprof.fixes.overlap import Overlap
from dlprof.fixes.runtime import files, state
from dlprof.fixes.runtime.describing import Part
from dlprof.fixes.runtime.saying import give_up
from dlprof.fixes.runtime.twin import plain_read
from dlprof.probes.search import reachable
from dlprof.probes.side_table import SideTable
from dlprof.storage.store import Shelf, open_shelf

MOST_HELD = 16
# The cache is given up after so many changes of state, or batches that it cannot store, in a row.
MOST_CHANGES, MOST_FAILURES = 2, 8


class _Past(NamedTuple):
    parts: dict[str, Part]
    changes: int


_held: dict[Any, int] = {}  # the descriptors that hold shelves, by their folders
_past: SideTable[_Past] = SideTable()  # by the user's loader


def obstacle(before: dict[str, Part], after: dict[str, Part]) -> str | None:
    """Why a shelf cannot stand for a dataset that was `before`, and is `after` in a worker."""
    for name, part in after.items():
        if part.unreadable or part.unsteady:
            return f"{name} has {part.unreadable or part.unsteady}, which may change unseen"
    if names := state.changed(before, after):
        return f"{names[0]} changes as samples are read"
    return None


def before_the_cut(parts: dict[str, Part], dataset: Any, cache: Cache) -> dict[str, Part]:
    later = left_out(state.innermost(dataset), cache.steps or [])
    return {name: part for name, part in parts.items() if name not in later}


def for_epoch(cache: Cache, loader: Any) -> Fix:
    try:
        dataset, key, untouched = loader.dataset, DOWNLOADS, {}
        if cache.keeps != DOWNLOADS:
            key = _key(cache, loader)
            untouched = before_the_cut(state.parts_of(dataset, is_brief=True), dataset, cache)
        shelf = open_shelf(xxhash.xxh3_128_hexdigest(key.encode()), _about(cache, dataset))
        if shelf.off:
            raise ConfigError(f"{shelf.off}. To try again, run dlprof cache clear")
        _hold(shelf)
    except (ConfigError, OSError) as error:
        why = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
        give_up(cache.name, why.rstrip("."))
        return Fix()
    is_overlapped = any(isinstance(fix, Overlap) for fix in loader.dlprof_fixes)
    return Caching(cache, shelf, untouched, is_overlapped)


def _key(cache: Cache, loader: Any) -> str:
    parts = before_the_cut(state.parts_of(loader.dataset), loader.dataset, cache)
    if reason := obstacle(parts, parts):
        raise ConfigError(reason)
    method = start_method(loader)
    if method != "fork" and any(torch.is_tensor(each) for each, _ in reachable([loader.dataset])):
        raise ConfigError(f"with {method}, workers share its tensors, which may change unseen")
    owner = loader if loader.dlprof_original() is None else loader.dlprof_original()
    past = _past.get(id(owner)) or _Past(parts, 0)
    names = state.changed(past.parts, parts)
    _past.put(owner, past := _Past(parts, past.changes + 1 if names else 0))
    if past.changes >= MOST_CHANGES:
        raise ConfigError(f"{names[0]} changes at every epoch, so no sample comes twice")
    libraries = sys.version, sys.modules["dlprof"].__version__, state.installed_packages()
    inexact = sorted(fix.name for fix in loader.dlprof_fixes if fix.sameness == "close")
    return repr((cache, method, libraries, inexact, sorted(parts.items())))


def _about(cache: Cache, dataset: Any) -> str:
    if cache.keeps == DOWNLOADS:
        return "downloaded objects"
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return f"{type(state.innermost(dataset)).__name__} of {script or 'python'}"


def _hold(shelf: Shelf) -> None:
    before = _held.pop(shelf.folder, None)
    _held[shelf.folder] = shelf.hold()
    if before is not None:
        os.close(before)
    if len(_held) > MOST_HELD:
        os.close(_held.pop(next(iter(_held))))


@dataclass(frozen=True)
class Caching(Fix):
    depth = 1

    cache: Cache
    shelf: Shelf
    untouched: dict[str, Part]  # the dataset, as the main process has it
    is_overlapped: bool

    def reading_one(self, read: Read, dataset: Any) -> Read:
        return making_entries(read)

    def reading(self, read: Read, dataset: Any) -> Read:
        return Worker(self, read, dataset)


class Worker:
    """Reads batches through the cache, for as long as that is safe and of use."""

    def __init__(self, caching: Caching, read: Read, dataset: Any) -> None:
        self._caching, self._read, self._dataset = caching, read, dataset
        cache, shelf, serves = caching.cache, caching.shelf, REFILL_VARIABLE not in os.environ
        self.remote = objects.Objects(shelf)
        self.samples: SampleReader | None = None
        if cache.keeps == DOWNLOADS:
            self.remote.keeps_bytes, self.remote.serves = True, serves
        else:
            makers = [Maker(e, dataset, cache) for e in (read, making_entries(plain_read(dataset)))]
            self.samples = SampleReader(
                read,
                dataset,
                makers[0],
                makers[1],
                self.remote,
                serves,
                self._is_unchanged,
                caching.is_overlapped,
            )
        self.obstacle: str | None = None
        self._failures = self._batches = 0
        self._looked = -1  # at the dataset, in this batch

    def __call__(self, indices: Any) -> Any:
        if self.obstacle or self._caching.shelf.off:
            return self._read(indices)
        if self._batches < 2:  # the first may import its libraries
            files.listen()
            clients.listen()
        self._batches += 1
        objects.active = self.remote
        try:
            if not self.samples:
                return self._read(indices)
            if self._batches == 1 and not self._is_unchanged(is_before_reading=True):
                return self._read(indices)
            served, samples = self.samples.served, self.samples(indices)
        finally:
            objects.active = None
        has_failed = self.samples.obstacle and self.samples.served == served
        self._failures = self._failures + 1 if has_failed else 0
        if self._failures >= MOST_FAILURES:
            self._give_up(self.samples.obstacle)
        return samples

    def _is_unchanged(self, is_before_reading: bool = False) -> bool:
        """It looks after batches 1, 2, 4, 8 and so on."""
        is_due = self._batches.bit_count() == 1 and self._looked != self._batches
        if is_due and not self.obstacle:
            self._looked = -1 if is_before_reading else self._batches
            now = state.parts_of(self._dataset, is_brief=True)
            now = before_the_cut(now, self._dataset, self._caching.cache)
            self._give_up(obstacle(self._caching.untouched, now))
        return not self.obstacle

    def _give_up(self, reason: str | None) -> None:
        if reason:
            self.obstacle = reason
            give_up(self._caching.cache.name, reason)
