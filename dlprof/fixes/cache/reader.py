"""Gives a batch's samples from a shelf, and makes and stores those that are not on it."""

import io
import numbers
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from dlprof.fixes.base import Read, listed
from dlprof.fixes.cache import Cache, codec, objects
from dlprof.fixes.cache.checks import SpotChecks
from dlprof.fixes.cache.cut import Abandoned, Cut, Draft, drafting
from dlprof.fixes.runtime import files, pending
from dlprof.fixes.runtime.describing import Part
from dlprof.fixes.runtime.state import innermost
from dlprof.probes.generators import Marker
from dlprof.storage.store import CHECKSUM_BYTES

FULL_S = 10.0  # until it is tried again whether there is room
DRAWS = "it draws random numbers outside its list of transforms"


class Wanted(NamedTuple):
    """In an index's place, it asks for an entry and not a sample."""

    index: Any
    shortest_side: int | None
    hears_errors: bool


class Made(NamedTuple):
    entry: bytes
    sources: files.Sources


class _Hit(NamedTuple):
    entry: io.BytesIO  # at its start, after the sources
    files: Any
    objects: Any


def making_entries(read: Read) -> Read:
    """It goes inside all other fixes, where one sample is made at a time."""

    def read_or_make(indices: Any) -> Any:
        wanted = listed(indices)
        if not (wanted and type(wanted[0]) is Wanted):
            return read(indices)
        return list(map(make, wanted))

    def make(wanted: Wanted) -> Made:
        token = drafting.set(draft := Draft(wanted.shortest_side))
        try:
            with files.noting(wanted.hears_errors) as sources:
                entry = draft.finished(read([wanted.index])[0])
        except (Exception, Abandoned):
            if draft.obstacle:
                raise codec.Unstorable(draft.obstacle) from None
            raise
        finally:
            drafting.reset(token)
        return Made(entry, sources)

    return read_or_make


class Maker:
    def __init__(self, read: Read, dataset: Any, cache: Cache, parts: dict[str, Part]) -> None:
        self._hears_errors = any(each.catches for each in parts.values())
        self._read, self._shortest_side = read, getattr(cache, "shortest_side", None)
        self.cut, self.generators = Cut(innermost(dataset), cache.steps or []), Marker([dataset])

    def made(self, indices: list[Any]) -> list[Made]:
        mark = self.generators.mark()
        with self.cut.made(), pending.deferring():
            wanted = [Wanted(each, self._shortest_side, self._hears_errors) for each in indices]
            made: list[Made] = self._read(wanted)
        if self.generators.has_moved(mark):
            raise codec.Unstorable(DRAWS)
        return made


@dataclass
class SampleReader:
    read: Read
    dataset: Any
    maker: Maker
    remote: objects.Objects
    serves: bool
    may_store: Callable[[], bool]
    is_overlapped: bool
    served: int = 0
    obstacle: str | None = None  # why the latest sample that was made was not stored

    def __post_init__(self) -> None:
        self._shelf = self.remote.shelf
        self._checks, self._full_until = SpotChecks(self._shelf), 0.0

    def __call__(self, indices: Any) -> Any:
        """Whatever goes wrong, the batch is then read as it would have been without a cache."""
        mark = self.maker.generators.mark()
        try:
            entries = self._entries(listed(indices))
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

    def _entries(self, indices: list[Any]) -> dict[int, io.BytesIO]:
        """By their places in the batch. Those that there is no room for are not worth making."""
        names = list(map(self._name, indices))
        hits = self._hits(indices, names) if self.serves else {}
        if hits and self._checks.is_due(len(hits)):
            nth = random.SystemRandom().choice(list(hits))
            if not self._is_confirmed(indices[nth], hits[nth]):
                del hits[nth]
        entries = {nth: hit.entry for nth, hit in hits.items()}
        self.served += len(hits)
        missing = [nth for nth in range(len(indices)) if nth not in hits]
        if missing and (self.is_overlapped or time.monotonic() > self._full_until):
            made = self.maker.made([indices[nth] for nth in missing])
            for nth, each in zip(missing, made, strict=True):
                self._store(names[nth], each)
                entries[nth] = io.BytesIO(each.entry)
        return entries

    def _name(self, index: Any) -> bytes:
        """Within the innermost dataset, so that any split of it shares the shelf."""
        dataset: Any = self.dataset
        while dataset is not innermost(dataset):
            dataset, index = dataset.dataset, dataset.indices[index]
        return b"%d" % int(index) if isinstance(index, numbers.Integral) else codec.dumps(index)

    def _hits(self, indices: list[Any], names: list[bytes]) -> dict[int, _Hit]:
        found = {}
        for nth, name in enumerate(names):
            if data := self._shelf.get(name):
                with suppress(Exception):  # such as an entry that was put there by hand
                    entry = io.BytesIO(data)
                    found[nth] = _Hit(entry, *codec.load(entry))
        for nth, hit in found.items():
            for origin, key, _ in hit.objects:
                if not self.remote.can_list(origin):
                    self.maker.made([indices[nth]])
                self.remote.listing(origin, key)  # all are started first, so that they overlap
        return {nth: hit for nth, hit in found.items() if self._is_current(hit)}

    def _is_current(self, hit: _Hit) -> bool:
        are_same = (self.remote.is_current(*each) for each in hit.objects)
        return files.are_current(hit.files) and all(are_same)

    def _store(self, name: bytes, made: Made) -> None:
        sources = made.sources
        self.obstacle = sources.doubt
        if not sources.doubt and sources.is_settled and self.may_store():
            data = codec.dumps((sources.files, sources.objects)) + made.entry
            if not self._shelf.put(name, data):
                self._full_until = time.monotonic() + FULL_S

    def _is_confirmed(self, index: Any, hit: _Hit) -> bool:
        began = time.monotonic()
        (made,) = self.maker.made([index])
        is_same = made.entry == hit.entry.getvalue()[hit.entry.tell() : -CHECKSUM_BYTES]
        has_just_changed = not files.are_current(hit.files) or any(
            now[:2] == then[:2] and now != then
            for now, then in product(made.sources.objects, hit.objects)
        )
        self._checks.judge(is_same or has_just_changed, f"sample {index}", time.monotonic() - began)
        return is_same
