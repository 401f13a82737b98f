"""Runs the cache: the main process picks a cache directory at each epoch, and workers use it.

An entry is served only if the dataset's code and state match its directory (`state/checksums.py`),
and each file and object that it was made from is unchanged (`state/files.py`, `remote.py`).
"""

import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import xxhash

from dlprof.errors import ConfigError
from dlprof.fixes.base import Fix, LoaderHooks, Phase, Read, Refusal, start_method
from dlprof.fixes.cache import DOWNLOADS, REFILL_VARIABLE, Cache, remote
from dlprof.fixes.cache.cut import steps_after_cut
from dlprof.fixes.cache.reader import EntryMaker, SampleReader, making_entries
from dlprof.fixes.fixed_loader import plain_read
from dlprof.fixes.notices import give_up
from dlprof.fixes.state import files
from dlprof.fixes.state.checksums import (
    StatePart,
    changed,
    innermost,
    installed_packages,
    parts_of,
    step_lists,
)
from dlprof.fixes.state.snapshot import Snapshot
from dlprof.instrument.core.hooks import now_and_after_imports
from dlprof.instrument.core.proxies import original_of
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.objects.walk import reachable
from dlprof.storage.store import CacheDir, open_cache_dir

MOST_HELD = 16
# The cache is given up after so many changes of state, or batches that it cannot store, in a row.
MOST_CHANGES, MOST_FAILURES = 2, 8


class _Past(NamedTuple):
    parts: dict[str, StatePart]
    changes: int


_held: dict[Any, int] = {}  # the descriptors that lock cache directories, by folder
_past: SideTable[_Past] = SideTable()  # by the user's loader


def why_not_cacheable(before: dict[str, StatePart], after: dict[str, StatePart]) -> str | None:
    """Return why a dataset whose state went from `before` to `after` cannot be cached, or None."""
    for name, part in after.items():
        if part.unreadable or part.unsteady:
            return f"{name} has {part.unreadable or part.unsteady}, which may change unseen"
    if names := changed(before, after):
        return f"{names[0]} changes as samples are read"
    return None


def before_the_cut(parts: dict[str, StatePart], dataset: Any, cache: Cache) -> dict[str, StatePart]:
    later = steps_after_cut(innermost(dataset), cache.steps or [])
    return {name: part for name, part in parts.items() if name not in later}


def install(cache: Cache, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks | Refusal:
    """Open the cache directory for the dataset's current state, and return the fix's hooks."""
    dataset, checksums, snapshot = loader.dataset, {}, None
    if cache.keeps == DOWNLOADS:
        cache_dir = open_held(DOWNLOADS, "downloaded objects", None)
    else:
        try:
            key, snapshot = _key(cache, loader), _snapshot_of(dataset, cache, None)
        except ConfigError as error:
            return Refusal(str(error))
        checksums = before_the_cut(parts_of(dataset, is_brief=True), dataset, cache)
        cache_dir = open_held(key, type(innermost(dataset)).__name__, fixes)
    if isinstance(cache_dir, Refusal):
        return cache_dir
    is_overlapped = any(fix.phase is Phase.CALL for fix in fixes)
    serves = REFILL_VARIABLE not in os.environ
    caching = CacheConfig(cache, cache_dir, checksums, snapshot, is_overlapped, serves)
    return LoaderHooks(read_one=making_entries, read=partial(CacheWorker, caching))


def open_held(key: object, about: str, fixes: Sequence[Fix] | None) -> CacheDir | Refusal:
    """Open a cache directory, and keep it from being swept while this process runs.

    Given a loader's `fixes`, it holds this script's results, which depend on the libraries too.
    """
    if fixes is not None:
        libraries = sys.version, sys.modules["dlprof"].__version__, installed_packages()
        key = key, libraries, sorted(fix.name for fix in fixes if fix.sameness == "close")
        about += f" of {(os.path.basename(sys.argv[0]) if sys.argv else '') or 'python'}"
    try:
        cache_dir = open_cache_dir(xxhash.xxh3_128_hexdigest(repr(key).encode()), about)
        if cache_dir.off:
            return Refusal(f"{cache_dir.off}. To try again, run dlprof cache clear")
        _hold(cache_dir)
    except (ConfigError, OSError) as error:
        why = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
        return Refusal(why.rstrip("."))
    return cache_dir


def _snapshot_of(dataset: Any, cache: Cache, earlier: Snapshot | None) -> Snapshot:
    """Snapshot all that an entry depends on. The transforms after the cut may change."""
    dataset = innermost(dataset)
    lists = zip(step_lists(dataset), cache.steps or [], strict=False)
    later = [step for each, kept in lists for step in each.steps[kept:]]
    return Snapshot({"dataset": dataset}, earlier, later)


def _key(cache: Cache, loader: Any) -> object:
    parts = before_the_cut(parts_of(loader.dataset), loader.dataset, cache)
    if reason := why_not_cacheable(parts, parts):
        raise ConfigError(reason)
    method = start_method(loader)
    if method != "fork" and any(torch.is_tensor(each) for each, _ in reachable([loader.dataset])):
        raise ConfigError(f"with {method}, workers share its tensors, which may change unseen")
    owner = original_of(loader)
    past = _past.get(id(owner)) or _Past(parts, 0)
    names = changed(past.parts, parts)
    _past.put(owner, past := _Past(parts, past.changes + 1 if names else 0))
    if past.changes >= MOST_CHANGES:
        raise ConfigError(f"{names[0]} changes at every epoch, so no sample comes twice")
    return cache, method, sorted(parts.items())


def _hold(cache_dir: CacheDir) -> None:
    before = _held.pop(cache_dir.folder, None)
    _held[cache_dir.folder] = cache_dir.hold()
    if before is not None:
        os.close(before)
    if len(_held) > MOST_HELD:
        os.close(_held.pop(next(iter(_held))))


class CacheConfig(NamedTuple):
    """The cache's configuration, which the main process passes to its workers."""

    cache: Cache
    cache_dir: CacheDir
    checksums: dict[str, StatePart]  # of the dataset that the directory's key was made from
    snapshot: Snapshot | None  # spares a forked worker from reading the large objects again
    is_overlapped: bool
    serves: bool


class CacheWorker:
    """Reads batches through the cache, for as long as that is safe and of use."""

    def __init__(self, caching: CacheConfig, read: Read, dataset: Any) -> None:
        self._caching, self._read, self._dataset = caching, read, dataset
        cache, cache_dir, serves = caching.cache, caching.cache_dir, caching.serves
        self.remote = remote.RemoteCache(cache_dir, cache.name)
        self.samples: SampleReader | None = None
        if cache.keeps == DOWNLOADS:
            self.remote.keeps_bytes, self.remote.serves = True, serves
        else:
            self._snapshot = _snapshot_of(dataset, cache, caching.snapshot)
            plain = making_entries(plain_read(dataset), dataset)
            makers = [EntryMaker(each, dataset, cache) for each in (read, plain)]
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
        self._looked = -1  # the batch in which the dataset was last compared

    def __call__(self, indices: Any) -> Any:
        if self.obstacle or self._caching.cache_dir.off:
            return self._read(indices)
        if not self._batches:
            files.install_hooks()
            now_and_after_imports(remote.__name__, remote.hook_clients)
        self._batches += 1
        remote.active = self.remote
        try:
            if not self.samples:
                return self._read(indices)
            if self._batches == 1 and not self._fits_the_key():
                return self._read(indices)
            served, samples = self.samples.served, self.samples(indices)
        finally:
            remote.active = None
        has_failed = self.samples.obstacle and self.samples.served == served
        self._failures = self._failures + 1 if has_failed else 0
        if self._failures >= MOST_FAILURES:
            self._give_up(self.samples.obstacle)
        return samples

    def _fits_the_key(self) -> bool:
        """Return whether this worker's dataset begins as the main process has it."""
        own = parts_of(self._dataset, is_brief=True)
        own = before_the_cut(own, self._dataset, self._caching.cache)
        self._give_up(why_not_cacheable(self._caching.checksums, own))
        return not self.obstacle

    def _is_unchanged(self) -> bool:
        if self._looked != self._batches and not self.obstacle:
            self._looked, change = self._batches, self._snapshot.change()
            self._give_up(change and f"{change} changes as samples are read")
        return not self.obstacle

    def _give_up(self, reason: str | None) -> None:
        if reason:
            self.obstacle = reason
            give_up(self._caching.cache.name, reason)
