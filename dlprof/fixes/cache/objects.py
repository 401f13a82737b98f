"""Objects that a dataset reads from a bucket: their ETags, and copies of their bytes.

Asking for each object's ETag would take as long as fetching it. So each folder is listed once an
epoch, with the dataset's own client.
"""

import io
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dlprof.fixes.cache import codec
from dlprof.fixes.cache.checks import SpotChecks
from dlprof.fixes.runtime import files, saying
from dlprof.storage.store import Shelf

PATIENCE_S = 2.0  # for a listing. Until it has come, its objects are fetched as usual

Lister = Callable[[str], Iterator[tuple[str, str]]]  # gives the keys and ETags in a folder


class Wanted(NamedTuple):
    origin: str  # a checksum of the endpoint and the bucket
    key: str
    request: str


@dataclass
class _Listing:
    is_done: threading.Event = field(default_factory=threading.Event)
    marks: Any = None  # sorted, 8 bytes for each object
    deadline: float = field(default_factory=lambda: time.monotonic() + PATIENCE_S)


class Objects:
    """In one worker, for one epoch."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf, self._began = shelf, time.time_ns()
        self.keeps_bytes = self.serves = False
        self.memory: dict[Wanted, Any] | None = None  # of answers, while a sample is checked
        self._checks = SpotChecks(shelf)
        self._listers: dict[str, Lister] = {}
        self._listings: dict[tuple[str, str], _Listing] = {}

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Meanwhile, each object is fetched only once."""
        self.memory = {}
        try:
            yield
        finally:
            self.memory = None

    def can_list(self, origin: str) -> bool:
        """Only once the dataset has used that bucket, and so shown its client."""
        return origin in self._listers

    def listing(self, origin: str, key: str) -> _Listing | None:
        """It starts one if need be."""
        if not self.can_list(origin):
            return None
        place, new = (origin, key.rpartition("/")[0]), _Listing()
        if (listing := self._listings.setdefault(place, new)) is new:
            threading.Thread(target=self._list, args=(*place, listing), daemon=True).start()
        return listing

    def is_current(self, origin: str, key: str, etag: str) -> bool:
        if not (listing := self.listing(origin, key)):
            return False
        listing.is_done.wait(listing.deadline - time.monotonic())
        if listing.marks is None:
            return False
        at = listing.marks.searchsorted(mark := np.uint64(_mark(key, etag)))
        return bool(at < len(listing.marks) and listing.marks[at] == mark)

    def _list(self, origin: str, folder: str, listing: _Listing) -> None:
        name = f"listing {origin} {folder}".encode(errors="surrogatepass")
        try:
            with files.unnoted():
                shared = self.shelf.get(name)  # by another worker or rank
                began, marks = codec.load(io.BytesIO(shared)) if shared else (0, None)
                if not self._began <= began <= time.time_ns():
                    began, found = time.time_ns(), self._listers[origin](folder)
                    marks = np.sort(np.fromiter((_mark(*each) for each in found), np.uint64))
                    self.shelf.put(name, codec.dumps((began, marks)))
            listing.marks = marks
        except Exception as error:
            saying.say_from_workers(
                f"the cache serves no objects from a folder that cannot be listed "
                f"({type(error).__name__}), since it cannot tell whether they have changed."
            )
        finally:
            listing.is_done.set()

    def kept(self, wanted: Wanted, lister: Lister) -> Any:
        """The stored answer, if the object is as it was, and it is not this one's turn to be
        checked."""
        self._listers[wanted.origin] = lister
        if self.memory is not None:
            return self.memory.get(wanted)
        if self.serves and (entry := self._entry(wanted)):
            etag, answer = entry
            if self.is_current(wanted.origin, wanted.key, etag) and not self._checks.is_due(1):
                saying.ledger.unreported_hits += 1
                return answer
        return None

    def fetched(self, wanted: Wanted, etag: str | None, answer: Any) -> None:
        """`answer` is None if it is not to be kept."""
        if sources := files.being_noted():
            sources.objects.append((wanted.origin, wanted.key, etag or ""))
            sources.doubt = sources.doubt if etag else files.NETWORK
        if not (etag and answer):
            return
        if self.memory is not None:
            self.memory[wanted] = answer
            return
        before = self._entry(wanted) if self.serves else None
        if before and before[0] == etag:
            self._checks.judge(before[1][1] == answer[1], f"the object {wanted.key}", 0.0)
            return
        with files.unnoted(), suppress(codec.Unstorable):
            self.shelf.put(repr(wanted).encode(), codec.dumps((etag, answer)))

    def _entry(self, wanted: Wanted) -> Any:
        with files.unnoted(), suppress(Exception):
            return codec.load(io.BytesIO(self.shelf.get(repr(wanted).encode()) or b""))
        return None


def _mark(key: str, etag: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{key} {etag.strip(chr(34))}".encode(errors="surrogatepass"))


active: Objects | None = None  # while a batch is being made
