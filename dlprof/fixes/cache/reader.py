"""Serves a batch's samples from a cache directory, and makes and stores the missing ones."""

import numbers
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from dlprof.fixes import notices
from dlprof.fixes.base import Read, copy_indices
from dlprof.fixes.cache import Cache, codec, remote
from dlprof.fixes.cache.checks import SpotChecks
from dlprof.fixes.cache.cut import Abandoned, Cut, Draft, drafting
from dlprof.fixes.images import casts
from dlprof.fixes.state import files, library_settings, native_opens
from dlprof.fixes.state.checksums import innermost
from dlprof.instrument.objects.generators import RandomStates

FULL_S = 10.0  # how long a full cache is left before storing is tried again
DRAWS = "it draws random numbers outside its list of transforms"


class WantedSample(NamedTuple):
    """Passed in place of an index, to ask for a cache entry instead of a sample."""

    index: Any
    shortest_side: int | None


class MadeEntry(NamedTuple):
    entry: bytearray
    sources: files.Sources


class _Hit(NamedTuple):
    entry: list[codec.Frame]  # those after the sources
    files: Any
    objects: Any
    settings: tuple[str, int]  # the names of libraries' globals, and their checksum


def making_entries(read: Read, _dataset: Any) -> Read:
    """Make `read` return entries for `WantedSample`s. It goes inside all other fixes' reads."""

    def read_or_make(indices: Any) -> Any:
        wanted = copy_indices(indices)
        if not (wanted and type(wanted[0]) is WantedSample):
            return read(indices)
        return list(map(make, wanted))

    def make(wanted: WantedSample) -> MadeEntry:
        token = drafting.set(draft := Draft(wanted.shortest_side))
        try:
            with files.noting(traces=True) as sources:
                entry = draft.finished(read([wanted.index])[0])
        except (Exception, Abandoned):
            if draft.obstacle:
                raise codec.Unstorable(draft.obstacle) from None
            raise
        finally:
            drafting.reset(token)
        return MadeEntry(entry, sources)

    return read_or_make


class EntryMaker:
    """Makes the cache entries of samples."""

    def __init__(self, read: Read, dataset: Any, cache: Cache) -> None:
        self._read, self._shortest_side = read, getattr(cache, "shortest_side", None)
        self.cut, self.generators = (
            Cut(innermost(dataset), cache.steps or []),
            RandomStates([dataset]),
        )

    def made(self, indices: list[Any]) -> list[MadeEntry]:
        mark = self.generators.mark()
        with self.cut.made(), casts.deferring():
            wanted = [WantedSample(each, self._shortest_side) for each in indices]
            made: list[MadeEntry] = self._read(wanted)
        if self.generators.has_moved(mark):
            raise codec.Unstorable(DRAWS)
        return made

    def opens_only_known_files(self, index: Any, made: MadeEntry) -> bool:
        """Return whether, in a fork, the sample repeats and opens no file unseen.

        `read` must use no threads. A fork cannot share a connection, so objects are fetched first.
        """
        assert remote.active
        with remote.active.remembering():
            if made.sources.objects:
                self.made([index])
            found = native_opens.try_in_fork(lambda: self.made([index])[0].entry, made.entry)
        return found.repeats and not found.opens_unseen


def _with_other_settings(hits: dict[int, _Hit]) -> list[int]:
    now = {
        names: library_settings.checksum(names) for names, _ in {h.settings for h in hits.values()}
    }
    return [nth for nth, hit in hits.items() if now[hit.settings[0]] != hit.settings[1]]


@dataclass
class SampleReader:
    """A `Read` that serves current entries from the cache, and stores new ones."""

    read: Read
    dataset: Any
    maker: EntryMaker
    plain_maker: EntryMaker  # without the other fixes
    remote: remote.RemoteCache
    serves: bool
    may_store: Callable[[], bool]
    is_overlapped: bool
    served: int = 0
    obstacle: str | None = None  # why the latest sample that was made was not stored

    def __post_init__(self) -> None:
        self._cache_dir = self.remote.cache_dir
        self._checks, self._full_until = SpotChecks(self._cache_dir, self.remote.fix_name), 0.0
        self._paths, self._is_set_up = native_opens.ClearedPaths(), False

    def __call__(self, indices: Any) -> Any:
        """Return the samples. If anything fails, read the batch again without the cache."""
        mark, outer = self.maker.generators.mark(), files.current_sources()
        try:
            with files.unnoted():
                entries = self._entries(copy_indices(indices), outer or files.Sources())
            if not self._checks.has_failed:
                return [
                    self.maker.cut.finish(entries[nth]) if nth in entries else self.read([each])[0]
                    for nth, each in enumerate(indices)
                ]
        except Exception as error:
            is_ours = isinstance(error, codec.Unstorable)
            self.obstacle = str(error) if is_ours else f"it fails when cached ({error!r})"
        self.maker.generators.rewind(mark)
        return self.read(indices)

    def _entries(self, indices: list[Any], sources: files.Sources) -> dict[int, list[codec.Frame]]:
        """Return entries by position in the batch, and add what they were made from to `sources`.

        Missing entries are not worth making while the cache is full.
        """
        names = list(map(self._name, indices))
        hits = self._hits(indices, names) if self.serves else {}
        if hits and self._checks.is_due(len(hits)):
            nth = random.SystemRandom().choice(list(hits))
            if not self._is_confirmed(indices[nth], hits[nth]):
                del hits[nth]
        entries = {nth: hit.entry for nth, hit in hits.items()}
        self.served += len(hits)
        notices.ledger.unreported_hits += len(hits)
        for hit in hits.values():
            sources.add(files.Sources(hit.files, hit.objects))
        missing = [nth for nth in range(len(indices)) if nth not in hits]
        if missing and (self.is_overlapped or time.monotonic() > self._full_until):
            made = self.maker.made([indices[nth] for nth in missing])
            for nth, each in zip(missing, made, strict=True):
                self._store(names[nth], indices[nth], each)
                sources.add(each.sources)
                entries[nth] = codec.frames_in(each.entry)
        return entries

    def _name(self, index: Any) -> bytes:
        """Return the entry's name: its index in the innermost dataset, so that splits share it."""
        dataset: Any = self.dataset
        while dataset is not innermost(dataset):
            dataset, index = dataset.dataset, dataset.indices[index]
        return b"%d" % int(index) if isinstance(index, numbers.Integral) else codec.dumps(index)

    def _hits(self, indices: list[Any], names: list[bytes]) -> dict[int, _Hit]:
        found = {}
        for nth, name in enumerate(names):
            if data := self._cache_dir.get(name):
                with suppress(Exception):  # such as an entry that was put there by hand
                    head, *entry = codec.frames_in(data)
                    found[nth] = _Hit(entry, *head.decode())
        for nth, hit in found.items():
            for origin, key, _ in hit.objects:
                if not self.remote.can_list(origin):
                    self.maker.made([indices[nth]])
                self.remote.listing(origin, key)  # all are started first, so that they overlap
        current = {nth: hit for nth, hit in found.items() if self._is_current(hit)}
        if (stale := _with_other_settings(current)) and not self._is_set_up:
            self._is_set_up = True  # a library may set itself up at its first use
            self.maker.made([indices[stale[0]]])
            stale = _with_other_settings(current)
        return {nth: hit for nth, hit in current.items() if nth not in stale}

    def _is_current(self, hit: _Hit) -> bool:
        are_same = (self.remote.is_current(*each) for each in hit.objects)
        return files.are_current(hit.files) and all(are_same)

    def _store(self, name: bytes, index: Any, made: MadeEntry) -> None:
        sources = made.sources
        self.obstacle = sources.doubt
        if sources.doubt or not sources.is_settled or not self.may_store():
            return
        check = partial(self.plain_maker.opens_only_known_files, index, made)
        if not self._paths.is_accounted_for(sources.path, check):
            self.obstacle = native_opens.NATIVE
            return
        names = library_settings.read_by(sources.calls)
        head = sources.files, sources.objects, (names, library_settings.checksum(names))
        if not self._cache_dir.put(name, codec.dumps(head), made.entry):
            self._full_until = time.monotonic() + FULL_S

    def _is_confirmed(self, index: Any, hit: _Hit) -> bool:
        began = time.monotonic()
        (made,) = self.maker.made([index])
        is_same = made.entry == b"".join(part for each in hit.entry for part in each.parts())
        has_just_changed = not files.are_current(hit.files) or any(
            now[:2] == then[:2] and now != then
            for now, then in product(made.sources.objects, hit.objects)
        )
        self._checks.judge(is_same or has_just_changed, f"sample {index}", time.monotonic() - began)
        return is_same
